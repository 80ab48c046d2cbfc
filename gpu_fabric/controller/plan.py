"""One pass of the controller: from a snapshot to the writes that it needs. Nothing here talks to the API server."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from gpu_fabric.controller import finalizers, gpu_operator, kubevirt, rollout, summary
from gpu_fabric.controller.footprint import Footprint, footprint
from gpu_fabric.controller.health import Patience
from gpu_fabric.controller.node_state import NodeState, Verdict, node_of
from gpu_fabric.controller.pools import Pool, assemble
from gpu_fabric.controller.record import Refused, pool_subject, record, refusal_of, shared_refusals
from gpu_fabric.controller.snapshot import Snapshot, Write, delete, is_deleting, patch
from gpu_fabric.controller.transition import AT_GATE, Step, Transition
from gpu_fabric.kube.api import Object
from gpu_fabric.spec import SpecError, names
from gpu_fabric.text import listing


@dataclass
class Plan:
    """Three rounds, in order. In a round the inner lists are independent, and each stops at its first failure."""

    shared: list[list[Write]] = field(default_factory=list)
    nodes: list[list[Write]] = field(default_factory=list)
    reports: list[list[Write]] = field(default_factory=list)
    summaries: dict[str, summary.Summary] = field(default_factory=dict)
    # How things stand, by name, for metrics and `gpu-fabric status`.
    pools: Mapping[str, Pool] = field(default_factory=dict)
    members: dict[str, summary.Member] = field(default_factory=dict)

    @property
    def at_rest(self) -> bool:
        """Whether only an event can change anything, and not the passing of time."""
        return all(each.phase == "Ready" for each in self.summaries.values())


class Planner:
    def __init__(self, pod_deadline_seconds: float, known_overdue: frozenset[str] = frozenset()) -> None:
        self._patience = Patience(pod_deadline_seconds, known_overdue)
        self._footprints: dict[tuple[str, int], Footprint | None] = {}

    def plan(self, snapshot: Snapshot, refused: Refused) -> Plan:
        """`refused` holds the API server's answer to each write, by kind and name, that it turned down last time."""
        plan = Plan()
        pools = plan.pools = assemble(snapshot)
        states = self._node_states(snapshot, pools)
        needed = _operator_driver_patches(snapshot, pools)
        held = {name for name, pool in pools.items() if pool.held and not pool.deleting}
        driver_patches = [each for each in needed if held.isdisjoint(each.pools)]
        gated = {node for each in driver_patches for node in each.nodes}
        stalled = _stalled_restarts(driver_patches, states)
        transitions = [
            Transition(state, snapshot, self._patience, gated=state.name in gated, stalled=stalled.get(state.name))
            for state in states
        ]
        steps = rollout.pace(transitions, pools)

        plan.nodes = [step.writes for step in steps.values()]
        plan.nodes += [[delete(obj)] for name, obj in snapshot.gpu_nodes.items() if name not in snapshot.nodes]
        for each in driver_patches:
            if all(steps[node].verdict == AT_GATE for node in each.nodes if node in steps):
                objects = snapshot.cluster_policies if each.kind == "ClusterPolicy" else snapshot.nvidia_drivers
                plan.shared.append([patch(objects[each.name], each.body)])
                restarting = Step(Verdict("progressing", "DriverRestarting"), [])
                steps |= {node: restarting for node in each.nodes if node in steps}
        kubevirt_writes = _kubevirt_writes(snapshot, pools, states)
        plan.shared += kubevirt_writes
        untidy = {name for each in needed for name in each.pools}
        wanted = [*snapshot.pools.values(), *snapshot.policies.values(), *snapshot.dra_drivers.values()]
        holding = [state for state in states if not (state.owner and state.is_lost(snapshot.now))]
        for obj in wanted:
            tidy = not kubevirt_writes and _pool_name(obj) not in untidy
            plan.shared.append(finalizers.for_wanted(obj, pools, holding, tidy=tidy))
        plan.shared += finalizers.for_daemon_sets(snapshot, states)
        for installation in snapshot.installations.values():
            plan.shared.append(finalizers.for_installation(installation, snapshot, tidy=not kubevirt_writes))

        self._summarize(plan, snapshot, pools, states, steps, refused)
        for obj in wanted:
            pool = pools.get(_pool_name(obj))
            if pool is None and names.INLINE_ANNOTATION in obj["metadata"].get("annotations", ()):
                continue  # its pool comes next, or has just gone
            summed = plan.summaries[pool.name] if pool else summary.orphaned(obj)
            announce = is_deleting(obj) or names.INLINE_ANNOTATION not in obj["metadata"].get("annotations", ())
            plan.reports.append(summary.report(obj, summed, pool, snapshot.now, announce=announce))
        self._patience.end_pass()
        return plan

    def _node_states(self, snapshot: Snapshot, pools: Mapping[str, Pool]) -> list[NodeState]:
        pods = defaultdict(list)
        for pod in snapshot.pods.values():
            pods[node_of(pod)].append(pod)
        known, self._footprints = self._footprints, {}
        contested = defaultdict(list)
        states = []
        for name, node in sorted(snapshot.nodes.items()):
            gpu_node, current = snapshot.gpu_nodes.get(name), None
            if gpu_node:
                key = (gpu_node["metadata"]["uid"], gpu_node["metadata"]["generation"])
                current = self._footprints[key] = known[key] if key in known else _readable_footprint(gpu_node)
            claimants = _claimants(node, gpu_node, pools)
            owner = claimants[0] if claimants else None
            if owner or gpu_node or not node["metadata"].get("labels", {}).keys().isdisjoint(names.NODE_LABELS):
                states.append(NodeState(node, gpu_node, owner, current, snapshot.daemon_sets, pods[name]))
            for other in claimants[1:]:
                contested[claimants[0].name, other.name].append(name)
        for (older, younger), nodes in contested.items():
            overlap = (
                f"Overlap: pools {older} and {younger} both select {listing(nodes)}; the older, {older}, keeps them"
            )
            pools[older].warnings.append(overlap)
            pools[younger].warnings.append(overlap)
        return states

    def _summarize(
        self,
        plan: Plan,
        snapshot: Snapshot,
        pools: Mapping[str, Pool],
        states: list[NodeState],
        steps: Mapping[str, Step],
        refused: Refused,
    ) -> None:
        members = defaultdict(list)
        for state in states:
            verdict = steps[state.name].verdict
            if answer := refusal_of(state.name, refused):
                verdict = Verdict("failed", "WriteRefused", answer)
            plan.members[state.name] = (state, verdict)
            for name in {state.pool_name, state.owner.name if state.owner else ""}:
                members[name].append((state, verdict))
        general = [f"WriteRefused: {kind} {name}: {answer}" for kind, name, answer in shared_refusals(refused)]
        if any(map(is_deleting, snapshot.installations.values())):
            general.append("ClusterDeleting: the GpuPassthroughCluster is being destroyed and waits for this pool")
        for name, pool in pools.items():
            pool.warnings += general
            for live in snapshot.kubevirts.values() if pool.footprint else ():
                assert pool.footprint is not None
                pool.warnings += kubevirt.kubevirt_warnings(live, pool.footprint.spec)
            wait = (pool_subject(name), str(pool.obj["metadata"]["generation"]), pool.awaited)
            overdue = bool(pool.awaited) and self._patience.exhausted(snapshot.now, *wait)
            known = record(name, (state.name for state, _ in members[name]), self._patience, refused)
            plan.summaries[name] = summary.summarize(pool, members[name], overdue=overdue)._replace(record=known)


