"""Which of Fabric Manager's partitions a node can offer."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from gpu_fabric.fabric import Partition
from gpu_fabric.publish import partitions
from gpu_fabric.publish.devices import Device
from gpu_fabric.publish.offer import Terms


@dataclass(frozen=True)
class Survey:
    """`misfit` says why a fixed layout could not be had even with every GPU usable."""

    table: partitions.Table
    warnings: tuple[str, ...] = ()
    misfit: str = ""


def survey(
    terms: Terms, listed: Sequence[Partition], devices: Mapping[str, Device], held: Collection[frozenset[str]]
) -> Survey:
    whole = {p.id: frozenset(p.addresses) for p in listed if len(p.addresses) in terms.partitions}
    on_vfio = {number: gpus for number, gpus in whole.items() if gpus <= devices.keys()}
    # A VM gets whole IOMMU groups, and must get exactly its partition.
    usable = {number: gpus for number, gpus in on_vfio.items() if all(devices[a].bundle <= gpus for a in gpus)}
    warnings = []
    if split := sorted(on_vfio.keys() - usable.keys()):
        warnings.append(
            f"Partitions {', '.join(map(str, split))} are not offered, because they would split an IOMMU group. "
            "Turn on ACS in the firmware to give each GPU a group of its own."
        )
    if terms.layout is None:
        return Survey(usable, tuple(warnings))

    table = partitions.fixed_layout(terms.layout, usable, [number for number, gpus in usable.items() if gpus in held])
    wanted, fitting = list(terms.layout), _sizes(partitions.fixed_layout(terms.layout, whole))
    if len(fitting) < len(wanted):
        misfit = f"devicePlugin.partitions is {wanted}, and this board has room for {fitting}. Choose a smaller layout."
        return Survey(table, tuple(warnings), misfit)
    if devices and len(table) < len(wanted):
        warnings.append(f"Of the layout {wanted}, only {_sizes(table)} is offered, because the rest is not usable.")
    return Survey(table, tuple(warnings))


def _sizes(table: partitions.Table) -> list[int]:
    return sorted(map(len, table.values()), reverse=True)
