"""What stands in the way of a move. Every check only reads, and every message gives the cause and the fix."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from gpu_fabric.host import Host
from gpu_fabric.pci import drivers
from gpu_fabric.pci.holders import Holder
from gpu_fabric.pci.inventory import DEVICES, Function, Inventory, Kind, is_vfio
from gpu_fabric.pci.report import Notice, Reason

_IOMMU_SWITCHED_OFF = ("intel_iommu=off", "amd_iommu=off", "iommu=off")


def why_no_iommu(host: Host) -> str:
    """The likely cause of a missing IOMMU, and its fix."""
    arguments = (host.read("proc/cmdline") or "").split()
    # Of two values for one option, the kernel obeys the last.
    last = {name: value for name, _, value in (argument.partition("=") for argument in arguments)}
    for argument in _IOMMU_SWITCHED_OFF:
        name = argument.partition("=")[0]
        if "off" in last.get(name, "").split(","):
            fix = "Change it to intel_iommu=on" if name == "intel_iommu" else "Remove it"
            return f"The IOMMU is off, because the kernel was booted with {argument}. {fix} and reboot."
    cpu = host.read("proc/cpuinfo") or ""
    if "GenuineIntel" in cpu and "on" not in last.get("intel_iommu", "").split(","):
        fix = "Add intel_iommu=on iommu=pt to the kernel command line, enable VT-d in the firmware, and reboot."
    else:
        fix = "Enable it in the firmware (Intel VT-d, AMD-Vi or Arm SMMU), with intel_iommu=on on Intel, and reboot."
    if re.search(r"\bhypervisor\b", cpu):
        fix += " This host is itself a VM: use a bare-metal instance, or give it a virtual IOMMU."
    return f"The IOMMU is off or absent. {fix}"


def isolation(host: Host, inventory: Inventory, functions: Sequence[Function]) -> Iterator[Notice]:
    """Why a VM could not use these functions, even with all of them on vfio."""
    lead = functions[0].address
    if any(function.group is None for function in functions):
        for function in functions:
            if function.is_primary:
                mode = " vfio has it in no-IOMMU mode, which no VM can use." if function.on_vfio else ""
                yield Notice(function.address, Reason.NO_IOMMU, why_no_iommu(host) + mode)
        return
    for other in outsiders(inventory, functions):
        if card := inventory.card_of(other.address):
            if other == card.primary or card.primary.group != other.group:
                yield split_group(lead, other)
        elif other.spoils_group:
            fix = (
                "Move the card to another slot, or enable ACS in the firmware."
                if other.kind is Kind.BRIDGE
                else "Move the card to another slot, enable ACS in the firmware, or select that address too "
                "if the host can do without it."
            )
            message = f"IOMMU group {other.group} also holds {other.address} ({other.id}), on {other.driver}. {fix}"
            yield Notice(lead, Reason.FOREIGN_DEVICE, message)


def outsiders(inventory: Inventory, functions: Sequence[Function]) -> list[Function]:
    """The other members of these functions' IOMMU groups."""
    inside = {function.address for function in functions}
    groups = sorted({function.group for function in functions if function.group is not None})
    return [member for group in groups for member in inventory.groups[group] if member.address not in inside]


def split_group(address: str, other: Function) -> Notice:
    return Notice(
        address,
        Reason.SPLIT_GROUP,
        f"IOMMU group {other.group} also holds the {other.kind} function {other.address}, which is not selected. "
        "A group goes to one VM or stays with the host: select both or neither.",
    )


def leaving_host(host: Host, function: Function, *, allow_boot_display: bool) -> Iterator[Notice]:
    """Why a function that is not on vfio must stay as it is."""
    address = function.address
    if function.enabled_vfs:
        yield vfs_enabled(function)
    if function.boot_display and not allow_boot_display:
        yield Notice(
            address,
            Reason.BOOT_DISPLAY,
            "It is the boot display, so the host's console would go dark. Choose another primary display in the "
            "firmware, or accept that with --allow-boot-display (in a pool: devices.allowBootDisplay).",
        )
    if (
        function.driver == "nvidia"
        and host.names(f"{DEVICES}/{address}/drm")
        and host.read("sys/module/nvidia_drm/parameters/modeset") in ("Y", "1")
        and not _unplugs_drm_devices(host)
    ):
        yield Notice(
            address,
            Reason.KERNEL_MODESET,
            "nvidia_drm holds it for kernel mode setting, so unbinding would hang. Run `modprobe -r nvidia_drm`, boot "
            "with nvidia_drm.modeset=0 (nodeImage.kernelArguments), or use driver 580.105.08 or later.",
        )


def _unplugs_drm_devices(host: Host) -> bool:
    """Whether the loaded nvidia has nvidia_drm let go of a GPU that is unbound. 580.94 is a branch of betas."""
    version = tuple(map(int, re.findall(r"\d+", host.read("sys/module/nvidia/version") or "")))
    return version >= (580, 105, 8) or (580, 94, 6) <= version < (580, 95)


