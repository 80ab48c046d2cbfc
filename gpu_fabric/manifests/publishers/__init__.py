"""The objects that each publisher of a pool needs."""

from gpu_fabric.manifests.common import Object
from gpu_fabric.manifests.publishers import nvidia_plugin, requests
from gpu_fabric.manifests.publishers.dra import dra_mismatch, dra_objects
from gpu_fabric.plan.resolve import resolve
from gpu_fabric.spec import resources
from gpu_fabric.spec.cluster import DeploymentOptions
from gpu_fabric.spec.pool import PoolSpec

__all__ = ["device_plugin_objects", "dra_mismatch", "dra_objects", "publisher_daemon_set_name"]


def publisher_daemon_set_name(pool: PoolSpec) -> str | None:
    """The DaemonSet that publishes the pool. None where the agent does, or the OS, or nothing."""
    return resolve(pool).primary.daemon_set


def device_plugin_objects(pool: PoolSpec, placement: DeploymentOptions) -> dict[str, Object]:
    """A GpuPool's children, by role. They depend on neither `fabric_manager` nor `dra`, which may live elsewhere."""
    if pool.workload != "container":
        return requests.request_policies(pool) if resources.reserved(pool).partitions else {}
    if pool.node_image is not None and pool.node_image.has_host_publishers:
        return {}
    # They outlive `enabled: false`: nodes keep their pod until the controller hands each one over.
    return nvidia_plugin.plugin_objects(pool, placement)
