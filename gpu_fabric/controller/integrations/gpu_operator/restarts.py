"""Restarts of the GPU Operator's driver pods. An edit of their environment restarts all that share it at once."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from gpu_fabric.api.reasons import Reason
from gpu_fabric.api.status import NodeStatus, Note
from gpu_fabric.api.views.gpu_operator import EDITS_ANNOTATION
from gpu_fabric.api.views.node import NodeView
from gpu_fabric.controller.integrations.gpu_operator import environment
from gpu_fabric.controller.snapshot import Snapshot
from gpu_fabric.controller.writes import Write, patch
from gpu_fabric.spec.pool import PoolSpec
from gpu_fabric.text import listing

READY_FOR_RESTART = NodeStatus(
    "waiting", Reason.SHARED_DRIVER, "the GPU Operator restarts this driver once all of its nodes are idle"
)
_RESTARTING = NodeStatus("progressing", Reason.DRIVER_RESTARTING)


@dataclass(frozen=True)
class DriverRestarts:
    """The edits that the operator's objects need, and whom they concern."""

    patches: Sequence[environment.EnvironmentPatch] = ()  # those that no frozen pool holds back
    nodes: frozenset[str] = frozenset()  # the nodes that those patches restart, which must be drained first
    stalled: Mapping[str, NodeStatus] = field(default_factory=dict)  # those of them whose drain cannot begin yet
    pools: frozenset[str] = frozenset()  # the pools that wait for an edit, departed ones included
    errors: Mapping[str, Note] = field(default_factory=dict)  # by pool

    @classmethod
    def plan(
        cls, snapshot: Snapshot, pools: list[PoolSpec], frozen: Collection[str], members: Sequence[NodeView]
    ) -> Self:
        drivers = snapshot.operator_drivers
        if not has_work(snapshot, pools):
            return cls()
        needed = environment.plan(drivers, pools, {name: node.labels for name, node in snapshot.nodes.items()})
        patches = [each for each in needed.patches if not any(name in frozen for name in each.pools)]
        return cls(
            patches=patches,
            nodes=frozenset(node for each in patches for node in each.nodes),
            stalled=_stalled(patches, members),
            pools=frozenset(name for each in needed.patches for name in each.pools),
            errors=needed.errors,
        )

    @classmethod
    def failed(cls, pools: Iterable[PoolSpec], error: Note) -> Self:
        """No edit at all, and `error` for each pool that needs the operator's driver."""
        return cls(errors={pool.name: error for pool in pools if environment.uses_operator(pool)})

    def begin(self, statuses: Mapping[str, NodeStatus]) -> tuple[list[list[Write]], dict[str, NodeStatus]]:
        """The patches whose nodes are all ready for them, and the status that those nodes then have."""
        writes = []
        restarting: dict[str, NodeStatus] = {}
        for each in self.patches:
            ours = [node for node in each.nodes if node in statuses]
            if all(statuses[node] == READY_FOR_RESTART for node in ours):
                writes.append([patch(each.target, each.body)])
                restarting |= dict.fromkeys(ours, _RESTARTING)
        return writes, restarting


def has_work(snapshot: Snapshot, pools: Iterable[PoolSpec]) -> bool:
    """Whether a pool uses the operator's driver, or one did and our edits are still there."""
    edited = any(EDITS_ANNOTATION in each.annotations for each in snapshot.operator_drivers)
    return edited or any(map(environment.uses_operator, pools))


def awaiting_replacement(pods: list[str], *, late: bool) -> NodeStatus:
    message = f"waiting for the GPU Operator to replace {listing(pods)}; delete that pod if it does not"
    return NodeStatus("waiting" if late else "progressing", Reason.DRIVER_RESTARTING, message)


def _stalled(patches: Iterable[environment.EnvironmentPatch], members: Sequence[NodeView]) -> dict[str, NodeStatus]:
    """Nodes that share a driver are drained together, so none is while one of them is unreachable."""
    stalled: dict[str, NodeStatus] = {}
    for each in patches:
        restarted = set(each.nodes)
        sharing = [node for node in members if node.name in restarted]
        if dead := [node.name for node in sharing if not node.ready]:
            message = f"its driver restarts together with that of {listing(dead)}; mend or delete what is unreachable"
            status = NodeStatus("waiting", Reason.SHARED_DRIVER, message)
            stalled |= {node.name: status for node in sharing if node.ready}
    return stalled
