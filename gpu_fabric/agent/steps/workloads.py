"""The steps that find out who uses the GPUs."""

from gpu_fabric.agent.step import BackOff, NodeFacts, Step, StepResult
from gpu_fabric.agent.steps.publish import from_kubelet
from gpu_fabric.api.reasons import Reason
from gpu_fabric.fabric.node import NodeFabric
from gpu_fabric.plan.node_plan import NodePlan
from gpu_fabric.plan.publishers import RunBy
from gpu_fabric.publish.node import Publishing
from gpu_fabric.text import listing

# Only the order of a rollout depends on the list, and making it means reading every process.
_ONCE_A_MINUTE = BackOff(first=60, longest=60)


class ListWorkloads(Step):
    """Lists those who got their GPUs from another publisher than the agent."""

    condition = None

    def __init__(self, publishing: Publishing) -> None:
        self._publishing = publishing

    def apply(self, plan: NodePlan, node: NodeFacts) -> StepResult:
        others = [group for group in plan.groups if group.publisher.run_by is not RunBy.AGENT]
        found = [name for group in others for name in self._publishing.workloads(group, node.inventory) or ()]
        return StepResult(Reason.READY.outcome(), back_off=_ONCE_A_MINUTE, workloads=tuple(found))


class Drain(Step):
    """Waits until nothing uses the GPUs."""

    condition = "Drained"

    def __init__(self, publishing: Publishing, fabric: NodeFabric) -> None:
        self._publishing, self._fabric = publishing, fabric

    def apply(self, plan: NodePlan, node: NodeFacts) -> StepResult:
        pods = self._publishing.workloads(plan.primary, node.inventory)
        if pods is None:
            message = "waiting for the kubelet to say which pods have GPUs"
            return from_kubelet(Reason.ASKING_KUBELET.outcome(message))
        workloads = (*pods, *(self._fabric.vgpu_workloads() if plan.primary.fabric_mode == "vgpu" else ()))
        if not workloads:
            return StepResult(Reason.IDLE.outcome())
        message = f"waiting for {listing(workloads)} to end; nothing is evicted, so stop them when it suits"
        return StepResult(Reason.WORKLOADS_RUNNING.outcome(message), workloads=workloads)
