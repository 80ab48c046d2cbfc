"""The steps that move the selected cards to vfio, and whatever else we had moved back."""

import logging
from collections.abc import Collection, Iterable, Sequence

from gpu_fabric import pci
from gpu_fabric.agent.step import NOT_ITS_OWN, BackOff, NodeFacts, Step, StepResult
from gpu_fabric.agent.steps.health import not_answering
from gpu_fabric.api.reasons import Reason
from gpu_fabric.outcome import Fault, Outcome
from gpu_fabric.pci import checks
from gpu_fabric.plan.node_plan import NodePlan
from gpu_fabric.text import sentences

_log = logging.getLogger(__name__)

# A move that failed half-way has reset the card, so it is tried again ever more slowly. A refusal costs nothing.
_AFTER_WRITING = {pci.Reason.MOVE_FAILED, pci.Reason.UNDO_FAILED}
_BACK_OFF = BackOff(first=2, longest=300)
_SILENT = (Reason.GPU_UNREACHABLE, Reason.GPU_NOT_ANSWERING)


class Bind(Step):
    condition = "Bound"
    undo_condition = "Restored"

    def __init__(self, binder: pci.Binder) -> None:
        self._binder = binder
        self._clean_run: tuple[object, Outcome] | None = None  # what it left, and what it said

    def apply(self, plan: NodePlan, node: NodeFacts) -> StepResult:
        ours = plan.primary.binder == "agent"
        wanted = _to_bind(node) if ours else []
        lent = _to_lend(node, staying=wanted) if ours else []
        selection = _selection(wanted, plan) if wanted else None
        last, found = self._clean_run, (selection, _drivers(node.inventory))
        if last and last[0] == found and not lent and self._binder.is_recorded(node.inventory, wanted):
            return StepResult(last[1])
        report = _logged(self._binder.converge(selection))
        now = self._binder.scan()
        if lent := _off_nvidia(now, lent):  # they began on vfio, or with no driver
            second = _logged(self._binder.lend(_selection(lent, plan)))
            report, now = report._replace(refusals=(*report.refusals, *second.refusals)), self._binder.scan()
        left = [a for a in wanted if not (a in now.functions and now.functions[a].on_vfio)] + _off_nvidia(now, lent)
        ruled_out = _why_left(node, left, report.refusals)
        spared = [notice for notice in report.refusals if _costs_one_card(node, notice)]
        costly = [notice for notice in report.refusals if notice not in spared]
        # A card that the pool takes has a state to show its trouble. One that is being given back has none.
        unstated = [notice for notice in spared if notice.address not in node.selected.addresses]
        outcome = _outcome(costly, (*_warnings(report), *unstated), Reason.BOUND if ours else Reason.ON_HOST_DRIVERS)
        self._clean_run = ((selection, _drivers(now)), outcome) if report.ok else None
        return StepResult(outcome, ruled_out, goes_on=True, back_off=_back_off(report), moved=True)

    def undo(self, plan: NodePlan, node: NodeFacts) -> StepResult:
        self._clean_run = None
        taken = node.selected.addresses if plan.primary.binder == "agent" else ()
        report = _logged(self._binder.release(_selection(taken, plan)) if taken else self._binder.converge(None))
        # If no card at all can go back, the host's driver is at fault.
        refused = {notice.address for notice in report.refusals}
        some_went = any(refused.isdisjoint(card.addresses) for card in node.selected.cards)
        spared = [
            notice
            for notice in report.failures
            if _costs_one_card(node, notice) and (some_went or _is_out_of_service(node, notice))
        ]
        costly = [notice for notice in report.refusals if notice not in spared]
        outcome = _outcome(costly, (*_warnings(report), *spared), Reason.ON_HOST_DRIVERS)
        return StepResult(outcome, back_off=_back_off(report), moved=True)

    def depends_on(self, node: NodeFacts) -> object:
        """While one card backs off, another may come back, be cordoned or lose its driver."""
        return _drivers(node.inventory), set(node.ruled_out), node.cordons, node.for_containers, node.leaving


class Recover(Step):
    """Ends a killed agent's move in a pass that does not reach `Bind`, so that no function waits without a driver."""

    condition = None

    def __init__(self, binder: pci.Binder) -> None:
        self._binder = binder

    def apply(self, plan: NodePlan, node: NodeFacts) -> StepResult:
        report = self._binder.recover(node.inventory)
        if report is None:
            return StepResult(Reason.READY.outcome())
        return StepResult(Reason.READY.outcome(), back_off=_back_off(_logged(report)), moved=True)


