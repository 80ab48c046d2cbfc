"""The one reason why a node or a pool is as it is."""

import re
from dataclasses import dataclass, field, replace
from typing import Literal

from gpu_fabric.controller.pools import Pool
from gpu_fabric.insight.judgement import Judgement
from gpu_fabric.kube.api import Object
from gpu_fabric.spec import names
from gpu_fabric.text import listing

State = Literal["ready", "progressing", "waiting", "failed"]

CONTROLLER_DOWN = (
    "no controller pod is ready, so nothing changes and no start-up taint is lifted; see why with "
    f"`kubectl describe pods -A -l app.kubernetes.io/name={names.CONTROLLER}`"
)
UNDER_WAY = "this ends by itself; follow it with `gpu-fabric status --watch`"
_WORST_FIRST = ("failed", "progressing", "waiting", "ready")
_POOL_ERROR = re.compile(r"([A-Z]\w+): (.*)", re.DOTALL)


@dataclass(frozen=True)
class Step:
    type: str
    status: str
    reason: str


@dataclass(frozen=True)
class Explanation:
    """`message` names the cause and the fix. `node` is where the cause lies, and `steps` how far its agent got."""

    state: State
    reason: str
    message: str
    node: str | None = None
    steps: list[Step] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def after(self, preamble: str) -> "Explanation":
        return replace(self, message=f"{preamble}: {self.message}")


def explain_node(node: Object, judgement: Judgement) -> Explanation:
    name = node["metadata"]["name"]
    if name not in judgement.members:
        return _outside_every_pool(node, judgement)
    state, verdict = judgement.members[name]
    current = state.status if state.phase and state.reachable else {}
    if verdict.state == "ready":
        offered = listing(f"{resource}: {count}" for resource, count in current.get("offered", {}).items())
        message = f"it offers {offered}" if offered else current.get("message") or "it is as declared"
    else:
        message = verdict.message or (UNDER_WAY if verdict.state == "progressing" else "see its agent's log")
    own = Explanation(verdict.state, verdict.reason, message)
    # Such a node is not really under way: nothing will move it on.
    obstacle = _obstacle(state.owner, judgement)
    warnings = list(current.get("warnings", ()))
    if obstacle and verdict.state == "progressing":
        own = obstacle
    elif obstacle:
        warnings.insert(0, f"{obstacle.reason}: {obstacle.message}")
    steps = [Step(each["type"], each["status"], each["reason"]) for each in current.get("conditions", ())]
    return replace(own, node=name, steps=steps, warnings=warnings)


def explain_pool(pool: Pool, judgement: Judgement) -> Explanation:
    found = _obstacle(pool, judgement) or _by_its_nodes(pool, judgement)
    return replace(found, warnings=list(judgement.summaries[pool.name].warnings))


def _by_its_nodes(pool: Pool, judgement: Judgement) -> Explanation:
    members = judgement.nodes_of(pool.name)
    # A node in the queue waits for another, which is the one to name.
    lagging = sorted(
        (verdict.reason == "Queued", _WORST_FIRST.index(verdict.state), node.name)
        for node, verdict in members
        if verdict.state != "ready"
    )
    if lagging:
        name = lagging[0][2]
        found = explain_node(judgement.members[name][0].node, judgement)
        return found.after(f"{len(lagging)} of {len(members)} nodes are not ready. On {name}")
    if pool.deleting:
        return Explanation("progressing", "Deleting", UNDER_WAY)
    if not members:
        return _without_nodes(pool, judgement)
    message = f"{len(members)} of {len(members)} nodes are ready, with {judgement.summaries[pool.name].gpus} GPUs"
    return Explanation("ready", "Ready", message)


def _without_nodes(pool: Pool, judgement: Judgement) -> Explanation:
    """Ready, as its phase is: a pool may be declared before its nodes, or scaled to none."""
    lost = {
        node.name: node.owner.name for node, _ in judgement.members.values() if node.owner and pool.selects(node.node)
    }
    if lost:
        keepers = listing(sorted(set(lost.values())))
        message = (
            f"pool {pool.name} has no nodes, as the older {keepers} keeps {listing(lost)}; make the selectors differ"
        )
        return Explanation("ready", "Overlap", message)
    labels = labels_text(pool.obj["spec"]["nodeSelector"])
    return Explanation("ready", "NoNodes", f"pool {pool.name} has no nodes; give its GPU nodes the labels {labels}")


def labels_text(labels: dict[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in labels.items())


def missing_labels(selector: dict[str, str], node: Object) -> dict[str, str]:
    return {key: value for key, value in selector.items() if node["metadata"].get("labels", {}).get(key) != value}


def _obstacle(pool: Pool | None, judgement: Judgement) -> Explanation | None:
    if not judgement.controller_runs:
        return Explanation("failed", "ControllerDown", CONTROLLER_DOWN)
    if pool is None or not pool.held:
        return None
    holding = f"pool {pool.name} changes no node"
    if pool.errors:
        parts = _POOL_ERROR.fullmatch(pool.errors[0])
        reason, message = parts.groups() if parts else ("InvalidPool", pool.errors[0])
        return Explanation("failed", reason, message).after(holding)
    if incomplete := judgement.summaries[pool.name].incomplete:
        return Explanation("failed", "Incomplete", incomplete).after(holding)
    if pool.awaited:
        return Explanation("progressing", "AwaitingObjects", f"{holding} until it has {pool.awaited}; {UNDER_WAY}")
    return Explanation("waiting", "DraDriverOutdated", pool.mismatch).after(holding)


def _outside_every_pool(node: Object, judgement: Judgement) -> Explanation:
    name = node["metadata"]["name"]
    lacking = {
        pool.name: missing_labels(pool.obj["spec"]["nodeSelector"], node)
        for pool in judgement.pools.values()
        if not pool.deleting
    }
    if not lacking:
        return Explanation("waiting", "NotInPool", "there is no pool; declare one that selects this node", name)
    fixes = (
        f"for pool {pool}, `kubectl label node {name} --overwrite {labels_text(labels)}`"
        for pool, labels in sorted(lacking.items(), key=lambda each: (len(each[1]), each[0]))
    )
    return Explanation("waiting", "NotInPool", f"no pool selects it; label it: {listing(fixes, 3)}", name)
