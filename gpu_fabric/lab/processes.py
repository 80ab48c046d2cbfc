"""Child processes that cannot outlive the lab."""

import os
import socket
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self, TypeVar

from gpu_fabric.lab.console import LabError

# Without -P, a secrets.py in the current folder would be imported in place of the standard library's.
PYTHON = (sys.executable, "-P")

_T = TypeVar("_T")


class Processes:
    """On `close`, or when this process dies, everything started here ends and `scratch` is removed."""

    def __init__(self, scratch: Path | None = None) -> None:
        # A key of its own, so that a lab started from within another carries both markers.
        key = f"GPU_FABRIC_LAB_{uuid.uuid4().hex.upper()}"
        self.marker = {key: "1"}
        self._children: list[subprocess.Popen[bytes]] = []
        reaper = [sys.executable, "-I", "-S", Path(__file__).with_name("reaper.py"), f"{key}=1"]
        self._reaper = subprocess.Popen(
            [*map(str, reaper), *([scratch] if scratch else [])],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def start(
        self, command: Sequence[str | Path], log: Path, env: Mapping[str, str] | None = None, cwd: Path | None = None
    ) -> "subprocess.Popen[bytes]":
        """In a session of its own, so that Ctrl-C reaches the lab alone, which then stops things in order."""
        with log.open("ab") as output:
            child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                env={**(os.environ if env is None else env), **self.marker},
                cwd=cwd,
                start_new_session=True,
            )
        self._children.append(child)
        return child

    def close(self) -> None:
        self._reaper.communicate()
        for child in self._children:
            child.kill()
            child.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def free_ports(count: int) -> list[int]:
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    return ports


def wait_for(condition: Callable[[], _T | None], what: str, seconds: float = 120) -> _T:
    """The first true value that `condition` gives."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise LabError(f"gave up waiting for {what} after {seconds:.0f} s")
        time.sleep(0.1)
    return result
