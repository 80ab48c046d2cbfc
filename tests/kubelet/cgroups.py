"""Cgroups for a kubelet to take as its root, on a machine with cgroup v1 or v2."""

import contextlib
import os
from pathlib import Path

from gpu_fabric.lab.processes import wait_for

_ROOT = Path("/sys/fs/cgroup")
_CONTROLLERS = {"cpu", "cpuset", "memory", "pids"}


def is_v2():
    return (_ROOT / "cgroup.controllers").exists()


@contextlib.contextmanager
def own_cgroups(name):
    """A new cgroup in every hierarchy."""
    made = []
    try:
        for parent in _parents():
            (parent / name).mkdir()
            made.append(parent / name)
            if is_v2():
                _enable_controllers(parent)
            elif parent.is_relative_to(_ROOT / "cpuset"):
                for setting in ("cpuset.cpus", "cpuset.mems"):
                    (parent / name / setting).write_text((parent / setting).read_text())
        yield made
    finally:
        wait_for(lambda: all([_remove(cgroup) for cgroup in made]), "the node's cgroups to empty")  # noqa: C419


def delegate(cgroup):
    """Let a v2 cgroup's children use its controllers. For that, it may hold no process itself."""
    leaf = cgroup / "init"
    leaf.mkdir()
    while pids := (cgroup / "cgroup.procs").read_text().split():
        with contextlib.suppress(ProcessLookupError):
            (leaf / "cgroup.procs").write_text(pids[0])
    _enable_controllers(cgroup)


def _parents():
    if is_v2():  # this process's own cgroup holds processes, so it cannot pass controllers on
        return [_ROOT]
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    return [_ROOT / (names.removeprefix("name=") or "unified") / path.lstrip("/") for _, names, path in lines]


def _enable_controllers(cgroup):
    available = _CONTROLLERS.intersection((cgroup / "cgroup.controllers").read_text().split())
    (cgroup / "cgroup.subtree_control").write_text(" ".join(f"+{name}" for name in available))


def _remove(cgroup):
    with contextlib.suppress(OSError):
        for path, _, _ in os.walk(cgroup, topdown=False):
            os.rmdir(path)
    return not cgroup.exists()
