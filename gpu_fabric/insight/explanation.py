"""The one reason why a node or a pool is as it is."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from gpu_fabric.api.reasons import Reason
from gpu_fabric.api.status import ReportedReason, State
from gpu_fabric.api.views.base import Labels, missing_labels, selects
from gpu_fabric.api.views.gpu_node import NO_REPORT, DeviceView
from gpu_fabric.api.views.node import NodeView
from gpu_fabric.controller.evaluation import Evaluation, NodeEvaluation, PoolEvaluation
from gpu_fabric.insight.cluster import Cluster
from gpu_fabric.insight.overview import OUT_OF_SERVICE, node_overview
from gpu_fabric.spec import names
from gpu_fabric.text import listing

UNDER_WAY = "this ends by itself; follow it with `gpu-fabric status --watch`"
_WORST_FIRST: tuple[State, ...] = ("failed", "progressing", "waiting", "ready")


@dataclass(frozen=True)
class AgentCondition:
    """How one of an agent's steps ended."""

    type: str
    status: str
    reason: str


@dataclass(frozen=True)
class Explanation:
    """A state, with its cause and fix in `message`.

    `node` is where the cause lies, `steps` how far its agent got, and `devices` those there that are out of service.
    """

    state: State
    reason: Reason | ReportedReason
    message: str
    node: str | None = None
    steps: list[AgentCondition] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    devices: list[DeviceView] = field(default_factory=list)

    def after(self, preamble: str) -> "Explanation":
        return replace(self, message=f"{preamble}: {self.message}")


CONTROLLER_DOWN = Explanation(
    "failed",
    Reason.CONTROLLER_DOWN,
    "no controller pod is ready, so nothing changes and no start-up taint is lifted; see why with "
    f"`kubectl describe pods -A -l app.kubernetes.io/name={names.CONTROLLER}`",
)


def crds_missing(kinds: Iterable[str]) -> Explanation:
    fix = "unless a destroy did that, run `pulumi up --refresh` on the GpuPassthroughCluster's stack, then on any other"
    return Explanation("failed", Reason.CRD_MISSING, f"the cluster has lost the CRD of {listing(kinds)}; {fix}")


def explain_node(view: NodeView, cluster: Cluster, evaluation: Evaluation) -> Explanation:
    node = evaluation.nodes.get(view.name)
    if node is None:
        return _outside_every_pool(view, evaluation)
    status, report = node.status, NO_REPORT if node.stale else node.report
    offered = listing(f"{resource}: {count}" for resource, count in report.offered.items())
    if offered and node.current and node.current.plan.primary.partition_sizes:
        offered += " (in GPUs, not VMs)"
    devices = [] if node.stale else node_overview(cluster, node).out_of_service
    if status.state == "ready":
        message = f"it offers {offered}" if offered else report.message or "it is as declared"
        message += f"; {states_text(devices)}" if devices else ""
    else:
        message = status.message or (UNDER_WAY if status.state == "progressing" else "see its agent's log")
    own = Explanation(status.state, status.reason, message)
    obstacle = _obstacle(evaluation.pools[node.owner] if node.owner else None, evaluation)
    warnings = list(report.warnings)
    if status.state != "ready" and is_offering(node):
        warnings.insert(0, f"it still offers {offered}")
    if obstacle and status.state == "progressing":
        own = obstacle  # the node is not really under way: nothing will move it on
    elif obstacle:
        warnings.insert(0, f"{obstacle.reason}: {obstacle.message}")
    steps = [AgentCondition(each.type, each.status, each.reason) for each in report.conditions]
    return replace(own, node=node.name, steps=steps, warnings=warnings, devices=devices)


def explain_pool(pool: PoolEvaluation, cluster: Cluster, evaluation: Evaluation) -> Explanation:
    found = _obstacle(pool, evaluation) or _by_its_nodes(pool, cluster, evaluation)
    return replace(found, warnings=list(pool.warnings))