def _to_bind(node: NodeFacts) -> list[str]:
    """The VMs' functions, without the cards that are out of service and on a host driver, which stay there."""
    # Beside containers a cordoned GPU cannot stay, since NVIDIA's plugin would offer it.
    if not (withheld := set(node.ruled_out) if node.for_containers else node.withheld):
        return list(node.for_vms)
    wanted: list[str] = []
    for unit in checks.units(node.inventory, node.selected.addresses):
        faults = [node.ruled_out[function.address] for function in unit if function.address in node.ruled_out]
        # The binder neither moves nor gives back a silent card that it is asked to bind.
        silent = any(fault.reason in _SILENT for fault in faults)
        # It would move one that answers again, though, while NVIDIA's plugin may have it.
        silent &= not (node.for_containers and unit[0].driver == "nvidia")
        kept = silent or any(f.is_primary and (f.on_vfio or f.address in node.leaving) for f in unit)
        addresses = [function.address for function in unit]
        if addresses[0] in node.for_vms:
            wanted += addresses if kept or withheld.isdisjoint(addresses) else ()
        elif faults and unit[0].on_vfio:  # the containers', once nothing holds it back
            wanted += addresses
    return wanted


def _to_lend(node: NodeFacts, staying: Collection[str]) -> list[str]:
    return [a for a in _off_nvidia(node.inventory, node.for_containers) if a not in staying and a not in node.ruled_out]


def _off_nvidia(inventory: pci.Inventory, gpus: Collection[str]) -> list[str]:
    return [gpu.address for gpu in inventory.gpus if gpu.address in gpus and gpu.driver != "nvidia"]


def _selection(addresses: Sequence[str], plan: NodePlan) -> pci.Selection:
    return pci.Selection(addresses=addresses, allow_boot_display=plan.primary.devices.allow_boot_display)


def _drivers(inventory: pci.Inventory) -> dict[str, str | None]:
    return {address: function.driver for address, function in inventory.functions.items()}


def _why_left(node: NodeFacts, left: Collection[str], refusals: Sequence[pci.Notice]) -> dict[str, Fault]:
    ruled_out: dict[str, Fault] = {}
    for unit in checks.units(node.inventory, node.selected.addresses) if left else ():
        addresses = [function.address for function in unit]
        causes = [each for each in refusals if each.address in addresses] or [e for e in refusals if not e.address]
        if causes and any(address in left for address in addresses):
            cause = causes[0]
            silent = cause.reason is pci.Reason.GPU_UNREACHABLE  # one reading does not make it faulty
            fault = not_answering(addresses[0]) if silent else Fault(cause.reason, cause.message)
            ruled_out |= dict.fromkeys(addresses, fault)
    return ruled_out


def _is_out_of_service(node: NodeFacts, notice: pci.Notice) -> bool:
    slot = (notice.address or "").rpartition(".")[0]
    return any(address.rpartition(".")[0] == slot for address in node.withheld | node.given_up)


def _costs_one_card(node: NodeFacts, notice: pci.Notice) -> bool:
    """Whether a refusal leaves the node's phase alone. The health check decides what a card that it knows of costs."""
    if notice.address is None:
        return False
    if _is_out_of_service(node, notice) or notice.reason in (pci.Reason.GPU_UNREACHABLE, pci.Reason.NO_SUCH_DEVICE):
        return True
    return not notice.waiting and node.excuses(notice.address, notice.reason)


def _warnings(report: pci.Report) -> list[pci.Notice]:
    """Whether a missing GPU deserves one depends on what the node must have, so its state decides."""
    return [notice for notice in report.warnings if notice.reason is not pci.Reason.GPU_MISSING]


def _logged(report: pci.Report) -> pci.Report:
    for move in report.moves:
        _log.info("moved %s from %s to %s", move.address, move.from_driver, move.to_driver)
    return report


def _back_off(report: pci.Report) -> BackOff | None:
    return _BACK_OFF if any(refusal.reason in _AFTER_WRITING for refusal in report.refusals) else None


def _outcome(refusals: Sequence[pci.Notice], warned: Iterable[pci.Notice], success: Reason) -> Outcome:
    warnings = tuple(dict.fromkeys(f"{notice.reason}: {_with_address(notice)}" for notice in warned))
    failures = [notice for notice in refusals if not notice.waiting]
    if notices := failures or refusals:
        message = sentences(map(_with_address, notices))
        return Outcome("failed" if failures else "blocked", notices[0].reason, message, warnings)
    return success.outcome(warnings=warnings)


def _with_address(notice: pci.Notice) -> str:
    named = not notice.address or notice.address in notice.message or notice.reason in NOT_ITS_OWN
    return notice.message if named else f"{notice.address}: {notice.message}"
