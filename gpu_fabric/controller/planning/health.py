"""How a node stands, from its agent's report, our pods on it and what the cluster has been offered."""

from typing import NamedTuple

from gpu_fabric.api.gpu_node import Phase
from gpu_fabric.api.reasons import Reason
from gpu_fabric.api.status import NodeStatus, State
from gpu_fabric.api.views.pods import PodView
from gpu_fabric.controller.integrations.gpu_operator import operands, plugin
from gpu_fabric.controller.planning.deadlines import Deadlines
from gpu_fabric.controller.planning.node_state import PUBLISHER_COMPONENTS, NodeState
from gpu_fabric.controller.planning.pod_failures import advice_for, why_cannot_start
from gpu_fabric.controller.snapshot import Snapshot
from gpu_fabric.plan.publishers import Interface, RunBy
from gpu_fabric.spec import resources

# What NVIDIA's device plugin offers: whole, shared or MIG. Its network operator also publishes under nvidia.com.
_CONTAINER_GPU_PREFIXES = (resources.NVIDIA_GPU, "nvidia.com/mig-")
_STATE_BY_PHASE: dict[Phase, State] = {"Blocked": "waiting", "Failed": "failed"}
_NO_POD = "no pod was made: see the events of its DaemonSet"
_READY = NodeStatus("ready", Reason.READY)


class _Awaited(NamedTuple):
    name: str  # part of the wait's digest, which `gpu-fabric status` of any release must match
    starting: Reason
    overdue: Reason


_AGENT = _Awaited("Agent", Reason.AGENT_STARTING, Reason.AGENT_NOT_READY)
_PUBLISHER = _Awaited("Publisher", Reason.PUBLISHER_STARTING, Reason.PUBLISHER_NOT_READY)


def node_status(state: NodeState, snapshot: Snapshot, deadlines: Deadlines) -> NodeStatus:
    if not state.reachable:
        message = "the Node is not Ready; mend it, or delete it from the cluster"
        return NodeStatus("waiting", Reason.UNREACHABLE, message)
    if state.gpu_node is None:
        return NodeStatus("progressing", Reason.JOINING)
    generation = state.gpu_node.asked_since

    def starting(awaited: _Awaited, pods: list[PodView], no_pod: str, meanwhile: str = "") -> NodeStatus:
        # Keyed by what is awaited, so that a mended declaration or a new pod is given its own time.
        if not deadlines.passed(
            snapshot.monotonic, state.name, awaited.name, str(generation), *(pod.name for pod in pods)
        ):
            return NodeStatus("progressing", awaited.starting, meanwhile)
        fix = meanwhile or (advice_for(pods[0]) if pods else no_pod)
        return NodeStatus("failed", awaited.overdue, f"nothing from it after {deadlines.seconds:.0f} s; {fix}")

    agents = [pod for pod in state.pods_of("agent") if not pod.deleting]
    if cause := why_cannot_start(agents):
        return NodeStatus("failed", Reason.AGENT_CANNOT_START, cause)
    if state.phase is None or not state.has_ready_agent:
        return starting(_AGENT, agents, _NO_POD, _silent_agent(state, agents))
    if state.intent == "Serve" and (cause := why_cannot_start(state.pods_of("driver"))):
        return NodeStatus("failed", Reason.DRIVER_CANNOT_START, cause)
    if state.phase != "Ready":
        return NodeStatus(_STATE_BY_PHASE.get(state.phase, "progressing"), state.report.reason, state.report.message)
    publishers = state.pods_of(*PUBLISHER_COMPONENTS)
    if cause := why_cannot_start(publishers):
        return NodeStatus("failed", Reason.PUBLISHER_CANNOT_START, cause)
    if not state.has_publisher and operands.operator_publishes(state.node, state.current, snapshot):
        serves = state.node.labels.get(operands.PLUGIN) == "true" and _is_published(state, snapshot)
        return _READY if serves else starting(_PUBLISHER, [], plugin.ADVICE)
    if state.report.share and not state.report.share.offered:  # the agent warns of why
        return _READY
    if state.current and state.current.publisher_daemon_set and not any(pod.ready for pod in publishers):
        return starting(_PUBLISHER, publishers, _NO_POD)
    if not _is_published(state, snapshot):
        return starting(_PUBLISHER, publishers, "check that the node booted with the pool's node image settings")
    return _READY


def _silent_agent(state: NodeState, agents: list[PodView]) -> str:
    """What to say where a node has had a working agent, and the pod that is there now is not Ready."""
    if state.report.phase is None or not agents or agents[0].ready or agents[0].waiting:
        return ""
    pod = agents[0]
    return (
        f"pod {pod.name} is not Ready; if it stays so, it hangs or cannot reach the API server: "
        f"read `kubectl -n {pod.namespace} logs {pod.name}`, and delete the pod to start it again"
    )


def _is_published(state: NodeState, snapshot: Snapshot) -> bool:
    """Whether the cluster has been offered GPUs. The agent reads its own offer back, and a user's is not checked."""
    publisher = state.current.plan.groups[-1].publisher if state.current else None
    if publisher is None or publisher.run_by in (RunBy.AGENT, RunBy.USER):
        return True
    if publisher.interface is Interface.DRA:
        return any(each.devices for each in snapshot.slices_of(state.name))
    return any(name.startswith(_CONTAINER_GPU_PREFIXES) and n != "0" for name, n in state.node.allocatable.items())
