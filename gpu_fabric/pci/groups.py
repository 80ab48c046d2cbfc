"""The IOMMU groups that a VM could take right now."""

from collections.abc import Iterable
from typing import NamedTuple

from gpu_fabric.host import Host
from gpu_fabric.pci.inventory import Function, Inventory, read_function

__all__ = ["UsableGroup", "usable_groups"]


class UsableGroup(NamedTuple):
    """An IOMMU group that is viable for vfio, with its device nodes."""

    number: int
    functions: tuple[Function, ...]  # the members on vfio
    device: str  # "/dev/vfio/N", as the host names it
    cdevs: tuple[str, ...]  # "/dev/vfio/devices/vfioX", on kernels that have them


def usable_groups(
    host: Host, inventory: Inventory, addresses: Iterable[str], *, exclusive: bool = False
) -> list[UsableGroup]:
    """The groups of `addresses` that read back as viable, with those functions on vfio and the device node present.

    A VM gets its whole group. So with `exclusive`, a group with a GPU or NVSwitch beyond `addresses` is left out.
    """
    wanted = {address for address in addresses if address in inventory.functions}
    usable = []
    for number, members in inventory.groups.items():
        if wanted.isdisjoint(member.address for member in members) or any(member.stuck for member in members):
            continue
        if exclusive and any(member.is_primary and member.address not in wanted for member in members):
            continue
        now = [function for member in members if (function := read_function(host, member.address))]
        if len(now) < len(members) or not host.exists(f"dev/vfio/{number}"):
            continue
        if any(function.spoils_group or (function.address in wanted and not function.on_vfio) for function in now):
            continue
        on_vfio = tuple(function for function in now if function.on_vfio)
        cdevs = (f"dev/vfio/devices/{function.cdev}" for function in on_vfio if function.cdev)
        usable.append(
            UsableGroup(number, on_vfio, f"/dev/vfio/{number}", tuple(f"/{c}" for c in cdevs if host.exists(c)))
        )
    return usable
