"""GPUs and NVSwitches on vfio, each with everything that must be handed over along with it."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from gpu_fabric import hardware
from gpu_fabric.fabric.checks import is_monitor
from gpu_fabric.host import Host
from gpu_fabric.pci import Function, Holder, Inventory, Kind, UsableGroup, holders, scan
from gpu_fabric.pci.holders import open_in_vm

CONTAINER_NODE = "/dev/vfio/vfio"
_CDEV_FOLDER = "/dev/vfio/devices/"


@dataclass(frozen=True)
class Device:
    """A GPU or NVSwitch that a VM could open. `audio` are the functions of its card, and `nodes` the device paths."""

    address: str
    kind: Kind
    bundle: frozenset[str]
    """The GPUs and NVSwitches that one VM gets whenever it gets this one, itself included."""
    audio: tuple[str, ...]
    nodes: tuple[str, ...]
    numa: int | None = None


def devices_of(host: Host, groups: Sequence[UsableGroup], *, by_cdev: bool) -> dict[str, Device]:
    """The devices of these groups, by address.

    Each has its groups' nodes and its cdevs, of which KubeVirt uses one kind. Kata attaches every node that it gets,
    so `by_cdev` gives the cdevs alone where the kernel has them all, and otherwise the groups alone.
    """
    has_iommufd = host.exists("dev/iommu")
    devices = {}
    for joined in _joined_by_cards(groups):
        functions = [function for group in joined for function in group.functions]
        cdevs = [cdev for group in joined for cdev in group.cdevs]
        by_group = (CONTAINER_NODE, *(group.device for group in joined))
        either = tuple(cdevs) if has_iommufd and len(cdevs) == len(functions) else by_group
        nodes = either if by_cdev else (*by_group, *cdevs)
        primaries = [function for function in functions if function.is_primary]
        bundle = frozenset(function.address for function in primaries)
        for primary in primaries:
            audio = _audio(primary, functions)
            devices[primary.address] = Device(primary.address, primary.kind, bundle, audio, nodes, primary.numa)
    return dict(sorted(devices.items()))


def nodes_of(devices: Mapping[str, Device], addresses: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted({node for address in addresses for node in devices[address].nodes}))


def same_nodes(granted: tuple[str, ...], now: tuple[str, ...]) -> bool:
    """Whether a grant still leads to its devices. One of the first release has no cdevs beside its groups."""
    return granted in (now, tuple(node for node in now if not node.startswith(_CDEV_FOLDER)))


def vms_in(
    devices: Mapping[str, Device], free: set[str], size: int, choose: Callable[[set[str], int], list[str]]
) -> int:
    """How many VMs of a size the `free` GPUs serve in turn. Each takes all of any bundle that it touches."""
    count = 0
    while len(chosen := choose(free, size)) == size:
        free = free.difference(*(devices[address].bundle for address in chosen))
        count += 1
    return count


def has_every_switch(devices: Mapping[str, Device], taken: Collection[str]) -> bool:
    """Whether a board's NVSwitches are all in service and free."""
    switches = [address for address, device in devices.items() if device.kind is Kind.NVSWITCH]
    return len(switches) in hardware.switch_counts(None) and not any(address in taken for address in switches)


def shared_group_warnings(devices: Mapping[str, Device]) -> list[str]:
    gpus = {address for address, device in devices.items() if device.kind is Kind.GPU}
    return [
        f"{', '.join(bundle)} share an IOMMU group, so a VM that asks for one keeps the others from being used."
        for bundle in sorted({tuple(sorted(devices[address].bundle & gpus)) for address in gpus})
        if len(bundle) > 1
    ]


def _audio(gpu: Function, functions: Iterable[Function]) -> tuple[str, ...]:
    return tuple(
        function.address for function in functions if function.kind is Kind.AUDIO and function.slot == gpu.slot
    )


def _joined_by_cards(groups: Sequence[UsableGroup]) -> list[list[UsableGroup]]:
    """A card whose functions are in several groups ties those groups together."""
    joined: list[list[UsableGroup]] = []
    for group in groups:
        slots = {function.slot for function in group.functions}
        tied = [each for each in joined if any(f.slot in slots for other in each for f in other.functions)]
        joined = [each for each in joined if each not in tied]
        joined.append([*(other for each in tied for other in each), group])
    return joined


class VfioUsers:
    """Finds the processes that have devices open through vfio. It scans the host if it has been given no inventory.

    With `with_containers` it also finds those that work on a GPU through NVIDIA's driver.
    """

    def __init__(self, host: Host) -> None:
        self.with_containers = False
        self._host = host
        self._inventory: Inventory | None = None

    def update(self, inventory: Inventory) -> None:
        self._inventory = inventory

    def inventory(self) -> Inventory:
        inventory = self._inventory = self._inventory or scan(self._host)
        return inventory

    def of(self, addresses: Collection[str]) -> list[Holder]:
        inventory = self.inventory()
        on_vfio = [a for a in addresses if a in inventory.functions and inventory.functions[a].on_vfio]
        found = holders(self._host, inventory, on_vfio + self._for_containers(addresses))
        return [holder for holder in found if holder.through == "vfio" or not is_monitor(holder)]

    def of_open(self, addresses: Iterable[str]) -> list[Holder]:
        """A cheaper `of`, for the idle loop: it walks /proc only where sysfs says that a device is open."""
        on_nvidia = self._for_containers(listed := list(addresses))
        return self.of([address for address in listed if address in on_nvidia or open_in_vm(self._host, address)])

    def _for_containers(self, addresses: Iterable[str]) -> list[str]:
        functions = self._inventory.functions if self._inventory and self.with_containers else {}
        return [address for address in addresses if address in functions and functions[address].driver == "nvidia"]