def is_offering(node: NodeEvaluation) -> bool:
    """Whether our device plugin offers anything there now, which it may on a node that is not ready."""
    return not node.stale and node.intent == "Serve" and any(node.report.offered.values())


def states_text(devices: Iterable[DeviceView]) -> str:
    """`0000:10:00.0 is faulty (GpuMissing), 0000:20:00.0 is cordoned`."""
    return listing(
        f"{each.address} is {each.state}" + (f" ({each.reason})" if each.state == "faulty" else "") for each in devices
    )


def labels_text(labels: Labels) -> str:
    return " ".join(f"{key}={value}" for key, value in labels.items())


def _by_its_nodes(pool: PoolEvaluation, cluster: Cluster, evaluation: Evaluation) -> Explanation:
    nodes = evaluation.nodes_of(pool.name)
    if lagging := [node for node in nodes if node.status.state != "ready"]:
        # A node in the queue waits for another, which is the one to name.
        worst = min(
            lagging, key=lambda n: (n.status.reason == Reason.QUEUED, _WORST_FIRST.index(n.status.state), n.name)
        )
        found = explain_node(worst.view, cluster, evaluation)
        return found.after(f"{len(lagging)} of {len(nodes)} nodes are not ready. On {worst.name}")
    if pool.deleting:
        return Explanation("progressing", Reason.DELETING, UNDER_WAY)
    if not nodes:
        return _without_nodes(pool, evaluation)
    gpus = [each for node in nodes for each in node.report.devices if each.kind == "gpu" and each.selected]
    message = f"{len(nodes)} of {len(nodes)} nodes are ready, with {len(gpus)} GPUs"
    if out := sum(gpu.state in OUT_OF_SERVICE for gpu in gpus):
        message += f", {out} of them faulty or cordoned"
    return Explanation("ready", Reason.READY, message)


def _without_nodes(pool: PoolEvaluation, evaluation: Evaluation) -> Explanation:
    """Why a pool has no nodes. It is ready all the same: it may be declared before its nodes, or scaled to none."""
    nodes = evaluation.nodes.values()
    if lost := {
        node.name: node.owner for node in nodes if node.owner and selects(pool.node_selector, node.view.labels)
    }:
        keepers = listing(sorted(set(lost.values())))
        message = (
            f"pool {pool.name} has no nodes, as the older {keepers} keeps {listing(lost)}; make the selectors differ"
        )
        return Explanation("ready", Reason.OVERLAP, message)
    message = f"pool {pool.name} has no nodes; give its GPU nodes the labels {labels_text(pool.node_selector)}"
    return Explanation("ready", Reason.NO_NODES, message)


def _obstacle(pool: PoolEvaluation | None, evaluation: Evaluation) -> Explanation | None:
    """What keeps every node of a pool as it is."""
    if not evaluation.controller_runs:
        return CONTROLLER_DOWN
    if pool is None or pool.obstacle is None:
        return None
    (reason, message), frozen = pool.obstacle, f"pool {pool.name} changes no node"
    if reason is Reason.AWAITING_OBJECTS:
        return Explanation("progressing", reason, f"{frozen} until it has {message}; {UNDER_WAY}")
    return Explanation("waiting" if reason is Reason.DRA_DRIVER_OUTDATED else "failed", reason, message).after(frozen)


def _outside_every_pool(node: NodeView, evaluation: Evaluation) -> Explanation:
    pools = (pool for pool in evaluation.pools.values() if not pool.deleting)
    lacking = {pool.name: missing_labels(pool.node_selector, node.labels) for pool in pools}
    fixes = (
        f"for pool {pool}, `kubectl label node {node.name} --overwrite {labels_text(labels)}`"
        for pool, labels in sorted(lacking.items(), key=lambda each: (len(each[1]), each[0]))
    )
    no_pool = "there is no pool; declare one that selects this node"
    message = f"no pool selects it; label it: {listing(fixes, 3)}" if lacking else no_pool
    return Explanation("waiting", Reason.NOT_IN_POOL, message, node.name)
