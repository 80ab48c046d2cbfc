"""The program that forks the children in which `Host` makes the sysfs reads and writes that may block.

Forking is safe here, as it is not in a caller with threads, and much cheaper than starting Python for every child.
Each socket that arrives on standard input gets a child, which sends one byte when it has started. A request on that
socket is `r`, or `w` and the text, with two descriptors: the file and a locked marker. The answer is one byte of
errno, then what was read.
"""

import os
import signal
import socket


def _receive(channel: socket.socket) -> tuple[bytes, list[int]]:
    request, descriptors, _, _ = socket.recv_fds(channel, 8192, 2)
    return request, descriptors


def _serve(channel: socket.socket) -> None:
    channel.send(b"+")
    while True:
        request, descriptors = _receive(channel)
        if not request:
            return
        target, marker = descriptors
        answer = b"\0"
        try:
            if request == b"r":
                answer += os.read(target, 4096)
            else:
                os.write(target, request[1:])
        except OSError as error:
            answer = bytes([error.errno or 255])
        os.close(target)
        os.close(marker)
        channel.send(answer)


def main() -> None:
    os.chdir("/")
    os.closerange(3, 1 << 16)  # the caller's locks, and whatever a library of its left inheritable
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    channel = socket.socket(fileno=0)
    try:
        while descriptors := _receive(channel)[1]:
            if os.fork() == 0:
                channel.close()
                _serve(socket.socket(fileno=descriptors[0]))
                break
            os.close(descriptors[0])
        os.wait()  # for all of them, so that none is left to a PID 1 that may not reap it
    finally:
        os._exit(0)


if __name__ == "__main__":
    main()
