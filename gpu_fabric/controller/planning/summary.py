"""A pool's state, summed up from its nodes."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from gpu_fabric.api.gpu_pool import SETTLED, ControllerState, NodeCounts, PoolPhase
from gpu_fabric.api.reasons import Reason
from gpu_fabric.api.status import STATES, NodeStatus, Note, State
from gpu_fabric.controller.planning import gpu_notes
from gpu_fabric.controller.planning.node_state import NodeState
from gpu_fabric.controller.planning.pools import Pool
from gpu_fabric.text import listing


class Member(NamedTuple):
    """A node that a pool has or selects. With `alike`, it stands for all those nodes."""

    state: NodeState
    status: NodeStatus
    alike: tuple[str, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        return self.alike or (self.state.name,)


class Summary(NamedTuple):
    """What a pool's status says."""

    phase: PoolPhase
    progress: str
    counts: NodeCounts
    gpus: int = 0
    errors: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    obstacle: Note | None = None  # why the pool is frozen
    controller_state: ControllerState | None = None


def summarize(pool: Pool, members: list[Member], *, overdue: bool) -> Summary:
    """One pool's summary. `overdue` says that the objects which it awaits should have come by now."""
    members = sorted(members, key=lambda each: min(each.names))
    counts = _count(members)
    errors = list(map(str, pool.errors))
    warnings = [*map(str, pool.warnings), *_grouped(members, "waiting"), *_node_warnings(members)]
    (errors if counts.failed > pool.view.max_failed and not pool.awaited else warnings).extend(
        _grouped(members, "failed")
    )
    obstacle, awaited = None, "; ".join(filter(None, (pool.awaited, pool.way_out)))
    if pool.mismatch:
        obstacle = Note(Reason.DRA_DRIVER_OUTDATED, pool.mismatch)
        warnings.insert(0, str(obstacle))
    if pool.awaited and overdue:
        message = f"{pool.awaited} has not arrived; check `namespace`, and run `pulumi up --refresh`"
        obstacle = Note(Reason.INCOMPLETE, message)
        errors.append(str(obstacle))
    elif pool.awaited:
        obstacle = Note(Reason.AWAITING_OBJECTS, awaited)
    if not members and not pool.warnings and not pool.deleting:
        selector = ",".join(f"{key}={value}" for key, value in pool.view.node_selector.items())
        message = f"no node has the labels {selector}; check them for a slip, or label nodes later"
        warnings.append(str(Note(Reason.NO_NODES, message)))

    phase: PoolPhase
    progress = SETTLED
    if pool.deleting:
        phase = "Deleting"  # it reads Settled, so that a `pulumi up` fails on it at once and not at its timeout
    elif errors:
        phase = "Failed"
    elif pool.awaited:
        phase, progress = "Progressing", f"waiting for {awaited}"
    elif counts.progressing and not pool.mismatch:
        phase, progress = "Progressing", f"{counts.ready} of {counts.total} nodes ready; {_moving(members)}"
    else:
        phase = "Waiting" if counts.waiting or pool.mismatch else "Degraded" if counts.failed else "Ready"
    gpus = sum(each.state.report.gpus * len(each.names) for each in members if each.status.state == "ready")
    return Summary(phase, progress, counts, gpus, tuple(errors), tuple(warnings), next(iter(pool.errors), obstacle))


def without_pool(name: str) -> Summary:
    """The summary for a FabricManagerPolicy or DraDriver whose pool is not there."""
    warning = Note(Reason.NO_POOL, f"there is no GpuPool {name} yet; declare it, or correct `pool`")
    return Summary("Waiting", SETTLED, _count(()), warnings=(str(warning),))


def _count(members: Iterable[Member]) -> NodeCounts:
    counted = Counter[State]()
    for each in members:
        counted[each.status.state] += len(each.names)
    by_state: dict[str, int] = {state: counted[state] for state in STATES}
    return NodeCounts(total=counted.total(), **by_state)


def _grouped(members: list[Member], state: State) -> list[str]:
    """One line for each distinct reason, however many nodes share it."""
    nodes: dict[NodeStatus, list[str]] = {}
    for each in members:
        if each.status.state == state:
            nodes.setdefault(each.status, []).extend(each.names)
    return [
        f"node {listing(sharing)}: {status.reason}" + (f": {status.message}" if status.message else "")
        for status, sharing in nodes.items()
    ]


def _node_warnings(members: list[Member]) -> list[str]:
    nodes: dict[str, list[str]] = {}
    for each in members:
        for warning in (*each.state.report.warnings, *map(str, gpu_notes.warnings(each.state))):
            nodes.setdefault(warning, []).extend(each.names)
    return [f"node {listing(sorted(sharing))}: {warning}" for warning, sharing in nodes.items()]


def _moving(members: list[Member]) -> str:
    moving = [
        (each.status.reason == Reason.QUEUED, name, each.status.reason)
        for each in members
        if each.status.state == "progressing"
        for name in each.names
    ]
    return listing((f"{name}: {reason}" for _, name, reason in sorted(moving)), 4)
