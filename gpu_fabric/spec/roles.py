"""Who publishes a pool's GPUs and who binds them, as the rules and `plan.resolve` work it out."""

from typing import Literal

from gpu_fabric.spec.fabric import DriverSource, FabricManagerSettings, FabricMode
from gpu_fabric.spec.pool_keys import PoolKeys
from gpu_fabric.spec.publishing import BINDING_PUBLISHERS, Publisher, choose_publisher

Binder = Literal["agent", "publisher", "none"]


def fabric_mode(pool: PoolKeys) -> FabricMode:
    return pool.fabric_manager.mode if pool.fabric_manager else "full-passthrough"


def driver_source(pool: PoolKeys) -> DriverSource:
    return pool.fabric_manager.driver_source if pool.fabric_manager else "host"


def publisher(pool: PoolKeys) -> Publisher:
    if fabric_mode(pool) == "vgpu":
        return "none"
    return choose_publisher(
        pool.device_plugin,
        pool.dra,
        containers=pool.workload == "container",
        host_has_publishers=pool.node_image is not None and pool.node_image.has_host_publishers,
    )


def binder(pool: PoolKeys) -> Binder:
    """Who moves the GPUs to vfio. With `none` they stay on NVIDIA's driver."""
    if pool.workload == "container" or fabric_mode(pool) == "vgpu":
        return "none"
    return "publisher" if publisher(pool) in BINDING_PUBLISHERS else "agent"


def runs_nvidia_plugin(pool: PoolKeys) -> bool:
    """Whether we deploy NVIDIA's device plugin, for all of a node's GPUs or for the containers' share."""
    return publisher(pool) == "nvidia-device-plugin" or bool(pool.container_gpus)


def host_settings(pool: PoolKeys) -> FabricManagerSettings | None:
    """The Fabric Manager settings that the nodes apply: none without a policy, or where a VM gets the whole board."""
    whole_board = binder(pool) == "agent" and fabric_mode(pool) == "full-passthrough" and not pool.container_gpus
    return None if whole_board else pool.fabric_manager
