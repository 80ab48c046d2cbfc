"""Which partitions are active. After a restart Fabric Manager expects its caller to know."""

import contextlib
import copy
import fcntl
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field

from gpu_fabric import store
from gpu_fabric.api.reasons import Reason
from gpu_fabric.fabric import files, paths
from gpu_fabric.fabric.errors import FabricError
from gpu_fabric.host import Host


@dataclass(frozen=True)
class ActivePartition:
    """What we know of an active partition, beyond Fabric Manager's own list."""

    id: int
    vfs: tuple[str, ...] = ()
    inherited: bool = False  # from before a restart, and nobody has looked yet whether a VM still has it
    interrupted: bool = False  # a restart took its links down


@dataclass
class ActiveSet:
    """The active partitions by ID, and the run of Fabric Manager that knows of them."""

    instance: str = ""
    partitions: dict[int, ActivePartition] = field(default_factory=dict)


def _parse(document: store.Document) -> ActiveSet:
    partitions = (
        ActivePartition(int(p["id"]), tuple(map(str, p["vfs"])), bool(p["inherited"]), bool(p["interrupted"]))
        for p in document["partitions"]
    )
    return ActiveSet(str(document["instance"]), {partition.id: partition for partition in partitions})


def _serialize(active: ActiveSet) -> store.Document:
    partitions = [asdict(active.partitions[key]) for key in sorted(active.partitions)]
    return {"instance": active.instance, "partitions": partitions}


_FORMAT = store.Format(_parse, _serialize, indent=1)


class ActiveSetFile:
    """The file that holds an `ActiveSet`. The start-up scripts look in it for the key "id".

    A file that is lost or damaged reads as what this object last saved in this boot.
    """

    def __init__(self, host: Host) -> None:
        self._host, self.path = host, host.path(paths.ACTIVE_RECORD)
        self._saved = ActiveSet()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps out other threads and other processes."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self.path.parent, os.O_RDONLY)
        except OSError as error:
            raise files.unwritable(self.path, error) from None
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)

    def load(self) -> ActiveSet:
        try:
            return files.load(_FORMAT, self.path) or self._as_last_saved()
        except FabricError as error:
            if error.reason != Reason.RECORD_CORRUPT:
                raise
            return self._as_last_saved()  # the next listing writes it anew

    def save(self, active: ActiveSet) -> None:
        self._saved = copy.deepcopy(active)
        files.save(_FORMAT, self.path, active)

    def _as_last_saved(self) -> ActiveSet:
        return copy.deepcopy(self._saved) if self._saved.instance.startswith(self._host.boot_id()) else ActiveSet()
