"""The status and the events of a GpuPool, FabricManagerPolicy or DraDriver."""

from dataclasses import replace
from typing import NamedTuple

from gpu_fabric.api.gpu_pool import MOST_LISTED, SETTLED, PoolPhase, PoolStatus
from gpu_fabric.api.reasons import Reason
from gpu_fabric.api.status import Condition, ConditionStatus, clip
from gpu_fabric.api.views.pool import DeclarationView
from gpu_fabric.controller.planning.pools import Pool
from gpu_fabric.controller.planning.summary import Summary
from gpu_fabric.controller.writes import Write, event, write
from gpu_fabric.kube import timestamps

_MOST_EVENTS = 3
_EVENT_REASONS: dict[PoolPhase, Reason] = {
    "Ready": Reason.POOL_READY,
    "Waiting": Reason.POOL_WAITING,
    "Degraded": Reason.POOL_DEGRADED,
    "Failed": Reason.POOL_FAILED,
    "Deleting": Reason.POOL_DELETING,
}


class Report(NamedTuple):
    """A status write and its events. `mere_progress` says that it neither starts nor ends a change, so it can wait."""

    writes: list[Write]
    mere_progress: bool


def report(declaration: DeclarationView, summary: Summary, pool: Pool | None, now: float) -> Report | None:
    """The report that an object needs, or None if its status is up to date."""
    before, status = declaration.status, _status(declaration, summary, pool, now)
    if status.to_data() == before.data:
        return None
    writes = [write("status", declaration, declaration.with_status(status))]
    reason = _EVENT_REASONS.get(status.phase)
    if reason and (declaration.deleting or not declaration.inline):  # an inline object would repeat its pool's events
        known = {*before.errors, *before.warnings} if before.phase == status.phase else set()
        news = [note for note in (*status.errors, *status.warnings) if note not in known]
        # Pulumi shows every warning with an object's UID whenever it waits for it, however old. Only a deletion has no
        # status read after it.
        about = declaration if declaration.deleting else replace(declaration, uid="")
        writes += [event(about, reason, note, now) for note in news[:_MOST_EVENTS]]
    same = (before.phase, before.observed_generation) == (status.phase, status.observed_generation)
    return Report(writes, same and before.warnings == status.warnings and status.progress != SETTLED)


def _status(declaration: DeclarationView, summary: Summary, pool: Pool | None, now: float) -> PoolStatus:
    phase: PoolPhase = "Deleting" if declaration.deleting else summary.phase
    errors, warnings = _bounded(summary.errors), _bounded(summary.warnings)
    notes = (*errors, *warnings)
    ready, before = _readiness(phase, summary), declaration.status.ready
    condition = Condition.model_construct(
        type="Ready",
        status=ready,
        reason=phase,
        message=clip(notes[0] if notes and summary.progress == SETTLED else summary.progress),
        last_transition_time=before.since if before.status == ready else timestamps.stamp(now),
        observed_generation=declaration.generation,
    )
    own = pool if pool and declaration is pool.view else None
    return PoolStatus.model_construct(
        observed_generation=declaration.generation,
        progress=clip(summary.progress),
        phase=phase,
        nodes=summary.counts,
        gpus=summary.gpus,
        publisher=pool.resolved.publisher.name if pool and pool.resolved else None,
        errors=errors,
        warnings=warnings,
        conditions=(condition,),
        record=summary.controller_state if own else None,
        declaration=own.declaration if own else None,
    )


def _readiness(phase: PoolPhase, summary: Summary) -> ConditionStatus:
    if phase == "Ready" or (phase == "Degraded" and summary.counts.ready):
        return "True"
    return "False" if phase in ("Degraded", "Failed") else "Unknown"


def _bounded(lines: tuple[str, ...]) -> tuple[str, ...]:
    rest = [f"and {len(lines) - MOST_LISTED} more; see `gpu-fabric status`"] if len(lines) > MOST_LISTED else []
    return (*map(clip, lines[:MOST_LISTED]), *rest)
