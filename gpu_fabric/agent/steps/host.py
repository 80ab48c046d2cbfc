"""The step that checks that a host can serve its pool at all."""

from gpu_fabric import pci
from gpu_fabric.agent.step import NodeFacts, Step, StepResult
from gpu_fabric.api.reasons import Reason
from gpu_fabric.outcome import Outcome
from gpu_fabric.plan.node_plan import NodePlan
from gpu_fabric.text import sentences


class CheckHost(Step):
    condition = "HostReady"

    def apply(self, plan: NodePlan, node: NodeFacts) -> StepResult:
        if refusals := node.selected.refusals:
            return StepResult(Outcome("failed", refusals[0].reason, sentences(each.message for each in refusals)))
        binds = node.selected.cards and any(group.binder != "none" for group in plan.groups)
        if binds and not node.inventory.has_iommu:
            return StepResult(Reason.NO_IOMMU.outcome(pci.why_no_iommu(node.host)))
        return StepResult(Reason.HOST_READY.outcome())
