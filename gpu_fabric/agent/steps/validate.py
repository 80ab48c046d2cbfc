"""The step that reads back, after binding, the driver and Fabric Manager and then vfio."""

from gpu_fabric.agent.step import Deadline, NodeFacts, Step, StepResult
from gpu_fabric.agent.steps.fabric import busy, result_of
from gpu_fabric.api.reasons import Reason
from gpu_fabric.fabric import FabricError
from gpu_fabric.fabric.node import NodeFabric
from gpu_fabric.plan.node_plan import NodePlan
from gpu_fabric.text import listing


class Validate(Step):
    condition = "Validated"

    def __init__(self, fabric: NodeFabric) -> None:
        self._fabric = fabric

    def apply(self, plan: NodePlan, node: NodeFacts) -> StepResult:
        if plan.fabric:
            try:
                self._fabric.validate(plan.fabric.settings)
            except FabricError as error:
                return result_of(error, plan, node)
        if plan.primary.binder != "agent":
            return StepResult((Reason.VALIDATED if plan.fabric else Reason.FABRIC_MANAGER_NOT_NEEDED).outcome())
        explained = {*node.ruled_out, *(function.address for group in node.usable for function in group.functions)}
        missing = [address for address in node.selected.addresses if address not in explained]
        if not missing:
            return StepResult(Reason.USABLE.outcome())
        message = f"{listing(missing)} cannot be opened through vfio. Run `gpu-fabric doctor` on the node."
        ruled_out = dict.fromkeys(missing, "It cannot be opened through vfio.")
        if plan.fabric is None:
            return StepResult(Reason.NOT_USABLE.outcome(message), ruled_out)
        seconds = plan.fabric.settings.vfio_timeout_seconds
        deadline = Deadline(
            "vfio", seconds, f"Waited {seconds} s (fabricManager.vfioTimeoutSeconds).", Reason.VFIO_TIMEOUT
        )
        return StepResult(Reason.WAITING_FOR_VFIO.outcome(message), ruled_out, deadline)

    def while_busy(self, plan: NodePlan) -> StepResult | None:
        return busy(plan) if plan.fabric else None
