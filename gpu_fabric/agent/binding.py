"""The agent's use of the binder: what a pool selects, and when a failed move is tried again."""

import logging
import time
from collections.abc import Iterable

from gpu_fabric import pci
from gpu_fabric.host import Host
from gpu_fabric.outcome import Outcome
from gpu_fabric.spec import PoolSpec, roles
from gpu_fabric.text import listing

_log = logging.getLogger(__name__)

_FIRST_RETRY_SECONDS = 2.0
_LAST_RETRY_SECONDS = 300.0
_AFTER_WRITING = {pci.Reason.MOVE_FAILED, pci.Reason.UNDO_FAILED}


def selection_of(pool: PoolSpec, inventory: pci.Inventory) -> pci.Selection:
    """NVSwitches go to vfio only with the whole board: GPUs that stay on the host need them there."""
    devices = pool.devices

    def selection(nvswitches: bool) -> pci.Selection:
        return pci.Selection(devices.ids or (), devices.addresses or (), nvswitches, devices.allow_boot_display)

    gpus_only = selection(nvswitches=False)
    whole_board = roles.binder(pool) == "agent" and roles.fabric_mode(pool) == "full-passthrough"
    if not whole_board or not inventory.nvswitches:
        return gpus_only
    taken = pci.select(inventory, gpus_only).gpus
    # A card of another model, such as a display card, is not on the board.
    board = [gpu for gpu in inventory.gpus if gpu.id in {each.id for each in taken}]
    return selection(nvswitches=len(taken) == len(board) and len(taken) > 1)


def check_host(host: Host, pool: PoolSpec, inventory: pci.Inventory, selected: pci.Selected) -> Outcome:
    if selected.refusals:
        return Outcome("failed", selected.refusals[0].reason, _told(selected.refusals))
    if roles.binder(pool) != "none" and not inventory.has_iommu:
        return Outcome("failed", pci.Reason.NO_IOMMU, pci.why_no_iommu(host))
    return Outcome("done", "HostReady")


def read_back(selected: pci.Selected, groups: Iterable[pci.UsableGroup]) -> Outcome:
    usable = {function.address for group in groups for function in group.functions}
    if missing := [address for address in selected.addresses if address not in usable]:
        message = f"{listing(missing)} cannot be opened through vfio; run `gpu-fabric doctor` on the node"
        return Outcome("failed", "NotUsable", message)
    return Outcome("done", "Usable")


class Binding:
    """A move that failed half-way reset the card, so it is tried again ever more slowly. Refusals cost nothing."""

    def __init__(self, binder: pci.Binder) -> None:
        self._binder = binder
        self._selection: pci.Selection | None = None
        self._retry_seconds = _FIRST_RETRY_SECONDS
        self._not_before = 0.0
        self.outcome = Outcome("working", "Binding")

    def has_converged(self, selection: pci.Selection | None) -> bool:
        return self.outcome.done and selection == self._selection

    def converge(self, selection: pci.Selection | None) -> Outcome:
        if selection != self._selection:
            self._selection, self._retry_seconds = selection, _FIRST_RETRY_SECONDS
        elif time.monotonic() < self._not_before:
            return self.outcome
        report = self._binder.converge(selection)
        for move in report.moves:
            _log.info("moved %s from %s to %s", move.address, move.from_driver, move.to_driver)
        self._not_before = 0.0
        if any(refusal.reason in _AFTER_WRITING for refusal in report.refusals):
            self._not_before = time.monotonic() + self._retry_seconds
            self._retry_seconds = min(self._retry_seconds * 2, _LAST_RETRY_SECONDS)
        self.outcome = _outcome(report, "Bound" if selection else "OnHostDrivers")
        return self.outcome


def _outcome(report: pci.Report, success: str) -> Outcome:
    warnings = tuple(dict.fromkeys(f"{notice.reason}: {notice.message}" for notice in report.warnings))
    if report.failures:
        return Outcome("failed", report.failures[0].reason, _told(report.failures), warnings)
    if report.waits:
        return Outcome("blocked", report.waits[0].reason, _told(report.waits), warnings)
    return Outcome("done", success, warnings=warnings)


def _told(notices: Iterable[pci.Notice]) -> str:
    return " ".join(dict.fromkeys(notice.message for notice in notices))
