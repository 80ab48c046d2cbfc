"""Giving up on a node whose agent cannot release it, and on a GpuNode whose Node has gone."""

from collections.abc import Sequence

from gpu_fabric.api.views.gpu_node import GpuNodeView
from gpu_fabric.controller.planning.deadlines import Deadlines
from gpu_fabric.controller.planning.node_state import NodeState
from gpu_fabric.controller.snapshot import Snapshot
from gpu_fabric.spec import names

ABANDON_SECONDS = 300

_GPU_RESOURCE_PREFIXES = (f"{names.GROUP}/", "nvidia.com/")


def lost_nodes(states: Sequence[NodeState], snapshot: Snapshot, deadlines: Deadlines) -> set[str]:
    """The nodes that have been unreachable for so long that no deletion waits for them.

    The time is the controller's own. The condition's timestamp may be the node's, so it only tells outages apart.
    """
    return {
        state.name
        for state in states
        if not state.reachable
        and deadlines.passed(snapshot.monotonic, state.name, "lost", state.node.ready_changed, seconds=ABANDON_SECONDS)
    }


def endangered_pods(state: NodeState, snapshot: Snapshot) -> list[str]:
    """The pods that would lose their driver if the node were let go. The API server is asked, since no agent can be."""
    # The GPU Operator would take the node back, with a driver and a binder of its own.
    has_operator = snapshot.operator_drivers or snapshot.gpu_clusters
    if state.placed_driver is None and not (
        has_operator and names.OPERATOR_LABELS_ANNOTATION in state.node.annotations
    ):
        return []
    custom = state.node.annotations.get(names.RESOURCES_ANNOTATION, "").split(",")
    return sorted(
        pod.qualified_name
        for pod in snapshot.every_pod_on(state.name)
        # A deleted pod on an unreachable node ends the moment that node is back, along with the driver's.
        if not pod.ended
        and (state.reachable or not pod.deleting)
        and (pod.has_claims or any(name.startswith(_GPU_RESOURCE_PREFIXES) or name in custom for name in pod.limits))
    )


def without_node(snapshot: Snapshot) -> tuple[list[GpuNodeView], list[GpuNodeView]]:
    """The GpuNodes whose Node has gone: those to keep for now, and those to delete.

    Kubernetes keeps such a node's pods for about a minute, in case it registers again. So do we its VMs and cordons.
    """
    kept: list[GpuNodeView] = []
    gone: list[GpuNodeView] = []
    for name, each in snapshot.gpu_nodes.items():
        if name not in snapshot.nodes:
            matters = each.report.workloads or each.cordons or each.retired
            may_return = matters and any(pod.node == name and not pod.deleting for pod in snapshot.pods.values())
            (kept if may_return else gone).append(each)
    return kept, gone
