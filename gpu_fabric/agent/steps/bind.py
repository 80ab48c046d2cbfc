"""The step that moves the selected cards to vfio, and whatever else we had moved back."""

import logging

from gpu_fabric import pci
from gpu_fabric.agent.step import BackOff, NodeFacts, Step, StepResult
from gpu_fabric.api.reasons import Reason
from gpu_fabric.outcome import Outcome
from gpu_fabric.plan.node_plan import NodePlan
from gpu_fabric.plan.selection import selection_of
from gpu_fabric.text import sentences

_log = logging.getLogger(__name__)

# A move that failed half-way has reset the card, so it is tried again ever more slowly. A refusal costs nothing.
_AFTER_WRITING = {pci.Reason.MOVE_FAILED, pci.Reason.UNDO_FAILED}
_BACK_OFF = BackOff(first=2, longest=300)


class Bind(Step):
    condition = "Bound"
    undo_condition = "Restored"

    def __init__(self, binder: pci.Binder) -> None:
        self._binder = binder
        self._converged: tuple[pci.Selection | None, Outcome] | None = None

    def apply(self, plan: NodePlan, node: NodeFacts) -> StepResult:
        selection = selection_of(plan.primary, node.inventory) if plan.primary.binder == "agent" else None
        looks_right = selection is None or all(function.on_vfio for function in node.selected.functions)
        if looks_right and self._converged and self._converged[0] == selection:
            return StepResult(self._converged[1])
        report = self._converge(selection)
        outcome = _outcome(report, Reason.BOUND if selection else Reason.ON_HOST_DRIVERS)
        self._converged = (selection, outcome) if outcome.done else None
        now = self._binder.scan().functions
        left = [a for a in node.selected.addresses if selection and not (a in now and now[a].on_vfio)]
        why = {refusal.address: refusal.message for refusal in report.refusals}
        ruled_out = {} if outcome.done else {address: why.get(address, outcome.message) for address in left}
        return StepResult(outcome, ruled_out, back_off=_back_off(report), moved=True)

    def undo(self, plan: NodePlan, node: NodeFacts) -> StepResult:
        self._converged = None
        report = self._converge(None)
        return StepResult(_outcome(report, Reason.ON_HOST_DRIVERS), back_off=_back_off(report), moved=True)

    def _converge(self, selection: pci.Selection | None) -> pci.Report:
        report = self._binder.converge(selection)
        for move in report.moves:
            _log.info("moved %s from %s to %s", move.address, move.from_driver, move.to_driver)
        return report


def _back_off(report: pci.Report) -> BackOff | None:
    return _BACK_OFF if any(refusal.reason in _AFTER_WRITING for refusal in report.refusals) else None


def _outcome(report: pci.Report, success: Reason) -> Outcome:
    warnings = tuple(dict.fromkeys(f"{notice.reason}: {notice.message}" for notice in report.warnings))
    if notices := report.failures or report.waits:
        message = sentences(notice.message for notice in notices)
        return Outcome("failed" if report.failures else "blocked", notices[0].reason, message, warnings)
    return success.outcome(warnings=warnings)
