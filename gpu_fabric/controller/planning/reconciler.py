"""One pass of the controller: from a snapshot to the writes that it needs."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from gpu_fabric.api.reasons import Reason
from gpu_fabric.api.status import NodeStatus, Note
from gpu_fabric.api.views.kubevirt import KubeVirtView
from gpu_fabric.controller.integrations import kubevirt
from gpu_fabric.controller.integrations.gpu_operator import plugin
from gpu_fabric.controller.integrations.gpu_operator.restarts import DriverRestarts, has_work
from gpu_fabric.controller.planning import controller_state, daemon_sets, finalizers, letting_go, rollout, summary
from gpu_fabric.controller.planning.controller_state import Refused
from gpu_fabric.controller.planning.deadlines import Deadlines, pool_subject
from gpu_fabric.controller.planning.faults import Faults
from gpu_fabric.controller.planning.membership import Membership
from gpu_fabric.controller.planning.node_state import NodeState
from gpu_fabric.controller.planning.pools import Pool, assemble
from gpu_fabric.controller.planning.reports import report
from gpu_fabric.controller.planning.resting import RestingNodes
from gpu_fabric.controller.planning.stages import PendingChange
from gpu_fabric.controller.planning.transition import Transition
from gpu_fabric.controller.snapshot import Snapshot
from gpu_fabric.controller.writes import Write, delete, patch


@dataclass
class Reconciliation:
    """The result of one pass: three rounds of writes, and how things stand.

    The rounds are `shared`, `nodes` and the reports. In a round the inner lists are independent, and each stops at its
    first failure.
    """

    shared: list[list[Write]] = field(default_factory=list)
    nodes: list[list[Write]] = field(default_factory=list)
    reports: list[list[Write]] = field(default_factory=list)
    progress_reports: list[list[Write]] = field(default_factory=list)  # these can wait
    pools: Mapping[str, Pool] = field(default_factory=dict)
    summaries: dict[str, summary.Summary] = field(default_factory=dict)
    members: dict[str, summary.Member] = field(default_factory=dict)
    changes: Mapping[str, PendingChange] = field(default_factory=dict)  # of the nodes that were not resting
    faults: Mapping[str, Exception] = field(default_factory=dict)
    at_rest: bool = True  # only an event can change anything, and not the passing of time


class Reconciler:
    def __init__(self, deadlines: Deadlines) -> None:
        self._deadlines = deadlines
        self._membership = Membership()
        self._resting = RestingNodes()

    def reconcile(self, snapshot: Snapshot, refused: Refused) -> Reconciliation:
        """One pass. `refused` has the API server's answer to each write that it turned down in the pass before."""
        faults = Faults()
        pools = assemble(snapshot, faults)
        result = Reconciliation(pools=pools, faults=faults.caught)
        # A restart of the GPU Operator's driver is planned for all of its nodes together.
        in_concert = has_work(snapshot, (pool.resolved.spec for pool in pools.values() if pool.resolved))
        self._resting.wake(snapshot, pools, everyone=in_concert or bool(refused))
        resting = self._resting.groups()
        states = self._membership.node_states(snapshot, pools, snapshot.nodes.keys() - self._resting.members.keys())
        restarts = _driver_restarts(snapshot, pools, states, faults)
        lost = letting_go.lost_nodes(states, snapshot, self._deadlines)
        absent, gone = letting_go.without_node(snapshot)

        transitions = [
            Transition(state, snapshot, self._deadlines, restarts, faults, lost=state.name in lost) for state in states
        ]
        decisions = rollout.pace(transitions, pools)
        result.nodes = [each.writes for each in decisions.values()] + [[delete(each)] for each in gone]

        statuses = {name: each.status for name, each in decisions.items()}
        result.shared, restarting = restarts.begin(statuses)
        result.changes = {each.state.name: each.change for each in transitions}

        every_kind = [*states, *(each.state for each in resting)]
        kubevirt_writes = _kubevirt_writes(snapshot, pools, every_kind, faults)
        result.shared += kubevirt_writes
        awaited = [state for state in every_kind if not (state.owner and state.name in lost)]
        untidy = restarts.pools | {each.pool_name for each in absent}
        result.shared += _finalizer_writes(snapshot, pools, awaited, untidy, kubevirt_tidy=not kubevirt_writes)
        result.shared += daemon_sets.tend(snapshot, pools, every_kind, absent)

        planned = _members(states, statuses | restarting, refused)
        result.members = self._resting.members | planned
        self._summarize(result, snapshot, [*planned.values(), *resting], refused)
        _add_reports(result, snapshot)
        self._deadlines.end_pass(self._resting.members)
        idle = (each.state.name for each in transitions if not each.needs_turn)
        self._resting.take_in(planned[name] for name in idle if not decisions[name].writes)
        return result

    def _summarize(
        self, result: Reconciliation, snapshot: Snapshot, every_kind: list[summary.Member], refused: Refused
    ) -> None:
        members = defaultdict(list)
        for member in every_kind:
            for name in member.state.pool_names:
                members[name].append(member)
        general = [
            Note(Reason.WRITE_REFUSED, f"{kind} {name}: {answer}")
            for kind, name, answer in controller_state.shared_refusals(refused)
        ]
        if any(each.deleting for each in snapshot.installations.values()):
            message = "the GpuPassthroughCluster is being destroyed and waits for this pool; destroy its stack"
            general.append(Note(Reason.CLUSTER_DELETING, message))
        for name, pool in result.pools.items():
            pool.warnings += general
            if pool.resolved:
                every_node = (snapshot.nodes.get(n, each.state.node) for each in members[name] for n in each.names)
                pool.warnings += plugin.warnings(pool.resolved, every_node, snapshot)
            wait = (pool_subject(name), str(pool.view.generation), pool.awaited)
            overdue = bool(pool.awaited) and self._deadlines.passed(snapshot.monotonic, *wait)
            nodes = (each.state.name for each in members[name])
            result.summaries[name] = summary.summarize(pool, members[name], overdue=overdue)._replace(
                controller_state=controller_state.of_pool(name, nodes, self._deadlines, refused)
            )
        nodes_are_ready = all(each.status.state == "ready" for each in every_kind)  # one may have outlived its pool
        result.at_rest = nodes_are_ready and all(each.phase == "Ready" for each in result.summaries.values())


