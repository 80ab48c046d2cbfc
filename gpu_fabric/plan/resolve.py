"""From a pool's declaration to the plan of each of its nodes."""

from gpu_fabric.plan.node_plan import FabricPlan, GpuGroup, NodePlan
from gpu_fabric.plan.publishers import PUBLISHERS, Interface
from gpu_fabric.spec import resources, roles
from gpu_fabric.spec.pool import PoolSpec
from gpu_fabric.spec.rules.fabric import host_settings


def resolve(pool: PoolSpec) -> NodePlan:
    return NodePlan(pool.name, (_group(pool),), _fabric(pool))


def _group(pool: PoolSpec) -> GpuGroup:
    publisher, offered = PUBLISHERS[roles.publisher(pool)], resources.resources(pool)
    layout = pool.device_plugin.partitions
    return GpuGroup(
        devices=pool.devices,
        workload=pool.workload,
        fabric_mode=roles.fabric_mode(pool),
        binder=roles.binder(pool),
        publisher=publisher,
        daemon_set=publisher.daemon_set_prefix and f"{publisher.daemon_set_prefix}-{pool.name}",
        resources=offered,
        layout=layout if offered.partitions and layout != "flexible" else None,
        device_class=resources.device_class(pool) if publisher.interface is Interface.DRA else None,
    )


def _fabric(pool: PoolSpec) -> FabricPlan | None:
    settings = host_settings(pool)
    if settings is None:
        return None
    return FabricPlan(settings, f"gpu-fabric-driver-{pool.name}" if settings.driver_source == "container" else None)
