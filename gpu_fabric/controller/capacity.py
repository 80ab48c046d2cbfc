"""What could start on a node now. `gpu-fabric status` and the controller's metrics both count with this."""

from collections.abc import Collection, Iterable

from gpu_fabric.controller.planning.node_state import NodeState
from gpu_fabric.plan import capacity
from gpu_fabric.plan.capacity import Free
from gpu_fabric.spec import names

# Other taints are an administrator's, and the pool's VMs are taken to tolerate them.
_CLOSING_TAINTS = (names.STARTUP_TAINT, names.DRAINING_TAINT, "node.kubernetes.io/", "ToBeDeletedByClusterAutoscaler")


def free_on(state: NodeState) -> Free:
    """How many VMs of each size could start on a node, as far as its agent knows. A closed node has room for none."""
    if state.current is None:
        return {}
    report, group = state.report, state.current.plan.primary
    sizes = capacity.sizes_of(group, report.known_gpus - (len(report.share.gpus) if report.share else 0))
    if not _takes_vms(state):
        return dict.fromkeys(sizes, 0)
    if report.free is None:
        return room_among(state, report.free_gpus, sizes)
    return {size: report.free.get(size, 0) for size in sizes}


def room_among(state: NodeState, gpus: Collection[str], sizes: Iterable[int]) -> Free:
    """The room that these free GPUs leave, for a publisher that gives no count of its own."""
    if state.current and state.current.plan.primary.fabric_mode == "shared-nvswitch":
        found = capacity.in_partitions((each.addresses for each in state.report.partitions), gpus)
        return {size: found.get(size, 0) for size in sizes}
    return {size: len(gpus) // size for size in sizes}


def total(nodes: Iterable[Free]) -> Free:
    summed: Free = {}
    for free in nodes:
        for size, count in free.items():
            summed[size] = summed.get(size, 0) + count
    return dict(sorted(summed.items()))


def _takes_vms(state: NodeState) -> bool:
    node = state.node
    repels = any(each.key.startswith(_CLOSING_TAINTS) and each.effect != "PreferNoSchedule" for each in node.taints)
    serves = state.intent == "Serve" and (state.phase == "Ready" or state.serves_in_part)
    return serves and state.reachable and not node.unschedulable and not repels