def _pool_name(obj: Object) -> str:
    return str(obj["spec"].get("pool") or obj["metadata"]["name"])


def _readable_footprint(gpu_node: Object) -> Footprint | None:
    try:
        return footprint(gpu_node["spec"]["pool"], stored=True)
    except SpecError:
        return None


def _claimants(node: Object, gpu_node: Object | None, pools: Mapping[str, Pool]) -> list[Pool]:
    """The pools that select a node, oldest first. Of two made in the same second, the one that has it keeps it."""
    holder = gpu_node["spec"]["pool"]["name"] if gpu_node else ""
    selecting = [pool for pool in pools.values() if not pool.deleting and pool.selects(node)]
    if holder in pools and pools[holder].held and not pools[holder].deleting and not selecting:
        return [pools[holder]]  # a selector that is part of an invalid or unfinished update lets nothing go
    return sorted(selecting, key=lambda pool: (pool.obj["metadata"]["creationTimestamp"], pool.name != holder))


def _operator_driver_patches(snapshot: Snapshot, pools: Mapping[str, Pool]) -> list[gpu_operator.Patch]:
    specs = [pool.footprint.spec for pool in pools.values() if pool.footprint and not pool.deleting]
    objects = [*snapshot.cluster_policies.values(), *snapshot.nvidia_drivers.values()]
    if not objects and not any(
        spec.fabric_manager and spec.fabric_manager.driver_source == "gpu-operator" for spec in specs
    ):
        return []
    labels = {name: node["metadata"].get("labels", {}) for name, node in snapshot.nodes.items()}
    planned = gpu_operator.plan(objects, specs, labels)
    for name, problem in planned.problems.items():
        pools[name].errors.append(f"{problem.reason}: {problem.message}")
    return planned.patches


def _stalled_restarts(patches: list[gpu_operator.Patch], states: list[NodeState]) -> dict[str, Verdict]:
    """Nodes that share a driver are drained together, so none is while one of them cannot follow."""
    stalled: dict[str, Verdict] = {}
    for each in patches:
        sharing = [state for state in states if state.name in each.nodes]
        if dead := [state.name for state in sharing if not state.reachable]:
            message = f"its driver restarts together with that of {listing(dead)}; mend or delete what is unreachable"
            stalled |= {state.name: Verdict("waiting", "SharedDriver", message) for state in sharing if state.reachable}
    return stalled


def _kubevirt_writes(snapshot: Snapshot, pools: Mapping[str, Pool], states: list[NodeState]) -> list[list[Write]]:
    """A name stays permitted for as long as any node still has the pool that offers it."""
    wanted = [pool.footprint for pool in pools.values() if not pool.deleting]
    specs = [each.spec for each in dict.fromkeys([*wanted, *(state.current for state in states)]) if each]
    patches = [(live, kubevirt.kubevirt_patch(live, specs)) for live in snapshot.kubevirts.values()]
    return [[patch(live, body)] for live, body in patches if body]
