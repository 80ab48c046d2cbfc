"""A lab that stays up between commands, kept by a process in the background."""

import contextlib
import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gpu_fabric.lab import programs, pulumi_cli
from gpu_fabric.lab.cluster import POOL_LABEL, running_lab
from gpu_fabric.lab.console import LabError
from gpu_fabric.lab.control_plane import ControlPlane
from gpu_fabric.lab.processes import wait_for

STACK = "lab"


class NodeRequest(NamedTuple):
    name: str
    machine: str

    @property
    def pool(self) -> str:
        """`hgx` for hgx-1."""
        return self.name.rstrip("0123456789").rstrip("-") or self.name


def _path(name: str) -> Path:
    return programs.cache_dir() / f"lab.{name}"


def running() -> dict[str, Any] | None:
    """The record of the lab that is up. Its keeper holds a lock, so a stale record is never believed."""
    with _path("held").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            with contextlib.suppress(OSError, ValueError):
                return dict(json.loads(_path("json").read_text()))
    return None


def start(nodes: Sequence[NodeRequest]) -> dict[str, Any]:
    _path("json").unlink(missing_ok=True)
    with _path("log").open("w") as log:
        command = [sys.executable, "-m", "gpu_fabric.lab.keeper", json.dumps(nodes)]
        keeper = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True)

    def started() -> dict[str, Any] | None:
        if keeper.poll() is not None:
            raise LabError(f"the lab did not start:\n{_path('log').read_text()}")
        return running()

    try:
        return wait_for(started, "the lab", 300)
    except BaseException:
        keeper.terminate()
        keeper.wait()
        raise


def stop(record: Mapping[str, Any]) -> None:
    os.kill(record["pid"], signal.SIGTERM)
    wait_for(lambda: running() is None, "the lab to stop")


def _keep(nodes: Sequence[NodeRequest]) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with _path("held").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with running_lab() as lab:
            for node in nodes:
                lab.add_node(node.name, node.machine, {POOL_LABEL: node.pool})
            selected = _select_stack(lab.plane)
            record = {
                "pid": os.getpid(),
                "nodes": nodes,
                "folder": str(lab.folder),
                "environment": pulumi_cli.environment(lab.plane),
                "selected": selected,
            }
            _path("new").write_text(json.dumps(record))
            shutil.move(_path("new"), _path("json"))
            threading.Event().wait()


def _select_stack(plane: ControlPlane) -> bool:
    """In a project that has a file for the lab's stack, make that stack and select it."""
    project = Path.cwd()
    if not (project / "Pulumi.yaml").exists() or not any(
        (project / each / f"Pulumi.{STACK}.yaml").exists() for each in (".", "stacks")
    ):
        return False
    pulumi_cli.run(plane, project, "stack", "init", STACK)
    return True


if __name__ == "__main__":
    try:
        _keep([NodeRequest(*node) for node in json.loads(sys.argv[1])])
    except LabError as error:
        sys.exit(str(error))
