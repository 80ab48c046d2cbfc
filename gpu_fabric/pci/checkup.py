"""The state of each GPU, as far as a command on its host can know it: by its own readings and the agent's record."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gpu_fabric.host import Host
from gpu_fabric.pci import health
from gpu_fabric.pci.gpu_record import KnownGpu
from gpu_fabric.pci.holders import Holder
from gpu_fabric.pci.inventory import DEVICES
from gpu_fabric.pci.report import Notice, Reason


class Checkup(NamedTuple):
    """One GPU or NVSwitch."""

    address: str
    state: str  # free, held, cordoned or faulty
    health: health.Health
    holders: tuple[Holder, ...]
    problems: tuple[Notice, ...]  # why it is faulty
    warnings: tuple[Notice, ...]
    cause: Notice | None  # of its state
    since: str | None
    uuid: str | None
    serial: str | None


def check_up(
    host: Host, address: str, refused: Sequence[Notice], held_by: Sequence[Holder], record: Mapping[str, KnownGpu]
) -> Checkup:
    """`refused` and `held_by` may be about other functions too."""
    known = record.get(address)
    # A guest that has cut its GPU's power is not to be overruled.
    reading = health.read_health(host, address, wake=host.read(f"{DEVICES}/{address}/enable") in (None, "0"))
    problems = []
    if not reading.present:
        problems.append(health.missing(address))
    elif reading.reachable is False:
        if health.stays_unreachable(host, address):
            problems.append(health.unreachable(address))
        else:
            reading = health.read_health(host, address)
    problems += (notice for notice in refused if notice.address == address)
    warnings = list(_symptoms(reading))

    # After a reboot, the record may be of a card that has since been replaced.
    if known and reading.present and known.boot_id != host.boot_id():
        known = None
    recorded = _recorded(address, known) if known and known.state in ("faulty", "cordoned") else None
    own = tuple(holder for holder in held_by if holder.address == address and holder.through == "vfio")
    state, cause = "held" if own else "free", None
    if known and recorded and known.state == "cordoned":
        state, cause = "cordoned", recorded
        warnings.append(recorded)
    elif recorded and not problems:
        problems.append(recorded)
        warnings = [notice for notice in warnings if notice.reason is not recorded.reason]
    if problems:
        state, cause = "faulty", problems[0]
    since = known.since if known and known.state == state else None
    uuid, serial = (known.uuid, known.serial) if known else (None, None)
    return Checkup(address, state, reading, own, tuple(problems), tuple(warnings), cause, since, uuid, serial)


def _symptoms(reading: health.Health) -> Iterator[Notice]:
    """Only warnings: one reading cannot tell an old error from a new one, or a narrow slot from a failing link."""
    yield from (health.fatal_error(reading.address, where) for where, count in reading.fatal_errors.items() if count)
    if reading.link and reading.link.narrowed and not reading.asleep:
        yield health.narrowed(reading.address, reading.link.width, reading.link.most)


def _recorded(address: str, known: KnownGpu) -> Notice:
    reason = Reason.NOT_USABLE
    with contextlib.suppress(ValueError):
        reason = Reason(known.reason or "")
    words = "".join(each if each.isprintable() else " " for each in known.message or "no reason was given")
    return Notice(address, reason, f"The agent has it as {known.state}: {words}")
