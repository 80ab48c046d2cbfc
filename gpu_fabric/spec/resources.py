"""The extended resources that our device plugin offers for a pool."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from gpu_fabric.spec import names, roles

if TYPE_CHECKING:
    from gpu_fabric.spec.pool import PoolSpec

PARTITION_SIZES = (1, 2, 4, 8)


@dataclass(frozen=True)
class Resources:
    """`gpus` is set outside shared mode, `partitions` (by size) inside it, and `counter` with flexible partitions."""

    gpus: str | None
    partitions: dict[int, str]
    counter: str | None
    nvswitches: str | None
    audio: str | None

    def all(self) -> list[str]:
        return [
            name for name in (self.gpus, *self.partitions.values(), self.counter, self.nvswitches, self.audio) if name
        ]


def resources(pool: "PoolSpec") -> Resources:
    if roles.publisher(pool) != "device-plugin":
        return Resources(None, {}, None, None, None)
    base = pool.device_plugin.resource_name or f"{names.GROUP}/{pool.name}"
    if roles.fabric_mode(pool) != "shared-nvswitch":
        return Resources(base, {}, None, f"{base}-nvswitch", f"{base}-audio")
    layout = pool.device_plugin.partitions
    sizes = PARTITION_SIZES if layout == "flexible" else sorted(set(layout))
    counter = f"{base}-slots" if layout == "flexible" else None
    return Resources(None, {size: f"{base}-x{size}" for size in sizes}, counter, None, None)
