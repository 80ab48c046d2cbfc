"""The one process that keeps a lab up: starting it, finding it and stopping it.

It lives as long as one file does. It holds that file's lock from its first instant, and writes into it a line with its
PID and, once ready, a line with its record. Each process gets a new file, and one that is not locked means nothing, so
nothing stale is believed. Call `start`, `running` and `stop` under `programs.cache_lock("lab")`.
"""

import contextlib
import fcntl
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from gpu_fabric.lab import programs
from gpu_fabric.lab.console import LabError
from gpu_fabric.lab.processes import wait_for

Record = dict[str, Any]

_FORMAT = 1
_START_SECONDS = 300
_STOP_SECONDS = 60
_WATCH_SECONDS = 0.5


def running() -> Record | None:
    """The record of the process that is ready."""
    try:
        with _path().open() as held:
            lines = held.read().split("\n")[:-1] if _is_locked(held) else []
    except FileNotFoundError:
        return None
    if len(lines) < 2:
        return None
    record: Record = json.loads(lines[1])
    if record.pop("format", None) != _FORMAT:
        raise LabError("a lab of another release is up; run `gpu-fabric lab down` first")
    return record


def start(command: Sequence[str]) -> Record:
    """Replaces any earlier process. `command` gets two more arguments, which it hands to `kept`."""
    stop()
    path = _path()
    with path.with_suffix(".log").open("w+", errors="replace") as log:
        with path.open("x") as held:
            fcntl.flock(held, fcntl.LOCK_EX)
            process = subprocess.Popen(
                [*command, str(path), str(held.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[held.fileno()],
                start_new_session=True,
            )

        def started() -> Record | None:
            if process.poll() is not None:
                log.seek(0)
                raise LabError(f"the lab did not start:\n{log.read() or 'it was stopped'}")
            return running()

        try:
            return wait_for(started, "the lab", _START_SECONDS)
        except BaseException:
            process.terminate()
            process.wait()
            raise


def stop() -> bool:
    """Whether there was a process, ready or not. Returns once it has ended."""
    try:
        held = _path().open()
    except FileNotFoundError:
        return False
    with held:
        was_up = _is_locked(held)
        _path().unlink(missing_ok=True)
        try:
            wait_for(lambda: not _is_locked(held), "the lab to stop", _STOP_SECONDS)
        except LabError:
            if not (pid := held.readline().strip()).isdecimal():
                raise
            # The lock is still held, so the PID is still its own. The lab's reaper ends the rest.
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)
            wait_for(lambda: not _is_locked(held), "the lab to stop")
    return was_up


@contextlib.contextmanager
def kept(path: str, descriptor: str) -> Iterator[Callable[[Record], None]]:
    """The started process's side. Gives a function that publishes the record and then waits for SystemExit."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    os.set_inheritable(int(descriptor), False)
    with open(int(descriptor), "a") as held:
        print(os.getpid(), file=held, flush=True)
        threading.Thread(target=_exit_without, args=(path, os.fstat(held.fileno())), daemon=True).start()

        def stay(record: Record) -> None:
            print(json.dumps(record | {"format": _FORMAT}), file=held, flush=True)
            while True:
                time.sleep(_WATCH_SECONDS)

        yield stay


def _exit_without(path: str, ours: os.stat_result) -> None:
    with contextlib.suppress(OSError):
        while os.path.samestat(os.stat(path), ours):
            time.sleep(_WATCH_SECONDS)
    os.kill(os.getpid(), signal.SIGTERM)


def _path() -> Path:
    return programs.cache_dir() / "lab.held"


def _is_locked(held: TextIO) -> bool:
    try:
        fcntl.flock(held, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False
