"""When readings of a GPU amount to a fault, and when that fault is over. Pure functions."""

from gpu_fabric.api.reasons import Reason
from gpu_fabric.outcome import Fault
from gpu_fabric.pci import Notice, health
from gpu_fabric.pci.gpu_record import Symptoms

CONFIRM_SECONDS = 60  # what the kernel allows a reset, which reads the same as a dead function
_QUIET_SECONDS = 300  # after a fatal error, whose counter never falls
_SOUND_SECONDS = 60
_RELAPSE_SECONDS = 3600
_MOST_DOUBLINGS = 4

REASONS: tuple[str, ...] = (Reason.GPU_MISSING, Reason.GPU_UNREACHABLE, Reason.FATAL_PCIE_ERROR, Reason.LINK_NARROWED)


def fault_of(symptoms: Symptoms) -> Fault | None:
    return Fault(symptoms.reason, symptoms.message) if symptoms.reason else None


def is_unsettled(symptoms: Symptoms) -> bool:
    """Whether a fault is about to be confirmed, so that the next reading should come soon."""
    return symptoms.reason is None and (symptoms.silent_since is not None or symptoms.narrow_since is not None)


def after_reboot(before: Symptoms, now: float) -> Symptoms:
    """A reboot may have mended anything. A GPU that was dead and still does not answer needs no second trial."""
    was_dead = before.reason in (Reason.GPU_UNREACHABLE, Reason.GPU_MISSING)
    return Symptoms(silent_since=now - CONFIRM_SECONDS if was_dead else None)


def after_reading(before: Symptoms, address: str, reading: health.Health, now: float, *, in_use: bool) -> Symptoms:
    if not reading.present:
        gone = Symptoms(
            widest=before.widest, reason=before.reason, lifted_at=before.lifted_at, relapses=before.relapses
        )
        return _with_fault(gone, health.missing(address), now)
    seen = _with_link(_with_answer(before, reading, now), reading, now, in_use=in_use)
    risen = [where for where, count in reading.fatal_errors.items() if count > before.fatal_errors.get(where, count)]
    seen = seen._replace(fatal_errors=dict(reading.fatal_errors), fatal_at=now if risen else seen.fatal_at)

    if _is_confirmed(seen.silent_since, now):
        return _with_fault(seen, health.unreachable(address), now)
    if risen:
        return _with_fault(seen, health.fatal_error(address, risen[0]), now)
    if reading.link and _is_confirmed(seen.narrow_since, now):
        return _with_fault(seen, health.narrowed(address, reading.link.width, min(seen.widest, reading.link.most)), now)
    if seen.reason is None:
        return seen
    if seen.silent_since is not None or seen.narrow_since is not None:
        return seen._replace(sound_since=None)
    return _recovering(seen, address, now)


def _with_answer(before: Symptoms, reading: health.Health, now: float) -> Symptoms:
    if reading.reachable is False:
        return before._replace(silent_since=now if before.silent_since is None else before.silent_since)
    return before._replace(silent_since=None, answered=True)


def _with_link(before: Symptoms, reading: health.Health, now: float, *, in_use: bool) -> Symptoms:
    """A slot may be wired with fewer lanes than its port has, so only lanes that the link once had are missed."""
    link = reading.link
    if link is None:
        return before if reading.reachable is False else before._replace(narrow_since=None)
    widest = max(before.widest, link.width)
    # An idle link may drop lanes to save power. One that is known to be bad must show them all again.
    counts = in_use or (before.reason is not None and before.narrow_since is not None)
    if not counts or link.width >= min(widest, link.most):
        return before._replace(widest=widest, narrow_since=None)
    return before._replace(widest=widest, narrow_since=now if before.narrow_since is None else before.narrow_since)


def _is_confirmed(since: float | None, now: float) -> bool:
    return since is not None and now - since >= CONFIRM_SECONDS


def _with_fault(before: Symptoms, notice: Notice, now: float) -> Symptoms:
    relapses = before.relapses
    if before.reason is None:
        recent = before.lifted_at is not None and now - before.lifted_at < _RELAPSE_SECONDS
        relapses = min(relapses + 1, _MOST_DOUBLINGS) if recent else 0
    return before._replace(reason=str(notice.reason), message=notice.message, sound_since=None, relapses=relapses)


def _recovering(before: Symptoms, address: str, now: float) -> Symptoms:
    since = now if before.sound_since is None else before.sound_since
    needed = _SOUND_SECONDS << before.relapses
    if now - since >= needed and (before.fatal_at is None or now - before.fatal_at >= _QUIET_SECONDS):
        return before._replace(reason=None, message="", sound_since=None, lifted_at=now)
    if before.reason == Reason.FATAL_PCIE_ERROR:
        return before._replace(sound_since=since)
    message = f"{address} reads sound again. It is back in service once it has stayed so for {needed} s."
    return before._replace(sound_since=since, message=message)
