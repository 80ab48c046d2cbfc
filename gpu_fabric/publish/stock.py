"""What both of our publishers do in a pass: work out what could be granted, and say why nothing is."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from gpu_fabric import pci
from gpu_fabric.api.reasons import Reason
from gpu_fabric.fabric import FabricError
from gpu_fabric.outcome import Outcome
from gpu_fabric.publish.claims.devices import Device, devices_of
from gpu_fabric.publish.claims.offerable import OfferablePartitions, offerable_partitions
from gpu_fabric.publish.errors import KubeletError, PartitionError, RecordError
from gpu_fabric.publish.publisher import Services, Usable

# Why a node grants nothing new. A drain pauses it, and so does any earlier step that is not done.
PAUSED = "its agent has paused, for the reason that its GpuNode gives"
UNWRITABLE = "its agent cannot write to its state folder"

_Devices = dict[str, Device]
_Warnings = tuple[str, ...]


def granted(services: Services) -> frozenset[str]:
    return frozenset[str]().union(*services.claims.held().values())


def hand_to_claims(
    services: Services, usable: Usable, partitioned: Collection[str], *, by_cdev: bool
) -> tuple[_Devices, _Devices]:
    """Returns the usable devices, and the held ones that are out of service, yet can still be opened."""
    devices = devices_of(services.host, usable.groups, by_cdev=by_cdev)
    cards = [card for address in granted(services) - devices.keys() if (card := usable.inventory.card_of(address))]
    functions = [function.address for card in cards for function in card.functions]
    groups = pci.usable_groups(services.host, usable.inventory, functions) if functions else []
    kept = devices_of(services.host, groups, by_cdev=by_cdev)
    services.claims.use_devices(devices, partitioned=partitioned, kept=kept)
    return devices, kept


def partitions(
    services: Services, devices: Mapping[str, Device], sizes: Collection[int], layout: Sequence[int] | None = None
) -> OfferablePartitions:
    """Raises FabricError while Fabric Manager's table cannot be relied on."""
    if not sizes or not devices:
        return OfferablePartitions()
    known = services.partitions
    return offerable_partitions(
        [partition for partition in known.table() if len(partition.addresses) == len(partition.modules)],
        devices,
        sizes=sizes,
        layout=layout,
        held=list(services.claims.held().values()),
        withheld=known.failures.withholds,
        board_size=known.board.size() if known.board else 0,
    )


def outsiders(services: Services, devices: Mapping[str, Device]) -> list[pci.Holder]:
    """The processes that have a device open with no grant."""
    # Granted devices are left to their publisher, which frees them sooner than the next pass would.
    held = granted(services)
    return services.users.of_open(address for address, device in devices.items() if device.bundle.isdisjoint(held))


def outsider_warning(holder: pci.Holder) -> str:
    return f"{holder.address} is not offered, because {holder} has it open."


def finish_partitions(services: Services, withdrawn: Outcome) -> Outcome:
    """Once our publishers have been `withdrawn`, deactivate the partitions that they released."""
    if not withdrawn.done:
        return withdrawn
    try:
        given_up = services.partitions.finish_released()
    except PartitionError as error:
        return Reason.DEACTIVATING_PARTITIONS.outcome(f"The agent {error}.")
    warnings = (
        f"The partition of {', '.join(addresses)} may still be active. See `gpu-fabric fabric list` on the node."
        for addresses in given_up
    )
    return replace(withdrawn, warnings=(*warnings, *withdrawn.warnings))


def unrecordable(error: RecordError, warnings: _Warnings) -> Outcome:
    return Reason.STATE_NOT_WRITABLE.outcome(f"Nothing is offered, since no grant could be recorded. {error}", warnings)


def unlisted(error: FabricError, warnings: _Warnings) -> Outcome:
    message = f"No partition is offered until Fabric Manager lists them: {error}"
    return Reason.WAITING_FOR_PARTITIONS.outcome(message, warnings)


def nothing(warnings: _Warnings, *, partitioned: bool) -> Outcome:
    what = "No partition has all its GPUs" if partitioned else "No GPU is"
    message = f"{what} in service on vfio. The node's other conditions and its devices say why."
    return Reason.NOTHING_TO_OFFER.outcome(message, warnings)


def waiting_for_kubelet(error: KubeletError) -> Outcome:
    cause = str(error)
    return Reason.WAITING_FOR_KUBELET.outcome(f"{cause[:1].upper()}{cause[1:]}. If this lasts, read its log.")
