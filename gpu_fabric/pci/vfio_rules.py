"""What the kernel will refuse a VM, as far as the host shows it. Only reads, and little enough for every pass.

Each rule names the kernel function that refuses, as of Linux 6.12.

The host does not show these, so they surface only when a bind or a VM fails: an IOMMU that is not cache-coherent, Arm's
interrupt isolation, a shared legacy interrupt that cannot be masked, a BAR that the kernel dropped after failing to
place it, and limits that depend on the VM (locked memory, the IOMMU's address width).
"""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from gpu_fabric.host import Host
from gpu_fabric.pci import checks
from gpu_fabric.pci.address import FULL_ADDRESS
from gpu_fabric.pci.inventory import DEVICES, Function, Inventory
from gpu_fabric.pci.report import Notice, Reason

_FRAMEBUFFERS = ("BOOTFB", "efifb", "vesafb", "simplefb", "simpledrm", "simple-framebuffer")
# In /proc/iomem under a function, and in no VM's way: vfio's own claim, the shadow ROM, and the BARs of VFs.
_HARMLESS_CLAIM = re.compile(rf".*vfio.*|.* ROM|{FULL_ADDRESS}")
_IORESOURCE_UNSET = 0x20000000
_INTERRUPTS_BYTES = 32 << 10  # the IO-APIC comes first, and the whole file is megabytes on a large host
_UNSAFE_MODULES = ("vfio_iommu_type1", "iommufd")
_UNSAFE_OPTION = re.compile(r"^[^#\n]*\ballow_unsafe_interrupts(=[1Yy]|\s|$)", re.MULTILINE)
_MODPROBE_FOLDERS = ("etc/modprobe.d", "run/modprobe.d", "lib/modprobe.d", "usr/lib/modprobe.d")


def refusals(host: Host, inventory: Inventory, addresses: Iterable[str]) -> list[Notice]:
    """Why a VM could not have these functions once they are on vfio, by the address of each GPU or NVSwitch."""
    rules = Rules(host, inventory)
    found: list[Notice] = []
    for unit in checks.units(inventory, set(addresses)):
        notices = [*checks.isolation(host, inventory, unit), *rules.against(unit), *_host_drivers(unit)]
        for function in unit:
            if function.is_primary:  # a group goes to a VM whole or not at all
                found += (notice._replace(address=function.address) for notice in notices)
    return list(dict.fromkeys(found))


def _host_drivers(unit: Sequence[Function]) -> Iterator[Notice]:
    # iommu_group_claim_dma_owner. Before the move this is the usual state, and the binder mends it.
    groups = {function.group for function in unit if function.is_primary and function.on_vfio} - {None}
    for function in unit:
        if function.group in groups and function.spoils_group:
            yield Notice(
                function.address,
                Reason.GROUP_NOT_VIABLE,
                f"IOMMU group {function.group} is not viable, because {function.address} is on {function.driver}. "
                "Stop what uses that function, and run `gpu-fabric bind` unless an agent does.",
            )


