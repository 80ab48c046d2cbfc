"""What stands in the way of passthrough on one host. Only reads."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from gpu_fabric import store
from gpu_fabric.host import Host, HostError
from gpu_fabric.pci import checks, drivers, gpu_record, vfio_rules
from gpu_fabric.pci.address import address_key
from gpu_fabric.pci.binder import Binder
from gpu_fabric.pci.checkup import Checkup, check_up
from gpu_fabric.pci.holders import holders
from gpu_fabric.pci.inventory import Inventory
from gpu_fabric.pci.journal import Journal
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
    return examine(host, state_dir, selection)[0]


def examine(host: Host, state_dir: Path, selection: Selection) -> tuple[Diagnosis, list[Checkup]]:
    """`diagnose`, and the state of each selected GPU and NVSwitch, those that are gone included."""
    binder = Binder(host, state_dir, timeout=2)
    inventory = binder.scan()
    selected = select(inventory, selection)
    passed, refusals, warnings = _check_host(host, inventory)
    try:
        record = gpu_record.load(state_dir) or {}
    except store.StoreError as error:
        record = {}
        warnings.append(Notice(None, Reason.RECORD_CORRUPT, f"Cordons and missing GPUs are not shown. {error}"))

    refused = vfio_rules.refusals(host, inventory, selected.addresses)
    held_by = holders(host, inventory, [function.address for function in selected.functions if function.on_vfio])
    addresses = {card.address for card in selected.cards} | _gone(host, state_dir, inventory, selection, record)
    gpus = [check_up(host, address, refused, held_by, record) for address in sorted(addresses, key=address_key)]
    said = {notice.message for notice in refusals}
    refusals += [notice for gpu in gpus for notice in gpu.problems if notice.message not in said]
    warnings += [notice for gpu in gpus for notice in gpu.warnings]

    dry_run = binder.bind(selection, dry_run=True)
    said |= {notice.message for notice in refusals}
    refusals += [
        notice
        for notice in dry_run.refusals
        if notice.message not in said and not (notice.reason is Reason.NO_SUCH_DEVICE and notice.address in addresses)
    ]
    warnings += dry_run.warnings
    warnings += checks.audio_beside_nvidia(inventory, {gpu.address: gpu.driver for gpu in inventory.gpus})

    moving = {move.address for move in dry_run.moves}
    unfit = {notice.address for notice in dry_run.refusals} | {gpu.address for gpu in gpus if gpu.problems}
    for card in selected.cards if None not in unfit else ():
        if not moving.isdisjoint(card.addresses) and unfit.isdisjoint(card.addresses):
            passed.append(f"{card.address} can move to vfio.")
        elif unfit.isdisjoint(card.addresses) and all(function.on_vfio for function in card.functions):
            passed.append(f"{card.address} is on vfio.")
    return Diagnosis(tuple(passed), tuple(refusals), tuple(dict.fromkeys(warnings))), gpus


def _gone(
    host: Host, state_dir: Path, inventory: Inventory, selection: Selection, record: Mapping[str, gpu_record.KnownGpu]
) -> set[str]:
    """The selected GPUs that have left the bus. The agent's record knows which of them the node can spare."""
    ids = {address: known.id for address, known in record.items() if known.state}
    with contextlib.suppress(HostError):  # the dry run reports it
        entries = Journal(host, state_dir, inventory).entries
        ids |= {a: entry.id for a, entry in entries.items() if entry.managed and a.endswith(".0") and a not in record}
    everything = not selection.ids and not selection.addresses
    return {
        address
        for address, pci_id in ids.items()
        if address not in inventory.functions
        and (everything or address in selection.addresses or pci_id in selection.ids)
    }


def _check_host(host: Host, inventory: Inventory) -> tuple[list[str], list[Notice], list[Notice]]:
    """What passes, what is refused and what is warned of, whichever GPU is meant."""
    passed, refusals, warnings = [], [], []
    if inventory.has_iommu:
        passed.append(f"The IOMMU is on, with {len(inventory.groups)} groups.")
        refusals += vfio_rules.Rules(host, inventory).host_wide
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
    return passed, refusals, warnings
