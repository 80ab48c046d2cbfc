"""Which of Fabric Manager's partitions a node can offer. Pure functions."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from gpu_fabric.fabric import Partition
from gpu_fabric.publish.claims import packing
from gpu_fabric.publish.claims.devices import Device


@dataclass(frozen=True)
class OfferablePartitions:
    """The partitions that a VM could get, and why others are left out."""

    table: packing.Table = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    room_for: list[int] | None = None
    """Set when the fixed layout would not fit even with every GPU usable: the sizes that would."""


def offerable_partitions(
    listed: Sequence[Partition],
    devices: Mapping[str, Device],
    *,
    sizes: Collection[int],
    layout: Sequence[int] | None = None,
    held: Collection[frozenset[str]] = (),
    withheld: Callable[[frozenset[str]], bool] = lambda _: False,
    board_size: int = 0,
) -> OfferablePartitions:
    """The usable partitions of these `sizes`. With a `layout`, only disjoint ones, keeping those that are `held`.

    `board_size` is the number of GPUs that the board is known to have.
    """
    whole = {p.id: frozenset(p.addresses) for p in listed if len(p.addresses) in sizes}
    on_vfio = {number: gpus for number, gpus in whole.items() if gpus <= devices.keys() and not withheld(gpus)}
    # A VM gets whole IOMMU groups, and must get exactly its partition.
    usable = {number: gpus for number, gpus in on_vfio.items() if all(devices[a].bundle <= gpus for a in gpus)}
    warnings = []
    if split := sorted(on_vfio.keys() - usable.keys()):
        warnings.append(
            f"Partitions {', '.join(map(str, split))} are not offered, because they would split an IOMMU group. "
            "Turn on ACS in the firmware to give each GPU a group of its own."
        )
    if layout is None:
        return OfferablePartitions(usable, tuple(warnings))

    # A held partition keeps its place in the layout, also once it can go to nobody new.
    taken = {number: gpus for number, gpus in whole.items() if gpus in held}
    placed = packing.fixed_layout(layout, usable | taken, taken)
    table = {number: gpus for number, gpus in placed.items() if number in usable}
    fitting = _sizes(packing.fixed_layout(layout, whole))
    # Fabric Manager drops the partitions of a faulty GPU, the largest among them. That is not the layout's fault.
    known = max(board_size, len({address for partition in listed for address in partition.addresses}))
    if len(fitting) < len(layout) and any(len(partition.addresses) == known for partition in listed):
        return OfferablePartitions(table, tuple(warnings), room_for=fitting)
    if devices and len(placed) < len(layout):
        warnings.append(
            f"Of the layout {list(layout)}, only {_sizes(placed)} is offered, because the rest is not usable."
        )
    return OfferablePartitions(table, tuple(warnings))


def _sizes(table: packing.Table) -> list[int]:
    return sorted(map(len, table.values()), reverse=True)
