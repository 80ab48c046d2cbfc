"""How the controller finds every pool and node, worked out again from a snapshot for readers outside its process."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

from gpu_fabric.api.gpu_node import Intent
from gpu_fabric.api.gpu_pool import NodeCounts, PoolPhase
from gpu_fabric.api.status import NodeStatus, Note
from gpu_fabric.api.views.base import Labels
from gpu_fabric.api.views.gpu_node import AgentReport
from gpu_fabric.api.views.node import NodeView
from gpu_fabric.controller import capacity
from gpu_fabric.controller.planning import controller_state
from gpu_fabric.controller.planning.pools import Pool
from gpu_fabric.controller.planning.reconciler import Reconciler
from gpu_fabric.controller.planning.stages import Cost, PendingChange
from gpu_fabric.controller.planning.summary import Member, Summary
from gpu_fabric.controller.resolved import ResolvedPool
from gpu_fabric.controller.snapshot import Snapshot
from gpu_fabric.plan.capacity import Free
from gpu_fabric.plan.publishers import NVIDIA_PLUGIN


@dataclass(frozen=True)
class NodeEvaluation:
    """A node that a pool has or selects."""

    name: str
    view: NodeView
    status: NodeStatus
    pools: list[str]  # the pool that has it, then the one that it is moving to
    owner: str | None  # the pool that should have it
    current: ResolvedPool | None  # what its GpuNode has now
    intent: Intent | None
    report: AgentReport
    stale: bool  # the report is about an earlier spec or boot, or no Ready agent on a reachable node backs it
    cost: Cost | None  # of the change that it has yet to go through
    gets_new_pods: bool  # pods of ours are to be replaced, which disturbs no workload
    may_be_in_use: bool  # it has no GpuNode yet, and another publisher may have workloads there
    free: Free
    room_among: Callable[[Collection[str]], Free]  # what `free` would be at most, were only these GPUs free


@dataclass(frozen=True)
class PoolEvaluation:
    """A pool, with the status that the controller gives it."""

    name: str
    node_selector: Labels
    deleting: bool
    resolved: ResolvedPool | None  # None while the declaration is invalid or incomplete
    obstacle: Note | None  # why it changes no node
    phase: PoolPhase
    progress: str
    counts: NodeCounts
    gpus: int
    errors: tuple[str, ...]
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class Evaluation:
    pools: Mapping[str, PoolEvaluation]
    nodes: Mapping[str, NodeEvaluation]
    controller_runs: bool

    def nodes_of(self, pool: str) -> list[NodeEvaluation]:
        return [node for node in self.nodes.values() if pool in node.pools]


def evaluate(snapshot: Snapshot) -> Evaluation:
    """The result of the controller's next pass, with the deadlines and refusals that it has published."""
    controllers = [pod for pod in snapshot.pods.values() if pod.component == "controller"]
    if not any(pod.manages_kubevirt for pod in controllers):
        snapshot = replace(snapshot, kubevirts={})
    deadlines, refused = controller_state.read(snapshot)
    result = Reconciler(deadlines).reconcile(snapshot, refused)
    return Evaluation(
        pools={name: _pool(pool, result.summaries[name]) for name, pool in result.pools.items()},
        nodes={name: _node(member, result.changes[name]) for name, member in result.members.items()},
        controller_runs=any(pod.ready for pod in controllers),
    )


def _pool(pool: Pool, summary: Summary) -> PoolEvaluation:
    return PoolEvaluation(
        name=pool.name,
        node_selector=pool.view.node_selector,
        deleting=pool.deleting,
        resolved=pool.resolved,
        obstacle=summary.obstacle,
        phase=summary.phase,
        progress=summary.progress,
        counts=summary.counts,
        gpus=summary.gpus,
        errors=summary.errors,
        warnings=summary.warnings,
    )


def _node(member: Member, change: PendingChange) -> NodeEvaluation:
    state = member.state
    free = capacity.free_on(state)
    rolled = state.outdated(NVIDIA_PLUGIN.component)  # by Kubernetes itself
    return NodeEvaluation(
        name=state.name,
        view=state.node,
        status=member.status,
        pools=state.pool_names,
        owner=state.owner.name if state.owner else None,
        current=state.current,
        intent=state.intent,
        report=state.report,
        stale=state.report.phase is not None and not (state.phase and state.reachable and state.has_ready_agent),
        cost=change.cost,
        gets_new_pods=bool(change.old_agents or change.failed_pods or change.hands_plugin_over or rolled),
        may_be_in_use=state.gpu_node is None and change.may_be_in_use,
        free=free,
        room_among=lambda gpus: capacity.room_among(state, gpus, free),
    )
