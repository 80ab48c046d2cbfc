"""The GPUs and NVSwitches that a node has shown, whether or not they are on the bus now."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

from gpu_fabric import pci, store
from gpu_fabric.agent.gpus import symptoms
from gpu_fabric.api.reasons import Reason
from gpu_fabric.api.views.gpu_node import NO_REPORT, AgentReport, DeviceView
from gpu_fabric.host import Host, HostError
from gpu_fabric.pci import gpu_record
from gpu_fabric.pci.gpu_record import KnownGpu, Symptoms
from gpu_fabric.pci.journal import Journal

_log = logging.getLogger(__name__)

_ANY_BINDER = "any"  # a status does not say which it was


class Roster:
    """The record of GPUs in memory, as `gpus` by address. It works on without its file."""

    def __init__(self, host: Host, state_dir: Path) -> None:
        self._host, self._state_dir = host, state_dir
        self.gpus: dict[str, KnownGpu] = {}
        self.last_report = NO_REPORT  # of an earlier run, for when the file is missing or behind
        self._loaded = False
        self._may_save = True
        self._problem = ""

    def take_stock(self, inventory: pci.Inventory) -> None:
        """Note which cards are on the bus."""
        if not self._loaded:
            self.gpus, self._loaded = self._load(inventory), True
        boot_id, cards = self._host.boot_id(), {card.address: card for card in inventory.cards}
        for address, known in self.gpus.items():
            if known.boot_id != boot_id:
                fresh = symptoms.after_reboot(known.symptoms, self._host.clock.monotonic())
                self.gpus[address] = known._replace(boot_id=boot_id, on_bus=False, symptoms=fresh)
            elif address not in cards:
                self.update(address, on_bus=False)
        for address, card in cards.items():
            self.gpus[address] = self._sighted(card, boot_id, inventory)

    def with_absent(self, inventory: pci.Inventory) -> pci.Inventory:
        """The inventory as it would be if no card had left the bus."""
        absent = {
            function.address: function
            for address, known in self.gpus.items()
            if not known.on_bus
            for function in _functions(address, known)
        }
        return pci.Inventory({**inventory.functions, **absent}.values()) if absent else inventory

    def served_under(self, binder: str) -> set[str]:
        return {address for address, known in self.gpus.items() if known.served_by in (binder, _ANY_BINDER)}

    def update(self, address: str, **fields: object) -> None:
        self.gpus[address] = self.gpus[address]._replace(**fields)  # type: ignore[arg-type]

    def save(self) -> None:
        try:
            if self._may_save and self.gpus:
                gpu_record.save(self._state_dir, self.gpus)
            self._problem = ""
        except store.StoreError as error:
            if str(error) != self._problem:
                _log.warning("the record of GPUs is kept in memory and in the status alone: %s", error)
            self._problem = str(error)

    def _sighted(self, card: pci.Card, boot_id: str, inventory: pci.Inventory) -> KnownGpu:
        gpu, known = card.primary, self.gpus.get(card.address)
        if known is None or known.id != gpu.id:
            known = KnownGpu(gpu.id, gpu.kind, boot_id=boot_id, served_by=self._succeed(gpu, inventory))
        elif not known.on_bus:  # it may have been swapped meanwhile
            known = known._replace(uuid=None, serial=None)
        siblings = {function.address: function.id for function in card.functions if function is not gpu}
        return known._replace(on_bus=True, group=gpu.group, siblings=siblings)

    def _succeed(self, newcomer: pci.Function, inventory: pci.Inventory) -> str | None:
        """Forget one absent GPU of this model, and return its `served_by`. Firmware renumbers buses, and cards move."""
        for address, known in self.gpus.items():
            if known.id == newcomer.id and inventory.card_of(address) is None:
                return self.gpus.pop(address).served_by
        return None

    def _load(self, inventory: pci.Inventory) -> dict[str, KnownGpu]:
        stored = None
        try:
            stored = gpu_record.load(self._state_dir)
        except store.StoreError as error:
            self._may_save = not isinstance(error, store.UnknownVersionError)
            _log.warning("going by the last status: %s", error)
        reported = _from_report(self.last_report)
        if stored is not None and _last_change(stored) >= _last_change(reported):
            return stored
        if any(known.state for known in reported.values()):
            return reported
        return self._lost_earlier(inventory) | reported

    def _lost_earlier(self, inventory: pci.Inventory) -> dict[str, KnownGpu]:
        """The GPUs that the first release had in service, and dropped from its status when they left the bus."""
        models = {card.primary.id: card.kind for card in inventory.cards}
        ids = {}
        if inventory.gpus:
            ids = {a: inventory.gpus[0].id for partition in self.last_report.partitions for a in partition.addresses}
        with contextlib.suppress(HostError):
            entries = Journal(self._host, self._state_dir, inventory).entries
            ids |= {address: entry.id for address, entry in entries.items() if entry.managed}
        return {
            address: KnownGpu(pci_id, models[pci_id], on_bus=False, served_by="agent")
            for address, pci_id in ids.items()
            if pci_id in models and address not in inventory.functions
        }


def _functions(address: str, known: KnownGpu) -> Iterator[pci.Function]:
    yield pci.Function(address, known.id, "", known.kind, None, known.group, None)
    for sibling, pci_id in known.siblings.items():
        yield pci.Function(sibling, pci_id, "", pci.Kind.OTHER, None, known.group, None)


def _last_change(gpus: dict[str, KnownGpu]) -> str:
    return max((known.since or "" for known in gpus.values()), default="")


def _from_report(report: AgentReport) -> dict[str, KnownGpu]:
    def served(device: DeviceView) -> bool:
        if device.state is None:  # the first release's
            return device.selected and (report.phase == "Ready" or pci.is_vfio(device.driver))
        failures = (condition.message for condition in report.conditions if condition.status == "False")
        return not any(device.address in message for message in failures)

    def known(device: DeviceView) -> KnownGpu:
        slot = device.address.rpartition(".")[0]
        standing = Symptoms(reason=device.reason, message=device.message or "")
        return KnownGpu(
            id=device.id,
            kind=pci.Kind(device.kind),
            group=device.iommu_group,
            siblings={d.address: d.id for d in report.devices if d is not device and d.address.startswith(slot)},
            boot_id=report.boot_id,
            on_bus=device.reason != Reason.GPU_MISSING.value,
            served_by=_ANY_BINDER if served(device) else None,
            state=device.state,
            reason=device.reason,
            message=device.message,
            since=device.since,
            uuid=device.uuid,
            serial=device.serial,
            symptoms=standing if device.reason in symptoms.REASONS else Symptoms(answered=True),
        )

    return {each.address: known(each) for each in report.devices if each.kind in (pci.Kind.GPU, pci.Kind.NVSWITCH)}
