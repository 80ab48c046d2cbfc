"""What is on a host's PCI bus.

A scan reads no attribute that takes a device's lock (`driver_override`, `uevent`), so a stuck function cannot hang it.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from gpu_fabric.host import Host, HostError
from gpu_fabric.pci.address import FULL_ADDRESS, address_key

__all__ = ["Card", "Function", "Inventory", "Kind", "is_vfio", "scan"]

DEVICES = "sys/bus/pci/devices"
DRIVERS = "sys/bus/pci/drivers"

_NVIDIA, _MELLANOX = "10de", "15b3"
_SYSFS_ADDRESS = re.compile(FULL_ADDRESS)


class Kind(StrEnum):
    GPU = "gpu"
    NVSWITCH = "nvswitch"
    AUDIO = "audio"
    USB = "usb"
    UCSI = "ucsi"
    BRIDGE = "bridge"
    VF = "vf"
    OTHER = "other"


_NVIDIA_KIND_BY_CLASS = {
    "0300": Kind.GPU,
    "0302": Kind.GPU,
    "0680": Kind.NVSWITCH,
    "0403": Kind.AUDIO,
    "0c03": Kind.USB,
    "0c80": Kind.UCSI,
}


def is_vfio(driver: str | None) -> bool:
    """Whether a driver is vfio-pci or one of its variants."""
    return driver is not None and driver.replace("_", "-").endswith("vfio-pci")


class Function(NamedTuple):
    """One PCI function, as sysfs shows it."""

    address: str
    id: str  # "10de:2330"
    class_code: str  # "030200"
    kind: Kind
    driver: str | None
    group: int | None
    numa: int | None
    cdev: str | None = None  # "vfio0", while on vfio
    boot_display: bool = False
    enabled_vfs: int = 0
    stuck: bool = False  # a write of ours has not returned; only `Binder.scan` can tell

    @property
    def on_vfio(self) -> bool:
        return is_vfio(self.driver)

    @property
    def is_primary(self) -> bool:
        """Whether this is a card's GPU or NVSwitch, and not another of its functions such as audio."""
        return self.kind in (Kind.GPU, Kind.NVSWITCH)

    @property
    def slot(self) -> str:
        return self.address.rpartition(".")[0]

    @property
    def spoils_group(self) -> bool:
        """Whether its driver keeps a VM from using the IOMMU group."""
        return not (self.on_vfio or self.driver in (None, "pci-stub", "pcieport"))


class Card(NamedTuple):
    """A GPU or NVSwitch with the other functions in its slot."""

    functions: tuple[Function, ...]

    @property
    def primary(self) -> Function:
        return next(function for function in self.functions if function.is_primary)

    @property
    def address(self) -> str:
        return self.primary.address

    @property
    def kind(self) -> Kind:
        return self.primary.kind

    @property
    def addresses(self) -> tuple[str, ...]:
        return tuple(function.address for function in self.functions)


class Inventory:
    """One reading of the bus. Everything is in address order."""

    def __init__(self, functions: Iterable[Function]) -> None:
        ordered = sorted(functions, key=lambda function: address_key(function.address))
        by_slot, by_group = defaultdict(list), defaultdict(list)
        for function in ordered:
            if function.kind not in (Kind.VF, Kind.BRIDGE):
                by_slot[function.slot].append(function)
            if function.group is not None:
                by_group[function.group].append(function)
        self.functions: Mapping[str, Function] = {function.address: function for function in ordered}
        self.groups: Mapping[int, tuple[Function, ...]] = {n: tuple(by_group[n]) for n in sorted(by_group)}
        self.cards = tuple(Card(tuple(slot)) for slot in by_slot.values() if any(f.is_primary for f in slot))
        self.gpus = tuple(function for function in ordered if function.kind is Kind.GPU)
        self.nvswitches = tuple(function for function in ordered if function.kind is Kind.NVSWITCH)
        self._card_by_address = {address: card for card in self.cards for address in card.addresses}

    @property
    def has_iommu(self) -> bool:
        return bool(self.groups)

    def card_of(self, address: str) -> Card | None:
        return self._card_by_address.get(address)

    def group_of(self, address: str) -> tuple[Function, ...]:
        """The members of a function's IOMMU group, itself included."""
        function = self.functions[address]
        return (function,) if function.group is None else self.groups[function.group]


