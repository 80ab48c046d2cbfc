"""What applying a declaration would do to the live nodes.

The declared objects are laid over the cluster's, and the controller's own pass is run on the result.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from gpu_fabric.api.views.base import View
from gpu_fabric.api.views.pool import DeclarationView
from gpu_fabric.controller.evaluation import NodeEvaluation, PoolEvaluation, evaluate
from gpu_fabric.controller.snapshot import Snapshot
from gpu_fabric.controller.sources import snapshot_sources
from gpu_fabric.insight.cluster import GPU_DRIVERS, Cluster
from gpu_fabric.kube.api import Object
from gpu_fabric.spec import names

Effect = Literal["released", "drained", "taken-over", "resplit", "restarted", "set-up", "untouched"]
"""From the most disruptive to the least."""
DISRUPTIVE: tuple[Effect, ...] = ("released", "drained", "taken-over", "resplit")

_DECLARED = ("pools", "policies", "dra_drivers", "daemon_sets")
_EFFECT_BY_COST: dict[str, Effect] = {"release": "released", "drain": "drained", "resplit": "resplit"}
_LAUNCHER = re.compile(r"([^/]+)/virt-launcher-(.+)-[a-z0-9]{5}")
_NOT_YET = "9999"  # a new pool is younger than any other


@dataclass(frozen=True)
class Holder:
    """What a change waits for: a pod as namespace/name or a process, and the KubeVirt VM that such a pod runs."""

    name: str
    vm: str | None


@dataclass(frozen=True)
class NodeImpact:
    name: str
    effect: Effect
    pool_before: str | None
    pool_after: str | None
    waits_for: list[Holder]


@dataclass(frozen=True)
class PoolImpact:
    """A pool that changes. With an `obstacle` it changes no node until that is mended."""

    name: str
    change: Literal["created", "updated", "deleted"]
    paused: bool
    max_unavailable: int
    obstacle: str | None
    nodes: list[NodeImpact]

    @property
    def disruptive(self) -> bool:
        return any(node.effect in DISRUPTIVE for node in self.nodes)


@dataclass(frozen=True)
class Impact:
    disruptive: bool
    pools: list[PoolImpact]


def changed_pools(live: Snapshot, objects: Iterable[Object]) -> set[str]:
    """The pools that would differ. It reads no node, so it tells whether those are worth reading."""
    return _changed(live, _applied(live, objects))


def impact_of(cluster: Cluster, objects: Iterable[Object]) -> Impact:
    """With the agent's DaemonSet, `objects` are a whole GpuPassthroughCluster, and a pool that it has dropped goes."""
    before = cluster.snapshot
    after = _applied(before, objects)
    changed, evaluation, claimed = _changed(before, after), evaluate(after), _holders_of_claims(cluster)
    nodes = defaultdict(list)
    for node in evaluation.nodes.values():
        if pool := next((name for name in node.pools if name in changed), None):
            nodes[pool].append(_node(node, claimed.get(node.name, ())))
    pools = [_pool(evaluation.pools[name], before, after, nodes[name]) for name in sorted(changed & after.pools.keys())]
    return Impact(any(pool.disruptive for pool in pools), pools)


def _applied(live: Snapshot, objects: Iterable[Object]) -> Snapshot:
    """The snapshot once the objects are there, and the controller has put its finalizers on them."""
    sources = {source.kind.name: (key, source) for key, source in snapshot_sources("").items() if key in _DECLARED}
    declared: dict[str, dict[str, Any]] = {key: {} for key in _DECLARED}
    for obj in objects:
        if (kind := View.of(obj).kind) in sources:
            key, source = sources[kind]
            view = source.view(obj)
            now: View | None = getattr(live, key).get(view.name)
            lasting = {"created": now.created, "deleting": now.deleting} if now else {"created": _NOT_YET}
            declared[key][view.name] = replace(view, finalizers=(names.FINALIZER,), **lasting)
    pools, _, _, daemon_sets = declared.values()
    if names.AGENT in daemon_sets:
        dropped = [pool for name, pool in live.pools.items() if name not in pools and _is_inline(pool)]
        pools |= {pool.name: replace(pool, deleting=True) for pool in dropped}
    merged: dict[str, Any] = {key: {**getattr(live, key), **views} for key, views in declared.items()}
    return replace(live, missing_kinds=(), **merged)


def _is_inline(pool: DeclarationView) -> bool:
    """Only the pools of the GpuPassthroughCluster itself wait for its agent."""
    return any(each.name == names.AGENT for each in pool.expects)


def _changed(before: Snapshot, after: Snapshot) -> set[str]:
    def declarations(snapshot: Snapshot) -> Mapping[tuple[str, str, str], object]:
        every = (*snapshot.pools.values(), *snapshot.attachments)
        return {
            (each.pool_name, each.kind, each.name): (each.settings, each.expects, each.deleting, _notes_on(each))
            for each in every
        }

    agents = [each.daemon_sets.get(names.AGENT) for each in (before, after)]
    if len({each.revision if each else None for each in agents}) > 1:
        return set(after.pools)
    known = declarations(before)
    return {key[0] for key, content in declarations(after).items() if known.get(key) != content}


def _notes_on(declaration: DeclarationView) -> dict[str, str]:
    """Our annotations. One that a component of another stack renews can let a change go on that was waiting for it."""
    return {key: value for key, value in declaration.annotations.items() if key.startswith(f"{names.GROUP}/")}


def _holders_of_claims(cluster: Cluster) -> Mapping[str, list[str]]:
    """By node. Both DRA drivers name a pool of devices after its node."""
    holders: dict[str, list[str]] = defaultdict(list)
    for claim in cluster.claims.values():
        for node in {each.pool for each in claim.devices if each.driver in GPU_DRIVERS}:
            holders[node] += (f"{claim.namespace}/{pod}" for pod in claim.reserved_for)
    return holders


def _pool(pool: PoolEvaluation, before: Snapshot, after: Snapshot, nodes: list[NodeImpact]) -> PoolImpact:
    view = after.pools[pool.name]
    return PoolImpact(
        name=pool.name,
        change="deleted" if pool.deleting else "updated" if pool.name in before.pools else "created",
        paused=view.paused and not pool.deleting,
        max_unavailable=view.max_unavailable,
        obstacle=str(pool.obstacle) if pool.obstacle and not pool.deleting else None,
        nodes=nodes,
    )


def _node(node: NodeEvaluation, claimed: Iterable[str]) -> NodeImpact:
    effect = _effect(node)
    users = {*node.report.workloads, *(each.holder for each in node.report.holdings), *claimed}
    holders = [Holder(name, _vm_of(name)) for name in sorted(users)] if effect in DISRUPTIVE else []
    return NodeImpact(node.name, effect, node.pools[0] if node.intent else None, node.owner, holders)


def _effect(node: NodeEvaluation) -> Effect:
    if node.intent is None and node.owner:
        return "taken-over" if node.may_be_in_use else "set-up"
    if node.cost:
        return _EFFECT_BY_COST[node.cost]
    return "restarted" if node.gets_new_pods else "untouched"


def _vm_of(pod: str) -> str | None:
    launcher = _LAUNCHER.fullmatch(pod)
    return f"{launcher[1]}/{launcher[2]}" if launcher else None
