"""Keeping a driver's or publisher's pods for as long as their nodes need them, whatever becomes of their DaemonSet."""

from collections.abc import Mapping, Sequence

from gpu_fabric.api.views.gpu_node import GpuNodeView
from gpu_fabric.api.views.pods import DaemonSetView
from gpu_fabric.controller.planning.finalizers import set_finalizers
from gpu_fabric.controller.planning.node_state import PUBLISHER_COMPONENTS, NodeState
from gpu_fabric.controller.planning.pools import Pool
from gpu_fabric.controller.snapshot import Snapshot
from gpu_fabric.controller.writes import Write, delete, orphan
from gpu_fabric.spec import names

_HELD = ("driver", *PUBLISHER_COMPONENTS)


def tend(
    snapshot: Snapshot, pools: Mapping[str, Pool], states: list[NodeState], absent: Sequence[GpuNodeView]
) -> list[list[Write]]:
    """A finalizer on each DaemonSet in use, since an update can drop one while a node waits for its VMs.

    Pods are deleted here as their labels go where Kubernetes will not do it: it no longer tends a DaemonSet that is
    being deleted, and our admission policy keeps it from a driver's pod. `absent` nodes may yet register again.
    """
    away = {each.name for each in absent}
    used: set[str | None] = set()
    if away:
        used |= {pod.daemon_set for pod in snapshot.pods.values() if pod.node in away and pod.component in _HELD}
    writes = []
    for state in states:
        placed = {state.placed_driver, state.placed_publisher}
        used |= placed
        for pod in state.pods_of(*_HELD) if state.reachable else ():
            used.add(pod.daemon_set)
            daemon_set = snapshot.daemon_sets.get(pod.daemon_set)
            untended = pod.component == "driver" or daemon_set is None or daemon_set.deleting
            if untended and pod.daemon_set not in placed and not pod.deleting:
                writes.append([delete(pod)])
    declared = {name for pool in pools.values() if not pool.deleting for name in pool.daemon_sets}
    for name, each in snapshot.daemon_sets.items():
        if each.deleting and name in declared and names.FINALIZER in each.finalizers:
            writes.append(_make_way(each, snapshot))
        else:
            writes.append(set_finalizers(each, [names.FINALIZER] * (name in used)))
    return writes


def _make_way(daemon_set: DaemonSetView, snapshot: Snapshot) -> list[Write]:
    """Lets one go that is still declared, without its pods. It cannot be made again before, and then adopts them."""
    if "orphan" in daemon_set.finalizers:
        return []
    if any(daemon_set.uid in pod.owners for pod in snapshot.pods.values()):
        return [orphan(daemon_set)]
    return set_finalizers(daemon_set, [])
