"""Whether Fabric Manager has restarted under GPUs that registered with an earlier run of it.

From H100 on, NVIDIA wants the GPUs reset between the two. In a mode with partitions, Fabric Manager resumes instead.
"""

import contextlib
from pathlib import Path
from typing import NamedTuple

from gpu_fabric import store
from gpu_fabric.fabric import files
from gpu_fabric.fabric.driver import Daemon
from gpu_fabric.fabric.errors import FabricError
from gpu_fabric.host import Host

_WAY_OUT = {
    "host": "stop the unit nvidia-fabricmanager: the agent then resets the GPUs and starts it",
    "container": "delete this node's gpu-fabric-driver pod",
    "gpu-operator": "delete the GPU Operator's driver pod on this node",
}


class _Registration(NamedTuple):
    load: str  # of the nvidia module
    instance: str  # the first run of Fabric Manager since then, or since the GPUs were reset


_FORMAT = store.Format(lambda document: _Registration(document["load"], document["instance"]), _Registration._asdict)


class Restarts:
    """The run of Fabric Manager that the GPUs registered with. It serves only advice, so its file fails nothing."""

    def __init__(self, host: Host, state_dir: Path) -> None:
        self._host, self._path = host, state_dir / "fabric-registration.json"

    def has_run(self) -> bool:
        """Whether the next start would be a restart."""
        return self._first_run() is not None

    def warnings(self, daemon: Daemon, source: str) -> list[str]:
        """Take note of a running Fabric Manager, and warn if it is not the first."""
        first = self._first_run()
        if first is None:
            with contextlib.suppress(FabricError):
                files.save(_FORMAT, self._path, _Registration(self._load(), daemon.instance))
        if first in (None, daemon.instance):
            return []
        return [
            "Fabric Manager has restarted with no reset of the GPUs, so NVLink may fail between them. Reboot the node; "
            f"or stop all that has a GPU open, monitors and the device plugin too, and {_WAY_OUT[source]}."
        ]

    def forget(self) -> None:
        with contextlib.suppress(FabricError):
            files.remove(self._path)

    def _first_run(self) -> str | None:
        try:
            stored = files.load(_FORMAT, self._path)
        except FabricError:
            return None
        return stored.instance if stored and stored.load == self._load() else None

    def _load(self) -> str:
        """A value that differs for every load of the module, whose folder in sysfs is then a new one."""
        inode, *_ = files.stamp(self._host.path("sys/module/nvidia")) or (0,)
        return f"{self._host.boot_id()}/{inode}"
