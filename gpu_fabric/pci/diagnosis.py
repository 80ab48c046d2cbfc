"""What stands in the way of passthrough on one host. Only reads."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from gpu_fabric.host import Host
from gpu_fabric.pci import checks, drivers
from gpu_fabric.pci.binder import Binder
from gpu_fabric.pci.report import Notice, Reason
from gpu_fabric.pci.selection import Selection, select

__all__ = ["Diagnosis", "diagnose"]


class Diagnosis(NamedTuple):
    """What `gpu-fabric doctor` found."""

    passed: tuple[str, ...]
    refusals: tuple[Notice, ...]
    warnings: tuple[Notice, ...]


def diagnose(host: Host, state_dir: Path, selection: Selection) -> Diagnosis:
    """All that `bind` would refuse, and what a VM would miss afterwards. Raises HostError if there is no PCI bus."""
    binder = Binder(host, state_dir, timeout=2)
    inventory = binder.scan()
    passed, refusals, warnings = [], [], []

    if inventory.has_iommu:
        passed.append(f"The IOMMU is on, with {len(inventory.groups)} groups.")
        warnings += _interrupt_remapping(host)
    else:
        refusals.append(Notice(None, Reason.NO_IOMMU, checks.why_no_iommu(host)))

    if drivers.loaded_name(host, drivers.VFIO_PCI):
        passed.append("vfio-pci is loaded.")
    elif problem := drivers.why_not_loadable(host, drivers.VFIO_PCI):
        refusals.append(checks.driver_missing(None, drivers.VFIO_PCI, problem))
    else:
        passed.append("vfio-pci is installed, and `bind` will load it.")

    if host.exists("dev/kvm"):
        passed.append("/dev/kvm is there.")
    else:
        message = "There is no /dev/kvm, so no VM can start. Enable virtualization in the firmware, and load kvm."
        warnings.append(Notice(None, Reason.NO_KVM, message))

    if host.exists("proc/1") and not os.access(host.path("proc/1/fd"), os.R_OK):
        warnings.append(Notice(None, Reason.NOT_ROOT, "Other users' processes are hidden. Run as root to see holders."))

    dry_run = binder.bind(selection, dry_run=True)
    said = {notice.message for notice in refusals}
    refusals += [notice for notice in dry_run.refusals if notice.message not in said]
    warnings += dry_run.warnings
    warnings += checks.audio_beside_nvidia(inventory, {gpu.address: gpu.driver for gpu in inventory.gpus})

    moving = {move.address for move in dry_run.moves}
    refused = {notice.address for notice in dry_run.refusals}
    for card in select(inventory, selection).cards if None not in refused else ():
        if not moving.isdisjoint(card.addresses) and refused.isdisjoint(card.addresses):
            passed.append(f"{card.address} can move to vfio.")
        elif refused.isdisjoint(card.addresses) and all(function.on_vfio for function in card.functions):
            passed.append(f"{card.address} is on vfio.")
    return Diagnosis(tuple(passed), tuple(refusals), tuple(dict.fromkeys(warnings)))


def _interrupt_remapping(host: Host) -> list[Notice]:
    # x86 marks its interrupt controllers "IR-" while remapping is on.
    interrupts = host.read("proc/interrupts") or ""
    if "IO-APIC" not in interrupts or re.search(r"\bIR-", interrupts):
        return []
    if host.read("sys/module/vfio_iommu_type1/parameters/allow_unsafe_interrupts") == "Y":
        return []
    message = (
        "Interrupt remapping is off, so the kernel will refuse to give a VM any device. "
        "Enable it in the firmware, and take intremap=off off the kernel command line."
    )
    return [Notice(None, Reason.NO_INTERRUPT_REMAPPING, message)]