def _members(
    states: list[NodeState], statuses: Mapping[str, NodeStatus], refused: Refused
) -> dict[str, summary.Member]:
    members = {}
    for state in states:
        answer = controller_state.refusal_of(state.name, refused)
        status = NodeStatus("failed", Reason.WRITE_REFUSED, answer) if answer else statuses[state.name]
        members[state.name] = summary.Member(state, status)
    return members


def _driver_restarts(
    snapshot: Snapshot, pools: Mapping[str, Pool], states: list[NodeState], faults: Faults
) -> DriverRestarts:
    """What the GPU Operator's objects need. A pool that they cannot serve gets an error."""
    specs = [pool.resolved.spec for pool in pools.values() if pool.resolved and not pool.deleting]
    frozen = {name for name, pool in pools.items() if pool.frozen and not pool.deleting}
    nodes = [state.node for state in states]
    restarts = faults.attempt("the GPU Operator's driver", DriverRestarts.plan, snapshot, specs, frozen, nodes)
    if isinstance(restarts, Note):
        restarts = DriverRestarts.failed(specs, restarts)
    for name, error in restarts.errors.items():
        pools[name].errors.append(error)
    return restarts


def _kubevirt_writes(
    snapshot: Snapshot, pools: Mapping[str, Pool], states: list[NodeState], faults: Faults
) -> list[list[Write]]:
    """The patch that each KubeVirt resource needs. A pool that one of them hinders gets a warning."""

    def reconcile(live: KubeVirtView) -> list[Write]:
        for pool in pools.values():
            pool.warnings += kubevirt.warnings(live, pool.resolved.spec) if pool.resolved else []
        # A name stays permitted for as long as any node still has the pool that offers it.
        declared = (pool.resolved for pool in pools.values() if not pool.deleting)
        specs = [each.spec for each in dict.fromkeys((*declared, *(state.current for state in states))) if each]
        return [patch(live, body)] if (body := kubevirt.merge_patch(live, specs)) else []

    writes = []
    for live in snapshot.kubevirts.values():
        planned = faults.attempt(f"KubeVirt {live.qualified_name}", reconcile, live)
        if isinstance(planned, Note):
            for pool in pools.values():
                pool.warnings.append(planned)
        elif planned:
            writes.append(planned)
    return writes


def _finalizer_writes(
    snapshot: Snapshot,
    pools: Mapping[str, Pool],
    awaited: list[NodeState],
    untidy: frozenset[str],
    *,
    kubevirt_tidy: bool,
) -> list[list[Write]]:
    """`awaited` are the nodes that a deletion waits for, and `untidy` the pools that have something else left."""
    writes = [
        finalizers.for_declaration(each, pools, awaited, tidy=kubevirt_tidy and each.pool_name not in untidy)
        for each in (*snapshot.pools.values(), *snapshot.attachments)
    ]
    return writes + [
        finalizers.for_installation(each, snapshot, tidy=kubevirt_tidy) for each in snapshot.installations.values()
    ]


def _add_reports(result: Reconciliation, snapshot: Snapshot) -> None:
    for declaration in (*snapshot.pools.values(), *snapshot.attachments):
        pool = result.pools.get(declaration.pool_name)
        if pool is None and declaration.inline:
            continue  # its pool comes next, or has just gone
        summed = result.summaries[pool.name] if pool else summary.without_pool(declaration.pool_name)
        if needed := report(declaration, summed, pool, snapshot.now):
            (result.progress_reports if needed.mere_progress else result.reports).append(needed.writes)
