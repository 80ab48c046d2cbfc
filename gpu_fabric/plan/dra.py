"""The resolved settings of NVIDIA's DRA driver."""

from dataclasses import dataclass

from gpu_fabric.spec import names, roles, versions
from gpu_fabric.spec.pool_keys import PoolKeys
from gpu_fabric.spec.publishing import DraSettings


@dataclass(frozen=True)
class DraPlan:
    """The settings that the driver's pod runs with. Replacing that pod needs an idle node."""

    image: str
    driver_root: str
    feature_gates: dict[str, bool]


def resolve_dra(pool: PoolKeys) -> DraPlan:
    """The driver's settings, whether or not it is the pool's publisher."""
    dra = pool.dra or DraSettings()
    gates = dict(dra.feature_gates)
    if pool.workload != "container":
        gates |= {versions.PASSTHROUGH_GATE: True, versions.METADATA_GATE: True}
    if roles.fabric_mode(pool) == "shared-nvswitch":
        gates[versions.PARTITION_GATE] = True
    return DraPlan(dra.driver_image, dra.driver_root or _default_driver_root(pool), dict(sorted(gates.items())))


def _default_driver_root(pool: PoolKeys) -> str:
    if roles.driver_source(pool) != "host":
        return names.CONTAINER_DRIVER_ROOT
    return "/usr/local" if pool.node_image is not None and pool.node_image.os == "talos" else "/"
