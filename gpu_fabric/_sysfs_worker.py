"""A program that `Host` starts by exec, or by fork where that is safe. It forks the children that may block in sysfs.

Forking is safe here, as it is not in a caller with threads, and much cheaper than starting Python for every child.
Each socket that arrives on standard input gets a child, which greets. A request on that socket is `r`, or `w` and the
text, with two descriptors: the file and a locked marker. The answer is one byte of errno, then what was read.
"""

# The modules beneath `os`, `signal` and `socket`, which take longer to import than the interpreter takes to start.
import _signal  # type: ignore[import-not-found]
import _socket
import posix
import sys

_INT_SIZE = 4


def _receive(channel: _socket.socket) -> tuple[bytes, list[int]]:
    request, rights, _, _ = channel.recvmsg(8192, _socket.CMSG_SPACE(2 * _INT_SIZE))
    packed = rights[0][2] if rights else b""
    return request, [int.from_bytes(packed[n : n + _INT_SIZE], sys.byteorder) for n in range(0, len(packed), _INT_SIZE)]


def _serve(channel: _socket.socket) -> None:
    channel.send(b"+")
    while True:
        request, descriptors = _receive(channel)
        if not request:
            return
        target, marker = descriptors
        answer = b"\0"
        try:
            if request == b"r":
                answer += posix.read(target, 4096)
            else:
                posix.write(target, request[1:])
        except OSError as error:
            answer = bytes([error.errno or 255])
        posix.close(target)
        posix.close(marker)
        channel.send(answer)


def main() -> None:
    posix.chdir("/")
    posix.closerange(3, 1 << 16)  # the caller's locks, and whatever a library of its left inheritable
    _signal.signal(_signal.SIGCHLD, _signal.SIG_IGN)
    channel = _socket.socket(fileno=0)
    try:
        while descriptors := _receive(channel)[1]:
            if posix.fork() == 0:
                channel.close()
                _serve(_socket.socket(fileno=descriptors[0]))
                break
            posix.close(descriptors[0])
        posix.wait()  # for all of them, so that none is left to a PID 1 that may not reap it
    finally:
        posix._exit(0)


if __name__ == "__main__":
    main()
