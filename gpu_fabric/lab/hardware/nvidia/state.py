"""What the simulated NVIDIA software knows, in a file that any number of processes share."""

import contextlib
import fcntl
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from gpu_fabric.host import LAB_FOLDER
from gpu_fabric.lab.hardware.kernel_host import KernelHost

DEFAULT_VERSION = "595.91.07"


@dataclass
class State:
    # Set by a test, and kept over a reboot.
    host_version: str = DEFAULT_VERSION
    unit_enabled: bool = False
    old_image: bool = False
    driver_stalled: bool = False
    fabric_manager_stalled: bool = False
    fabric_manager_hung: bool = False
    untrainable: dict[str, int] = field(default_factory=dict)  # by address: the smallest partition size that fails
    unlinked: list[str] = field(default_factory=list)  # GPUs whose links Fabric Manager finds down as it starts
    module_ids: dict[str, int] = field(default_factory=dict)  # in place of the board's own, by address
    # What happened, also kept.
    events: list[str] = field(default_factory=list)
    disturbed: list[int] = field(default_factory=list)
    reloads: int = 0  # of systemd
    monitors: list[int] = field(default_factory=list)  # the PIDs that opened /dev/nvidiactl
    # The switches: the partitions that they route.
    routed: list[int] = field(default_factory=list)
    # The running Fabric Manager.
    pid: int = 0
    root: str = "/"
    mode: str = "0"
    address: str = ""
    state_file: str = ""
    awaits_list: bool = False
    active: list[int] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)  # the GPUs that it found faulty as it started


@contextlib.contextmanager
def locked(host: KernelHost) -> Iterator[State]:
    path = host.path(f"{LAB_FOLDER}/nvidia.json")
    with open(path.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        before = path.read_text() if path.exists() else json.dumps(vars(State()))
        state = State(**json.loads(before))
        try:
            yield state
        finally:
            if (after := json.dumps(vars(state))) != before:
                put(path, after)


def put(path: Path, text: str = "") -> None:
    """Write a file so that no other process sees half of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.lab")
    draft.write_text(text)
    draft.replace(path)
