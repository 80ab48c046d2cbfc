"""A program that `Host` starts by exec. It forks one child for each sysfs read or write that may block.

Forking is safe here, as it is not in a caller with threads, and much cheaper than starting Python for every write.
A request arrives on standard input: `r`, or `w` and the text, with three descriptors: the file, a locked marker,
and a pipe for the answer. The answer is one byte of errno, then what was read.
"""

# The modules beneath `os`, `signal` and `socket`, which take longer to import than the interpreter takes to start.
import _signal  # type: ignore[import-not-found]
import _socket
import posix
import sys

_INT_SIZE = 4


def _serve(request: bytes, target: int, _marker: int, answer: int) -> None:
    result = b"\0"
    try:
        if request == b"r":
            result += posix.read(target, 4096)
        else:
            posix.write(target, request[1:])
    except OSError as error:
        result = bytes([error.errno or 255])
    posix.write(answer, result)


def _main() -> None:
    _signal.signal(_signal.SIGCHLD, _signal.SIG_IGN)
    channel = _socket.socket(fileno=0)
    while True:
        request, rights, _, _ = channel.recvmsg(8192, _socket.CMSG_SPACE(3 * _INT_SIZE))
        if not request:
            posix._exit(0)
        packed = rights[0][2]
        descriptors = [
            int.from_bytes(packed[start : start + _INT_SIZE], sys.byteorder)
            for start in range(0, len(packed), _INT_SIZE)
        ]
        if posix.fork() == 0:
            try:
                channel.close()
                _serve(request, *descriptors)
            finally:
                posix._exit(0)
        for descriptor in descriptors:
            posix.close(descriptor)


if __name__ == "__main__":
    _main()
