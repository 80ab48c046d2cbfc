"""Ends a lab's processes when the lab's own process has gone, however it went.

Run as a script with the lab's marker. It waits for its standard input to close, which the kernel does even after
`kill -9`. The marker is an environment entry that only processes started by that lab, and their children, have.
"""

import contextlib
import os
import shutil
import signal
import sys
import time
from pathlib import Path


def _marked(marker: bytes) -> list[int]:
    found = []
    for environ in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if marker in environ.read_bytes().split(b"\0"):
                found.append(int(environ.parent.name))
    return found


def _main(marker: str, *folders: str) -> None:
    sys.stdin.buffer.read()
    deadline = time.monotonic() + 30
    while (pids := _marked(marker.encode())) and time.monotonic() < deadline:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.05)
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _main(*sys.argv[1:])