def vfs_enabled(function: Function) -> Notice:
    address = function.address
    return Notice(
        address,
        Reason.VFS_ENABLED,
        f"It has {function.enabled_vfs} SR-IOV virtual functions enabled. Stop what uses them, then write 0 to "
        f"/{DEVICES}/{address}/sriov_numvfs (for vGPU: /usr/lib/nvidia/sriov-manage -d {address}).",
    )


def in_use(inventory: Inventory, found: Iterable[Holder]) -> Iterator[Notice]:
    """One refusal for each card that a process has open."""
    by_card: dict[str, list[Holder]] = defaultdict(list)
    for holder in found:
        card = inventory.card_of(holder.address)
        by_card[card.address if card else holder.address].append(holder)
    for address, own in by_card.items():
        names = list(dict.fromkeys(map(str, own)))
        who = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
        if own[0].through == "vfio":
            yield Notice(address, Reason.IN_USE, f"It is open through vfio in {who}. Stop that VM, or wait for it.")
        elif inventory.functions[address].kind is Kind.NVSWITCH and any(holder.is_fabric_manager for holder in own):
            yield Notice(
                address,
                Reason.FABRIC_MANAGER_ACTIVE,
                f"Fabric Manager is using this NVSwitch: {who}. Stop it (`systemctl stop nvidia-fabricmanager`), "
                "or leave the NVSwitches with the host.",
            )
        else:
            driver = inventory.functions[own[0].address].driver
            yield Notice(address, Reason.IN_USE, f"It is open through {driver} in {who}. Stop that, or wait for it.")


def driver_missing(address: str | None, name: str, problem: str) -> Notice:
    message = f"The driver {drivers.likely_name(name)} is not loaded, and {problem}. {drivers.how_to_provide(name)}"
    return Notice(address, Reason.DRIVER_MISSING, message)


def stuck(address: str) -> Notice:
    return Notice(
        address,
        Reason.STUCK,
        "The kernel has not finished an earlier request for it, most likely because something still uses it. It is "
        "left alone until then. Stop what uses it and run the command again; if it stays stuck, reboot the host.",
    )


def left_on_vfio(address: str) -> Notice:
    return Notice(
        address,
        Reason.BEGAN_ON_VFIO,
        f"{address} stays on vfio: the journal has no earlier driver for it, because another tool bound it or the "
        f"record was lost. `gpu-fabric restore --to-host -d {address}` gives it to its host driver.",
    )


def audio_beside_nvidia(inventory: Inventory, driver_by_address: Mapping[str, str | None]) -> Iterator[Notice]:
    """A warning for each of these cards that has the mix which NVIDIA's driver can crash on."""
    for card in dict.fromkeys(filter(None, map(inventory.card_of, driver_by_address))):
        now = {function: driver_by_address.get(function.address, function.driver) for function in card.functions}
        for function, driver in now.items():
            if function.kind is Kind.AUDIO and is_vfio(driver) and now[card.primary] == "nvidia":
                yield Notice(
                    function.address,
                    Reason.AUDIO_ON_VFIO,
                    f"It is on {driver} while its GPU is on nvidia, which crashes some hosts. "
                    f"Take {function.id} out of vfio-pci's ids=, or run `gpu-fabric unbind -d {function.address}`.",
                )


def bind_warnings(host: Host, inventory: Inventory, functions: Sequence[Function]) -> Iterator[Notice]:
    for function in functions:
        on_variant = function.on_vfio and function.driver != "vfio-pci"
        generic = function.id in drivers.GRACE_GPU_IDS and drivers.vfio_module(host, function) == drivers.VFIO_PCI
        if generic and not on_variant:
            yield Notice(
                function.address,
                Reason.NO_VARIANT_DRIVER,
                f"This kernel has no nvgrace_gpu_vfio_pci for {function.id}, and on plain vfio-pci a guest cannot "
                "reach the GPU's memory. Use a newer kernel.",
            )
    for other in outsiders(inventory, functions):
        if other.kind is not Kind.BRIDGE:
            yield Notice(
                functions[0].address,
                Reason.SHARED_GROUP,
                f"IOMMU group {other.group} also holds {other.address} ({other.id}), which has no host driver. "
                "Keep it so: a host driver on it makes the group unusable.",
            )


def units(inventory: Inventory, addresses: Collection[str]) -> list[tuple[Function, ...]]:
    """Split functions into the sets that move as one, joined by card or IOMMU group. GPUs and NVSwitches come first."""
    remaining = {address: None for address in inventory.functions if address in addresses}
    result = []
    while remaining:
        first = next(iter(remaining))
        del remaining[first]
        unit = [inventory.functions[first]]
        for function in unit:
            card = inventory.card_of(function.address)
            for other in (*(card.functions if card else ()), *inventory.group_of(function.address)):
                if other.address in remaining:
                    del remaining[other.address]
                    unit.append(other)
        result.append(tuple(sorted(unit, key=lambda function: (not function.is_primary, function.address))))
    return result
