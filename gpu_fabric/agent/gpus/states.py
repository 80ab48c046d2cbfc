"""Each GPU's state at the end of a pass, and the warnings that follow from it."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from gpu_fabric.agent.gpus import symptoms
from gpu_fabric.agent.gpus.roster import Roster
from gpu_fabric.agent.step import PASSING, NodeFacts
from gpu_fabric.api.gpu_node import GpuState
from gpu_fabric.api.reasons import Reason
from gpu_fabric.outcome import Fault
from gpu_fabric.pci import checks
from gpu_fabric.pci.gpu_record import KnownGpu
from gpu_fabric.plan.node_plan import GpuGroup
from gpu_fabric.plan.publishers import RunBy

OUT_OF_SERVICE = ("faulty", "cordoned")


class _Standing(NamedTuple):
    state: GpuState | None
    reason: str | None = None
    message: str | None = None


def record_states(
    roster: Roster, group: GpuGroup, node: NodeFacts, holders: Mapping[str, str], now: str, *, checked: bool
) -> None:
    """Give each GPU its state. Unless the pass has `checked` everything, faults of its later steps still stand."""
    standings = {
        address: _standing(address, roster.gpus[address], node, held=address in holders, checked=checked)
        for address in node.taken
    }
    if group.binder == "agent":
        standings |= _of_neighbours(standings, node)
    for address, known in roster.gpus.items():
        standing = standings.get(address, _Standing(None))
        since = known.since if standing.state == known.state else now
        roster.update(address, **standing._asdict(), since=since if standing.state else None)


def record_service(roster: Roster, group: GpuGroup, node: NodeFacts) -> None:
    """Note the GPUs that are on offer, since trouble with one of them is from now on only a warning."""
    for address in node.taken:
        if roster.gpus[address].state in ("free", "held") and address not in node.ruled_out:
            roster.update(address, served_by=group.binder)


def warnings(
    gpus: Mapping[str, KnownGpu], group: GpuGroup, node: NodeFacts, holders: Mapping[str, str]
) -> Iterator[str]:
    for address, known in sorted(gpus.items()):
        if known.state in OUT_OF_SERVICE:
            text = f"{known.reason}: {describe(address, known.state, known.message, holders.get(address))}"
            if address in node.for_containers and known.on_bus:
                text += " gpu-fabric cannot withhold it, because NVIDIA's device plugin publishes it."
            elif group.publisher.run_by is not RunBy.AGENT and known.on_bus:
                text += " gpu-fabric cannot withhold it, because it is not this pool's publisher."
            yield text
    for address in sorted(node.cordons.keys() - {*node.taken, *node.given_up}):
        yield (
            f"{Reason.GPU_CORDONED}: {address} is cordoned, but the pool takes no GPU at that address here. "
            "Lift the cordon with `gpu-fabric uncordon`."
        )


def describe(address: str, state: str, message: str | None, holder: str | None) -> str:
    """What is wrong with a GPU that is out of service, for a warning or an event."""
    if state == "cordoned":
        waiting = f" It waits for {holder} to end; nothing is evicted." if holder else ""
        return f"{address} is cordoned{f' ({message})' if message else ''}.{waiting}"
    cause = message if message and address in message else f"{address} is faulty. {message}"
    return f"{cause} It is held by {holder}, which is not evicted." if holder else cause


def _standing(address: str, known: KnownGpu, node: NodeFacts, *, held: bool, checked: bool) -> _Standing:
    card = node.inventory.card_of(address)
    found = [node.ruled_out[a] for a in (address, *(card.addresses if card else ())) if a in node.ruled_out]
    if not checked and known.state == "faulty" and known.reason and known.reason not in symptoms.REASONS:
        found.append(Fault(known.reason, known.message or ""))
    if fault := next((fault for fault in found if fault.reason not in PASSING), None):
        return _Standing("faulty", str(fault.reason), fault.message)
    if address in node.cordons:
        return _Standing("cordoned", Reason.GPU_CORDONED.value, node.cordons[address] or None)
    return _Standing("held" if held or any(fault.reason == Reason.IN_USE for fault in found) else "free")


def _of_neighbours(standings: Mapping[str, _Standing], node: NodeFacts) -> Iterator[tuple[str, _Standing]]:
    """A VM gets whole IOMMU groups, so a GPU is out of service along with any other in its group."""
    if not any(standing.state in OUT_OF_SERVICE for standing in standings.values()):
        return
    for unit in checks.units(node.inventory, node.selected.addresses):
        members = [function.address for function in unit if function.address in standings]
        causes = [a for state in OUT_OF_SERVICE for a in members if standings[a].state == state]
        for address in members:
            if causes and address not in causes:
                cause = standings[causes[0]]
                message = f"It shares an IOMMU group with {causes[0]}, which is {cause.state}."
                yield address, cause._replace(message=message)
