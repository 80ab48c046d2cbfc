"""The nodes that a pass can leave out, so that one node's change costs the same in a cluster of any size."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import TypeVar

from gpu_fabric.api.views.pods import PodView
from gpu_fabric.controller.integrations.gpu_operator import operands
from gpu_fabric.controller.planning import gpu_notes
from gpu_fabric.controller.planning.node_state import NodeState
from gpu_fabric.controller.planning.pools import Pool
from gpu_fabric.controller.planning.summary import Member
from gpu_fabric.controller.snapshot import Snapshot

_V = TypeVar("_V")
# A node that is under way has a deadline, so it is looked at this often without an event.
_REVIEW_SECONDS = 2.0
_REVIEW_SECONDS_A_NODE = 0.002


class RestingNodes:
    """The nodes whose last pass asked for nothing. Each rests until one of its objects, or a declaration, changes.

    Those that count alike in their pool's status form a group, for which one of them stands.
    """

    def __init__(self) -> None:
        self.members: dict[str, Member] = {}
        self._groups: dict[Hashable, dict[str, Member]] = {}
        self._before = Snapshot(0)
        self._context: object = None
        self._reviewed = 0.0

    def wake(self, snapshot: Snapshot, pools: Mapping[str, Pool], *, everyone: bool) -> None:
        """Take out the nodes that this snapshot may have something new for."""
        before, self._before = self._before, snapshot
        context, self._context = self._context, _context_of(snapshot, pools)
        if everyone or context != self._context:
            self.members, self._groups, self._reviewed = {}, {}, snapshot.monotonic
            return
        woken = set(_nodes_with_news(before, snapshot))
        if snapshot.monotonic - self._reviewed >= _REVIEW_SECONDS + _REVIEW_SECONDS_A_NODE * len(self.members):
            self._reviewed = snapshot.monotonic
            woken.update(name for each in self.groups() if each.status.state != "ready" for name in each.names)
        for name in woken & self.members.keys():
            key = _likeness(self.members.pop(name))
            del self._groups[key][name]
            if not self._groups[key]:
                del self._groups[key]

    def groups(self) -> list[Member]:
        """One member for each group, with the names of all."""
        return [next(iter(group.values()))._replace(alike=tuple(group)) for group in self._groups.values()]

    def take_in(self, members: Iterable[Member]) -> None:
        """`members` are those for which the pass has no write, and that need no turn."""
        for member in filter(_may_rest, members):
            self.members[member.state.name] = self._groups.setdefault(_likeness(member), {})[member.state.name] = member


def _may_rest(member: Member) -> bool:
    state = member.state
    if member.status.state not in ("ready", "progressing") or state.current is None or state.owner is None:
        return False
    # Whether the GPU Operator's plugin has gone is asked of the API server, and comes with no event.
    polled = operands.deploys_nvidias_plugin(state.current) and operands.PLUGIN in state.node.labels
    placed = (state.placed_driver, state.placed_publisher)
    has_stray_pod = any(pod.component != "agent" and pod.daemon_set not in placed for pod in _of_daemon_sets(state))
    return not (state.changing or state.contested or polled or has_stray_pod or gpu_notes.warnings(state))


def _likeness(member: Member) -> Hashable:
    """All that the rest of a pass reads of a resting node, besides its name."""
    state = member.state
    places = state.placed_driver, state.placed_publisher, frozenset(pod.daemon_set for pod in _of_daemon_sets(state))
    return member.status, tuple(state.pool_names), state.current, places, state.report.gpus, state.report.warnings


def _of_daemon_sets(state: NodeState) -> list[PodView]:
    return [pod for pod in state.pods if pod.component != "controller"]


def _context_of(snapshot: Snapshot, pools: Mapping[str, Pool]) -> object:
    """All that a node's plan reads, besides the node's own objects. A pool's status is no part of it."""
    declared = [(p.view.uid, p.view.settings, p.deleting, p.frozen, p.resolved) for p in pools.values()]
    return declared, snapshot.daemon_sets, snapshot.operator_drivers, snapshot.gpu_clusters, snapshot.missing_kinds


def _nodes_with_news(before: Snapshot, now: Snapshot) -> Iterator[str]:
    yield from (each.name for each in _differing(before.nodes, now.nodes))
    yield from (each.name for each in _differing(before.gpu_nodes, now.gpu_nodes))
    yield from (each.node for each in _differing(before.pods, now.pods))
    yield from (each.node for each in _differing(before.slices, now.slices))


def _differing(before: Mapping[str, _V], now: Mapping[str, _V]) -> list[_V]:
    """Both versions of each view that has come, gone or changed. An unchanged one is the very same object."""
    replaced = [key for key, view in now.items() if before.get(key) is not view]
    keys = [*(key for key in replaced if before.get(key) != now[key]), *(before.keys() - now.keys())]
    return [views[key] for key in keys for views in (before, now) if key in views]
