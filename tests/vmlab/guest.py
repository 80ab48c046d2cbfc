"""Runs in the guest, and answers one JSON request a line on the second serial port."""

import contextlib
import importlib
import json
import os
import subprocess
import sys
import tempfile
import traceback
import tty


def _shell(command):
    # Files, not pipes: a process left in the background must not hold up the answer.
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        status = subprocess.call(["bash", "-c", command], stdin=subprocess.DEVNULL, stdout=out, stderr=err)
        return [status, *(os.pread(file.fileno(), 1 << 22, 0).decode(errors="replace") for file in (out, err))]


def _call(module, name, arguments):
    return getattr(importlib.import_module(module), name)(*arguments)


def _forward(port, address):
    """Make the outer machine's loopback port appear at this host and port of the guest."""
    import socket
    import threading

    def pump(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)

    def accept(server):
        while True:
            inside, _ = server.accept()
            outside = socket.create_connection(("10.0.2.100", port))
            for pair in ((inside, outside), (outside, inside)):
                threading.Thread(target=pump, args=pair, daemon=True).start()

    threading.Thread(target=accept, args=[socket.create_server(tuple(address))], daemon=True).start()


def _main():
    if not os.path.isdir("/sys/module/relabel"):
        sys.exit("guest.py runs only inside the emulated host")
    port = os.open("/dev/ttyS1", os.O_RDWR | os.O_NOCTTY)
    tty.setraw(port)
    with open(port, "rb", closefd=False) as requests, open(port, "w", buffering=1, closefd=False) as answers:
        print(json.dumps({"result": os.uname().release}), file=answers)
        for line in requests:
            verb, *arguments = json.loads(line)
            try:
                answer = json.dumps({"result": {"shell": _shell, "call": _call, "forward": _forward}[verb](*arguments)})
            except BaseException:
                answer = json.dumps({"error": traceback.format_exc()})
            print(answer, file=answers)


if __name__ == "__main__":
    _main()
