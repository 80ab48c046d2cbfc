"""From a pool's declaration to the plan of each of its nodes."""

from gpu_fabric.plan.dra import resolve_dra
from gpu_fabric.plan.marked_values import marked_values
from gpu_fabric.plan.node_plan import FabricPlan, GpuGroup, NodePlan
from gpu_fabric.plan.publishers import NVIDIA_DRA, OWN_DRA, PUBLISHERS, SHARE_PLUGIN, Interface, RunBy
from gpu_fabric.plan.support import SupportPlan
from gpu_fabric.spec import resources, roles
from gpu_fabric.spec.fabric import FabricManagerSettings
from gpu_fabric.spec.pool_keys import PoolKeys


def resolve(pool: PoolKeys) -> NodePlan:
    """The plan of each node of a pool. It is pure, and also takes a pool that the rules across keys have not seen."""
    group, fabric = _group(pool), _fabric(pool)
    groups = (group, _containers(group)) if pool.container_gpus else (group,)
    in_effect = {
        "device_plugin": any(each.publisher.interface is Interface.DEVICE_PLUGIN for each in groups),
        "dra": group.publisher.interface is Interface.DRA,
        "fabric_manager": fabric is not None,
    }
    unused = [section for section, used in in_effect.items() if not used]
    values = tuple(marked_values(pool, unused))
    return NodePlan(pool.name, groups, fabric, SupportPlan(pool), values, pool.container_gpus or 0)


def driver_daemon_set_name(pool_name: str, settings: FabricManagerSettings | None) -> str | None:
    """The name of the DaemonSet of NVIDIA's driver, or None where we deploy no driver."""
    return f"gpu-fabric-driver-{pool_name}" if settings and settings.driver_source == "container" else None


def _group(pool: PoolKeys) -> GpuGroup:
    publisher, offered = PUBLISHERS[roles.publisher(pool)], resources.resources(pool)
    layout = pool.device_plugin.partitions
    by_claims = publisher is OWN_DRA and roles.fabric_mode(pool) == "shared-nvswitch"
    return GpuGroup(
        pool=pool.name,
        devices=pool.devices.model_copy(update={"count": None}),
        count=pool.devices.count,
        workload=pool.workload,
        fabric_mode=roles.fabric_mode(pool),
        binder=roles.binder(pool),
        publisher=publisher,
        daemon_set=publisher.daemon_set_name(pool.name) if publisher.run_by is RunBy.DAEMON_SET else None,
        resources=offered,
        layout=layout if offered.partitions and layout != "flexible" else None,
        numa_hints=bool(pool.device_plugin.numa_hints and offered.all()),
        device_class=resources.device_class(pool) if publisher.interface is Interface.DRA else None,
        dra=resolve_dra(pool) if publisher is NVIDIA_DRA else None,
        partition_sizes=resources.PARTITION_SIZES if by_claims else tuple(offered.partitions),
        whole_board=bool(pool.whole_board),
    )


def _containers(vms: GpuGroup) -> GpuGroup:
    return GpuGroup(
        pool=vms.pool,
        devices=vms.devices,
        workload="container",
        fabric_mode=vms.fabric_mode,
        binder="none",
        publisher=SHARE_PLUGIN,
        daemon_set=SHARE_PLUGIN.daemon_set_name(vms.pool),
        resources=resources.Resources(None, {}, None, None, None),
        layout=None,
        device_class=None,
    )


def _fabric(pool: PoolKeys) -> FabricPlan | None:
    settings = roles.host_settings(pool)
    return None if settings is None else FabricPlan(settings, driver_daemon_set_name(pool.name, settings))
