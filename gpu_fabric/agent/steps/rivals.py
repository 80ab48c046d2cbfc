"""The step that stops the agent while someone else publishes the node's GPUs."""

from gpu_fabric.agent.step import NodeFacts, Step, StepResult
from gpu_fabric.plan.node_plan import NodePlan
from gpu_fabric.publish.node import Publishing


class CheckRivals(Step):
    condition = "SolePublisher"

    def __init__(self, publishing: Publishing) -> None:
        self._publishing = publishing

    def apply(self, plan: NodePlan, node: NodeFacts) -> StepResult:
        return StepResult(self._publishing.rivals(plan.primary, node.taken))
