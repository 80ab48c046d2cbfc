"""Which pool each node belongs to."""

from collections import defaultdict
from collections.abc import Mapping, Set

from gpu_fabric.api.reasons import Reason
from gpu_fabric.api.status import Note
from gpu_fabric.api.views.base import selects
from gpu_fabric.api.views.gpu_node import GpuNodeView
from gpu_fabric.api.views.node import NodeView
from gpu_fabric.api.views.pods import PodView
from gpu_fabric.controller.planning.node_state import NodeState
from gpu_fabric.controller.planning.pools import Pool
from gpu_fabric.controller.resolved import ResolvedPool, resolve_stored
from gpu_fabric.controller.snapshot import Snapshot
from gpu_fabric.kube.api import Object
from gpu_fabric.spec import SpecError, names
from gpu_fabric.text import listing


class Membership:
    """Assigns nodes to pools. Between passes it keeps each GpuNode's resolved pool, by name."""

    def __init__(self) -> None:
        self._resolved: dict[str, tuple[Object, ResolvedPool | None]] = {}

    def node_states(self, snapshot: Snapshot, pools: Mapping[str, Pool], among: Set[str]) -> list[NodeState]:
        """Those nodes that a pool selects or that still have something of ours. Pools that overlap get a warning."""
        pods = defaultdict(list)
        for pod in snapshot.pods.values():
            if pod.node in among:
                pods[pod.node].append(pod)
        known = self._resolved
        for name in known.keys() - snapshot.gpu_nodes.keys():
            del known[name]
        contested = defaultdict(list)
        states = []
        for name in sorted(among):
            node, gpu_node, current = snapshot.nodes[name], snapshot.gpu_nodes.get(name), None
            if gpu_node:
                stored, current = known.get(name, (None, None))
                if stored != gpu_node.pool:  # not by generation, which a restore of etcd hands out twice
                    current = _readable_pool(gpu_node)
                known[name] = gpu_node.pool, current
            claimants = _claimants(node, gpu_node, pools)
            owner = claimants[0] if claimants else None
            if owner or gpu_node or _has_leftovers(node, pods[name]):
                states.append(
                    NodeState(node, gpu_node, owner, current, snapshot.daemon_sets, pods[name], len(claimants) > 1)
                )
            for other in claimants[1:]:
                contested[claimants[0].name, other.name].append(name)
        for (older, younger), nodes in contested.items():
            message = f"pools {older} and {younger} both select {listing(nodes)}; the older, {older}, keeps them"
            for name in (older, younger):
                pools[name].warnings.append(Note(Reason.OVERLAP, message))
        return states


def _has_leftovers(node: NodeView, pods: list[PodView]) -> bool:
    labelled = not node.labels.keys().isdisjoint(names.NODE_LABELS)
    return labelled or any(pod.component == "driver" and not pod.deleting for pod in pods)


def _readable_pool(gpu_node: GpuNodeView) -> ResolvedPool | None:
    try:
        return resolve_stored(gpu_node.pool)
    except SpecError:
        return None


def _claimants(node: NodeView, gpu_node: GpuNodeView | None, pools: Mapping[str, Pool]) -> list[Pool]:
    """The pools that select a node, oldest first. Of two made in the same second, the one that has it keeps it."""
    present = pools.get(gpu_node.pool_name) if gpu_node else None
    selecting = [pool for pool in pools.values() if not pool.deleting and selects(pool.view.node_selector, node.labels)]
    if present and not selecting and present.frozen and not present.deleting:
        return [present]  # a selector that is part of an invalid or unfinished update lets nothing go
    return sorted(selecting, key=lambda pool: (pool.view.created, pool is not present))
