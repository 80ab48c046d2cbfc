"""A pool's status, summed up from its nodes."""

from collections import Counter
from typing import NamedTuple

from gpu_fabric.api.gpu_pool import MOST_LISTED, SETTLED
from gpu_fabric.api.status import clip, condition
from gpu_fabric.controller.node_state import NodeState, Verdict
from gpu_fabric.controller.pools import Pool
from gpu_fabric.controller.snapshot import Write, is_deleting, write
from gpu_fabric.kube import events, timestamps
from gpu_fabric.kube.api import Object
from gpu_fabric.spec import names
from gpu_fabric.text import listing

Member = tuple[NodeState, Verdict]

_READY_STATUS = {"Ready": "True", "Failed": "False"}


class Summary(NamedTuple):
    """`incomplete` says what has not arrived by the deadline."""

    phase: str
    progress: str
    counts: Counter[str]
    gpus: int = 0
    errors: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    incomplete: str = ""
    record: Object | None = None


def summarize(pool: Pool, members: list[Member], *, overdue: bool) -> Summary:
    """`overdue` says that the objects which the pool awaits should have come by now."""
    counts = Counter[str](verdict.state for _, verdict in members)
    failures = _grouped(members, "failed")
    errors = list(pool.errors)
    warnings = [*pool.warnings, *_grouped(members, "waiting"), *_node_warnings(members)]
    (errors if counts["failed"] > pool.max_failed and not pool.awaited else warnings).extend(failures)
    if pool.mismatch:
        warnings.insert(0, f"DraDriverOutdated: {pool.mismatch}")
    incomplete = ""
    if pool.awaited and overdue:
        incomplete = f"{pool.awaited} has not arrived; check `namespace`, and run `pulumi up` again"
        errors.append(f"Incomplete: {incomplete}")
    if not members and not pool.warnings and not pool.deleting:
        selector = ",".join(f"{key}={value}" for key, value in pool.obj["spec"]["nodeSelector"].items())
        warnings.append(f"NoNodes: no node has the labels {selector}; check them for a slip, or label nodes later")

    progress = SETTLED
    if pool.deleting:
        phase = "Deleting"  # and settled, or an update that meets it would wait for nothing
    elif errors:
        phase = "Failed"
    elif pool.awaited:
        phase, progress = "Progressing", f"waiting for {pool.awaited}"
    elif counts["progressing"] and not pool.mismatch:
        phase, progress = "Progressing", f"{counts['ready']} of {len(members)} nodes ready; {_moving(members)}"
    else:
        phase = "Waiting" if counts["waiting"] or pool.mismatch else "Degraded" if counts["failed"] else "Ready"
    gpus = sum(state.status.get("gpus", 0) for state, verdict in members if verdict.state == "ready")
    return Summary(phase, progress, counts, gpus, tuple(errors), tuple(warnings), incomplete)


def orphaned(obj: Object) -> Summary:
    """For a FabricManagerPolicy or DraDriver whose pool is not there."""
    return Summary("Waiting", SETTLED, Counter(), warnings=(f"NoPool: there is no GpuPool {obj['spec']['pool']} yet",))


def report(obj: Object, summary: Summary, pool: Pool | None, now: float, *, announce: bool) -> list[Write]:
    """The status write and the events that `obj` needs, if any."""
    before = obj.get("status", {})
    generation = obj["metadata"]["generation"]
    phase = "Deleting" if is_deleting(obj) else summary.phase
    errors, warnings = _bounded(summary.errors), _bounded(summary.warnings)
    notes = [*errors, *warnings]
    message = notes[0] if notes and summary.progress == SETTLED else summary.progress
    ready = str(summary.counts["ready"] > 0) if phase == "Degraded" else _READY_STATUS.get(phase, "Unknown")
    by_state = {state: summary.counts[state] for state in ("ready", "progressing", "waiting", "failed")}
    status = {
        "observedGeneration": generation,
        "phase": phase,
        "progress": clip(summary.progress),
        "nodes": {"total": summary.counts.total()} | by_state,
        "gpus": summary.gpus,
        "errors": errors,
        "warnings": warnings,
        "conditions": [
            condition(before.get("conditions", ()), "Ready", ready, phase, message, generation, timestamps.stamp(now))
        ],
    }
    if pool and pool.footprint:
        status["publisher"] = pool.footprint.publisher
    if pool and obj is pool.obj:
        status["declaration"] = pool.declaration
        if summary.record:
            status["record"] = summary.record
    if status == before:
        return []
    known = {*before.get("errors", ()), *before.get("warnings", ())} if before.get("phase") == phase else set()
    news = [note for note in notes if note not in known] if announce and phase != "Progressing" else []
    told = [write("create", events.event(obj, f"Pool{phase}", note, names.CONTROLLER)) for note in news[:3]]
    return [write("status", obj | {"status": status}), *told]


def _grouped(members: list[Member], state: str) -> list[str]:
    """One line for each distinct reason, however many nodes share it."""
    nodes: dict[Verdict, list[str]] = {}
    for node, verdict in members:
        if verdict.state == state:
            nodes.setdefault(verdict, []).append(node.name)
    return [verdict.about(listing(sharing)) for verdict, sharing in nodes.items()]


def _node_warnings(members: list[Member]) -> list[str]:
    nodes: dict[str, list[str]] = {}
    for node, _ in members:
        for warning in node.status.get("warnings", ()):
            nodes.setdefault(warning, []).append(node.name)
    return [f"node {listing(sharing)}: {warning}" for warning, sharing in nodes.items()]


def _moving(members: list[Member]) -> str:
    moving = [
        (verdict.reason == "Queued", node.name, verdict.reason)
        for node, verdict in members
        if verdict.state == "progressing"
    ]
    return listing((f"{name}: {reason}" for _, name, reason in sorted(moving)), 4)


def _bounded(lines: tuple[str, ...]) -> list[str]:
    rest = [f"and {len(lines) - MOST_LISTED} more; see `gpu-fabric status`"] if len(lines) > MOST_LISTED else []
    return [*map(clip, lines[:MOST_LISTED]), *rest]