def scan(host: Host, *, stuck: Collection[str] = ()) -> Inventory:
    """Read the host's PCI functions. Raises HostError if the host root has no PCI bus."""
    if not host.exists(DEVICES):
        raise HostError(
            f"{host.path(DEVICES)} does not exist. Set --host-root to the directory that holds the host's sys and proc."
        )
    addresses = filter(_SYSFS_ADDRESS.fullmatch, host.names(DEVICES))
    return Inventory(filter(None, (read_function(host, address, address in stuck) for address in addresses)))


def read_function(host: Host, address: str, stuck: bool = False) -> Function | None:
    """One function, or None if it has gone."""
    folder = f"{DEVICES}/{address}"
    vendor, device, class_code = (
        (host.read(f"{folder}/{name}") or "").lower().removeprefix("0x") for name in ("vendor", "device", "class")
    )
    if not (vendor and device and class_code):
        return None
    kind = _kind(host, folder, vendor, class_code)
    driver = host.link(f"{folder}/driver")
    return Function(
        address=address,
        id=f"{vendor}:{device}",
        class_code=class_code,
        kind=kind,
        driver=driver,
        group=_isolating_group(host, folder, driver),
        numa=natural(host.read(f"{folder}/numa_node")),
        cdev=next(iter(host.names(f"{folder}/vfio-dev")), None) if is_vfio(driver) else None,
        boot_display=class_code.startswith("0300") and host.read(f"{folder}/boot_vga") == "1",
        enabled_vfs=0 if stuck or kind is Kind.BRIDGE else _enabled_vfs(host, folder),
        stuck=stuck,
    )


def bridges_above(host: Host, address: str) -> list[str]:
    """The bridges between a function and its root complex, nearest first."""
    parts = (host.link_target(f"{DEVICES}/{address}") or "").split("/")
    return [part for part in reversed(parts) if part != address and _SYSFS_ADDRESS.fullmatch(part)]


def root_complex(host: Host, address: str) -> str | None:
    """The root complex above a function, as sysfs names it: `pci0000:15`."""
    found = re.search(r"/(pci[0-9a-f]{4,8}:[0-9a-f]{2})/", host.link_target(f"{DEVICES}/{address}") or "")
    return found and found[1]


def natural(text: str | None) -> int | None:
    return int(text) if text and text.isdecimal() else None


def _enabled_vfs(host: Host, folder: str) -> int:
    # Newer kernels take the device's lock to show sriov_numvfs, so count the links where there are any.
    if host.link(f"{folder}/virtfn0"):
        return sum(name.startswith("virtfn") for name in host.names(folder))
    return 0


def _isolating_group(host: Host, folder: str, driver: str | None) -> int | None:
    if is_vfio(driver) and host.read(f"{folder}/iommu_group/name") == "vfio-noiommu":
        return None
    return natural(host.link(f"{folder}/iommu_group"))


def _kind(host: Host, folder: str, vendor: str, class_code: str) -> Kind:
    if class_code[:4] in ("0600", "0601", "0604"):
        return Kind.BRIDGE
    if host.link(f"{folder}/physfn"):
        return Kind.VF
    if vendor == _NVIDIA:
        return _NVIDIA_KIND_BY_CLASS.get(class_code[:4], Kind.OTHER)
    if vendor == _MELLANOX:
        try:
            if _manages_switches(host.path(folder), host.read("proc/sys/kernel/random/boot_id")):
                return Kind.NVSWITCH
        except OSError:
            pass  # only root may read VPD
    return Kind.OTHER


@functools.lru_cache(maxsize=256)
def _manages_switches(function: Path, boot_id: str | None) -> bool:
    """Whether a ConnectX function manages NVSwitches. Some firmware marks only two of the four in its slot.

    Cached for the boot, because VPD comes from the card's firmware four bytes at a time.
    """
    in_slot = function.parent.glob(f"{function.stem}.[0-7]/vpd")
    return any(b"SW_MNG" in vpd.read_bytes() for vpd in in_slot)
