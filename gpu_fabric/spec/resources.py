"""The names under which a pool's GPUs are asked for."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from gpu_fabric.spec import names, roles
from gpu_fabric.spec.pool_keys import PoolKeys
from gpu_fabric.spec.publishing import LONGEST_RESOURCE_NAME, PARTITION_SIZES

__all__ = [
    "DRA_DRIVER",
    "NVIDIA_GPU",
    "PARTITION_SIZES",
    "Clash",
    "Resources",
    "base_name",
    "clashes",
    "device_class",
    "layout_sizes",
    "reserved",
    "resources",
]

DRA_DRIVER = "gpu.nvidia.com"
NVIDIA_GPU = "nvidia.com/gpu"
SUFFIXES = (*(f"x{size}" for size in PARTITION_SIZES), "slots", "nvswitch", "audio")
DIGEST_LENGTH = 8


@dataclass(frozen=True)
class Resources:
    """The names of a pool's extended resources.

    `gpus` is set outside shared mode, `partitions` (by size) inside it, and `counter` with flexible partitions.
    """

    gpus: str | None
    partitions: dict[int, str]
    counter: str | None
    nvswitches: str | None
    audio: str | None

    def all(self) -> list[str]:
        return [
            name for name in (self.gpus, *self.partitions.values(), self.counter, self.nvswitches, self.audio) if name
        ]


@dataclass(frozen=True)
class Clash:
    """A name that both `pool` and the earlier pool `other` claim. `path` is the key of `pool` to change."""

    pool: str
    other: str
    path: tuple[str, ...]
    message: str


def base_name(pool: PoolKeys) -> str:
    return pool.device_plugin.resource_name or f"{names.GROUP}/{pool.name}"


def layout_sizes(pool: PoolKeys) -> tuple[int, ...]:
    """The partition sizes that the pool offers whenever it is in shared mode."""
    layout = pool.device_plugin.partitions
    return PARTITION_SIZES if layout == "flexible" else tuple(sorted(set(layout)))


def reserved(pool: PoolKeys) -> Resources:
    """Every name that our device plugin could offer for the pool, in any mode and with any layout."""
    if pool.workload == "container" or pool.device_plugin.enabled is False:
        return Resources(None, {}, None, None, None)
    base = base_name(pool)
    partitions = {size: _suffixed(base, f"x{size}") for size in PARTITION_SIZES}
    return Resources(base, partitions, _suffixed(base, "slots"), _suffixed(base, "nvswitch"), _suffixed(base, "audio"))


def _suffixed(base: str, suffix: str) -> str:
    """`<base>-<suffix>`. Where that is too long for Kubernetes, a digest stands for the end of the base."""
    domain, _, name = base.partition("/")
    room = LONGEST_RESOURCE_NAME - len(f"-{suffix}")
    if len(name) > room:
        digest = f"-{hashlib.sha256(name.encode()).hexdigest()[:DIGEST_LENGTH]}"
        name = name[: room - len(digest)] + digest
    return f"{domain}/{name}-{suffix}"


def resources(pool: PoolKeys) -> Resources:
    """The extended resources that our device plugin offers for the pool."""
    if roles.publisher(pool) != "device-plugin":
        return Resources(None, {}, None, None, None)
    every = reserved(pool)
    if roles.fabric_mode(pool) != "shared-nvswitch":
        return Resources(every.gpus, {}, None, every.nvswitches, every.audio)
    counter = every.counter if pool.device_plugin.partitions == "flexible" else None
    return Resources(None, {size: every.partitions[size] for size in layout_sizes(pool)}, counter, None, None)


def device_class(pool: PoolKeys) -> str:
    """The DeviceClass that a DraDriver creates for the pool."""
    return f"{pool.name}.{names.GROUP}"


def clashes(pools: Iterable[PoolKeys]) -> Iterator[Clash]:
    """Names that would mean two things. Give the older pools first.

    Pools may share a resource name if their partitions agree, as a pool does with its successor while it is renamed.
    """
    owners: dict[str, PoolKeys] = {}
    class_owner: PoolKeys | None = None
    for pool in pools:
        own_names = reserved(pool).all()
        found = (_clash(pool, owners[name], name) for name in own_names if name in owners)
        if clash := next(filter(None, found), None):
            yield clash
        else:
            owners = dict.fromkeys(own_names, pool) | owners
        if pool.dra is not None and pool.dra.standard_device_classes and not pool.dra.is_ours:
            if class_owner is None:
                class_owner = pool
            else:
                fix = f"is also on in pool {class_owner.name}, and those classes exist once; turn it off in one pool"
                yield Clash(pool.name, class_owner.name, ("dra", "standardDeviceClasses"), fix)


def _clash(pool: PoolKeys, other: PoolKeys, name: str) -> Clash | None:
    if base_name(pool) != base_name(other):
        fix = f"{name} is also a resource of pool {other.name}; rename the pool, or set another resourceName"
        return Clash(pool.name, other.name, ("devicePlugin", "resourceName"), fix)
    if pool.device_plugin.partitions != other.device_plugin.partitions:
        fix = (
            f"differs from pool {other.name}, which is also named {name}, so each would refuse the other's requests; "
            "give both the same partitions, or set another resourceName"
        )
        return Clash(pool.name, other.name, ("devicePlugin", "partitions"), fix)
    return None