class Rules:
    """The rules beyond `checks.isolation`, for one look at a host. Each host-wide file is read once."""

    def __init__(self, host: Host, inventory: Inventory) -> None:
        self._host, self._inventory = host, inventory

    def against(self, unit: Sequence[Function]) -> Iterator[Notice]:
        """What speaks against functions that go to a VM together. The first is a GPU or NVSwitch."""
        if any(function.group is None for function in unit):
            return
        lead = unit[0].address
        yield from (notice._replace(address=lead) for notice in self.host_wide)
        for group in sorted({function.group or 0 for function in unit}):
            yield from self._reserved_region(lead, group)
        for function in unit:
            yield from self._claimed_memory(function)
            yield from self._unassigned_bar(function)
            yield from self._power_error(function)
            if function.on_vfio and function.enabled_vfs:  # vfio_pci_validate_vf_token, once a VF is open
                yield checks.vfs_enabled(function)

    @functools.cached_property
    def host_wide(self) -> list[Notice]:
        return [*self._interrupt_remapping(), *self._iommu_driver()]

    def _interrupt_remapping(self) -> Iterator[Notice]:
        # vfio_iommu_type1_attach_group and iommufd_group_setup_msi. x86 marks its controllers "IR-" while it remaps.
        interrupts = self._host.read("proc/interrupts", limit=_INTERRUPTS_BYTES) or ""
        if "IO-APIC" in interrupts and "IR-" not in interrupts and not self._allows_unsafe_interrupts():
            yield Notice(
                None,
                Reason.NO_INTERRUPT_REMAPPING,
                "Interrupt remapping is off, so the kernel will refuse to give a VM any device. "
                "Enable it in the firmware, and take intremap=off off the kernel command line.",
            )

    def _allows_unsafe_interrupts(self) -> bool:
        host = self._host
        values = [host.read(f"sys/module/{module}/parameters/allow_unsafe_interrupts") for module in _UNSAFE_MODULES]
        if values[0] is not None or "Y" in values:
            return "Y" in values
        # The module is not loaded yet, so its options count.
        files = [f"{folder}/{name}" for folder in _MODPROBE_FOLDERS for name in host.names(folder)]
        files = ["proc/cmdline", *(name for name in files if name.endswith(".conf"))]
        return any(_UNSAFE_OPTION.search(host.read(name) or "") for name in files)

    def _iommu_driver(self) -> Iterator[Notice]:
        # vfio_ioctl_set_iommu. It is only a soft dependency of vfio, which some module loaders ignore.
        loaded = [module for module in ("vfio", *_UNSAFE_MODULES) if self._host.exists(f"sys/module/{module}")]
        if loaded == ["vfio"]:
            yield checks.driver_missing(None, "vfio_iommu_type1", "without it no VM can use the IOMMU")

    def _reserved_region(self, address: str, group: int) -> Iterator[Notice]:
        # __iommu_device_set_domain, and before Linux 6.6 Intel's device_is_rmrr_locked. "direct-relaxable" is waived.
        lines = (self._host.read(f"sys/kernel/iommu_groups/{group}/reserved_regions") or "").splitlines()
        if regions := [f"{row[0]}-{row[1]}" for row in map(str.split, lines) if row[2:] == ["direct"]]:
            yield Notice(
                address,
                Reason.RESERVED_REGION,
                f"The firmware reserves a one-to-one mapping for IOMMU group {group} ({regions[0]}), so the kernel "
                "gives it to no VM. Update the firmware, turn off its feature that uses the region (often the "
                "monitoring of that slot), or move the card to another slot.",
            )

    def _claimed_memory(self, function: Function) -> Iterator[Notice]:
        # vfio_pci_core_mmap, which must claim each BAR whole.
        address = function.address
        for name in self._claims.get(address, ()):
            if name.startswith(_FRAMEBUFFERS):
                # vfio_pci_vga_init evicts the framebuffer of a VGA-class function as it arrives, and never again.
                if function.on_vfio or not function.class_code.startswith("0300"):
                    yield Notice(
                        address,
                        Reason.FRAMEBUFFER,
                        f"The firmware's framebuffer ({name}) lies in the memory of {address}, so a VM could not map "
                        "it. Choose another primary display in the firmware, or boot with "
                        "initcall_blacklist=sysfb_init.",
                    )
            elif function.on_vfio:  # until then the claim is its host driver's, which gives it up
                yield Notice(
                    address,
                    Reason.MEMORY_CLAIMED,
                    f"/proc/iomem shows that {name} has claimed part of the memory of {address}, so a VM could not "
                    "map it. Unload that driver, or reboot if it has left the claim behind.",
                )

    @functools.cached_property
    def _claims(self) -> dict[str, dict[str, None]]:
        """The names of the ranges that lie directly in another, by the name of that other."""
        claims: dict[str, dict[str, None]] = defaultdict(dict)
        parents: list[tuple[int, str]] = []
        for line in (self._host.read("proc/iomem") or "").splitlines():
            depth, name = len(line) - len(line.lstrip()), line.partition(" : ")[2].strip()
            while parents and parents[-1][0] >= depth:
                parents.pop()
            if parents and parents[-1][1] in self._inventory.functions and not _HARMLESS_CLAIM.fullmatch(name):
                claims[parents[-1][1]][name] = None
            parents.append((depth, name))
        return claims

    def _power_error(self, function: Function) -> Iterator[Notice]:
        # vfio_pci_core_enable, which must wake it. After one failure, runtime power management refuses every request.
        address = function.address
        if (
            function.on_vfio
            and self._host.read(f"{DEVICES}/{address}/power/runtime_status") == "error"
            and self._host.read("sys/module/vfio_pci/parameters/disable_idle_d3") != "Y"
        ):
            yield Notice(
                address,
                Reason.NOT_USABLE,
                f"The kernel once failed to change the power state of {address}, and will not wake it for a VM. "
                "Reboot the node; if it recurs, boot with vfio_pci.disable_idle_d3=1.",
            )

    def _unassigned_bar(self, function: Function) -> Iterator[Notice]:
        # pci_enable_resources, which vfio_pci_core_enable needs.
        lines = (self._host.read(f"{DEVICES}/{function.address}/resource") or "").splitlines()[:6]
        for number, line in enumerate(lines):
            if (flags := re.search(r" 0x([0-9a-f]+)$", line)) and int(flags[1], 16) & _IORESOURCE_UNSET:
                yield Notice(
                    function.address,
                    Reason.BAR_UNASSIGNED,
                    f"The kernel found no address space for BAR {number} of {function.address}, so it cannot be "
                    "enabled. Turn on Above 4G Decoding in the firmware, or boot with pci=realloc.",
                )
                return
