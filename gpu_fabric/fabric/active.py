"""Which partitions are active. After a restart Fabric Manager expects its caller to know."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from gpu_fabric import store
from gpu_fabric.fabric import files, paths
from gpu_fabric.fabric.errors import FabricError
from gpu_fabric.host import Host


@dataclass(frozen=True)
class Activation:
    id: int
    vfs: tuple[str, ...] = ()
    inherited: bool = False  # from before a restart, and nobody has looked yet whether a VM still has it
    interrupted: bool = False  # a restart took its links down


@dataclass
class Record:
    instance: str = ""  # of the Fabric Manager that knows these
    partitions: dict[int, Activation] = field(default_factory=dict)


class ActiveRecord:
    """The file that holds a `Record`. The start-up scripts look in it for the key "id"."""

    def __init__(self, host: Host) -> None:
        self.path = host.path(paths.ACTIVE_RECORD)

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

    def load(self) -> Record:
        try:
            return files.load(_FORMAT, self.path) or Record()
        except FabricError as error:
            if error.reason != "RecordCorrupt":
                raise
            return Record()  # the next listing writes it anew

    def save(self, record: Record) -> None:
        partitions = [asdict(record.partitions[key]) for key in sorted(record.partitions)]
        files.save(_FORMAT, self.path, {"instance": record.instance, "partitions": partitions})


def _parse(document: dict[str, Any]) -> Record:
    activations = (
        Activation(int(each["id"]), tuple(map(str, each["vfs"])), bool(each["inherited"]), bool(each["interrupted"]))
        for each in document["partitions"]
    )
    return Record(str(document["instance"]), {activation.id: activation for activation in activations})


_FORMAT: store.Format[Any] = store.Format(_parse, dict, indent=1)
