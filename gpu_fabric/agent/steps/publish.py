"""The step that offers the usable GPUs to the kubelet, or leaves that to the pool's publisher."""

from gpu_fabric.agent.step import Deadline, NodeFacts, Step, StepResult
from gpu_fabric.fabric.node import NodeFabric
from gpu_fabric.outcome import Outcome
from gpu_fabric.plan.node_plan import NodePlan
from gpu_fabric.publish.node import Publishing

_KUBELET_SECONDS = 120


class Publish(Step):
    condition = "Published"
    undo_condition = "Withdrawn"

    def __init__(self, publishing: Publishing, fabric: NodeFabric) -> None:
        self._publishing, self._fabric = publishing, fabric

    def apply(self, plan: NodePlan, node: NodeFacts) -> StepResult:
        return from_kubelet(self._serve(plan, node, accepting=True))

    def undo(self, plan: NodePlan, node: NodeFacts) -> StepResult:
        return from_kubelet(self._publishing.withdraw(self._fabric.board()))

    def pause(self, plan: NodePlan, node: NodeFacts) -> None:
        self._serve(plan, node, accepting=False)  # running pods still need their plugin

    def _serve(self, plan: NodePlan, node: NodeFacts, *, accepting: bool) -> Outcome:
        usable = node.usable if plan.primary.binder == "agent" else []
        return self._publishing.serve(plan.primary, node.inventory, usable, self._fabric.board(), accepting=accepting)


def from_kubelet(outcome: Outcome) -> StepResult:
    """The result of something that depends on the kubelet, whose waits all have one deadline."""
    advice = f"Still so after {_KUBELET_SECONDS} s: check the kubelet, and its sockets in /var/lib/kubelet."
    return StepResult(outcome, deadline=Deadline(outcome.reason, _KUBELET_SECONDS, advice))
