"""Who publishes a pool's GPUs, and who binds them. Every other module asks here."""

from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from gpu_fabric.spec.pool import PoolSpec

Publisher = Literal["device-plugin", "nvidia-device-plugin", "dra", "host-device-plugin", "host-dra", "none"]
Binder = Literal["agent", "publisher", "none"]


def fabric_mode(pool: "PoolSpec") -> Literal["full-passthrough", "shared-nvswitch", "vgpu"]:
    return pool.fabric_manager.mode if pool.fabric_manager else "full-passthrough"


def publisher(pool: "PoolSpec") -> Publisher:
    """Unset, the device plugin is on and DRA is off. With both on, the device plugin wins."""
    if fabric_mode(pool) == "vgpu":
        return "none"
    containers = pool.workload == "container"
    on_host = containers and pool.node_image is not None and pool.node_image.has_host_publishers
    if pool.device_plugin.enabled is not False:
        return "host-device-plugin" if on_host else "nvidia-device-plugin" if containers else "device-plugin"
    if pool.dra is not None and pool.dra.enabled:
        return "host-dra" if on_host else "dra"
    return "none"


def binder(pool: "PoolSpec") -> Binder:
    """Who moves the GPUs to vfio. With `none` they stay on NVIDIA's driver."""
    if pool.workload == "container" or fabric_mode(pool) == "vgpu":
        return "none"
    return "publisher" if publisher(pool) == "dra" else "agent"
