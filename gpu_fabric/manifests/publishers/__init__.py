"""The objects that each publisher of a pool needs."""

from gpu_fabric.manifests.common import Object
from gpu_fabric.manifests.publishers import nvidia_plugin, own_dra, requests
from gpu_fabric.manifests.publishers.dra import dra_mismatch, nvidia_dra_access, nvidia_dra_objects
from gpu_fabric.plan.resolve import resolve
from gpu_fabric.spec.cluster import DeploymentOptions
from gpu_fabric.spec.pool import PoolSpec

__all__ = ["device_plugin_objects", "dra_mismatch", "dra_objects", "publisher_daemon_set_name"]


def publisher_daemon_set_name(pool: PoolSpec) -> str | None:
    """The DaemonSet that publishes the pool. None where the agent does, or the OS, or nothing."""
    return resolve(pool).primary.daemon_set


def dra_objects(pool: PoolSpec, placement: DeploymentOptions) -> dict[str, Object]:
    """A DraDriver's children, by role. Only `pool.dra` decides which roles there are.

    They outlive `enabled: false`: a node keeps its driver until its last VM has ended.
    """
    if pool.dra is None:
        return {}
    if pool.dra.is_ours:  # a node that had NVIDIA's driver runs it on until then, and it needs its rights
        return nvidia_dra_access(pool, placement) | own_dra.own_dra_objects(pool)
    return nvidia_dra_objects(pool, placement)


def device_plugin_objects(pool: PoolSpec, placement: DeploymentOptions) -> dict[str, Object]:
    """A GpuPool's children, by role. They depend on neither `fabric_manager` nor `dra`, which may live elsewhere."""
    if pool.workload != "container":
        policies = requests.request_policies(pool)
        return policies | (nvidia_plugin.plugin_objects(pool, placement) if pool.container_gpus else {})
    if pool.node_image is not None and pool.node_image.has_host_publishers:
        return {}
    # They outlive `enabled: false`: nodes keep their pod until the controller hands each one over.
    return nvidia_plugin.plugin_objects(pool, placement)
