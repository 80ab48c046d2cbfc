"""The step that sets up NVIDIA's driver and Fabric Manager. Nothing is bound or unbound until it is done."""

from gpu_fabric import hardware
from gpu_fabric.agent.step import BackOff, Deadline, NodeFacts, Step, StepResult
from gpu_fabric.fabric import Driver, FabricError
from gpu_fabric.fabric.errors import StartError
from gpu_fabric.fabric.node import NodeFabric
from gpu_fabric.outcome import Outcome
from gpu_fabric.plan.node_plan import NodePlan
from gpu_fabric.spec.fabric import FabricManagerSettings

_BLOCKING = ("WaitingForWorkloads", "ModuleMapIncomplete")
_TIMEOUT_OF = {
    "WaitingForDriver": "DriverTimeout",
    "WaitingForFabricManager": "FabricManagerTimeout",
    "WaitingForModuleMap": "ModuleMapTimeout",
    "FabricManagerBusy": "FabricManagerTimeout",
}
_BUSY = Outcome("working", "FabricManagerBusy", "Waiting for a restart, a GPU reset or an answer of Fabric Manager.")
_BETWEEN_STARTS = BackOff(first=10, longest=10)


class PrepareFabric(Step):
    condition = "FabricReady"
    undo_condition = "FabricReleased"

    def __init__(self, fabric: NodeFabric) -> None:
        self._fabric = fabric

    def apply(self, plan: NodePlan, node: NodeFacts) -> StepResult:
        try:
            warnings = self._fabric.prepare(plan)
        except FabricError as error:
            return result_of(error, plan, node)
        if plan.fabric:
            reason = "FabricManagerReady" if node.inventory.nvswitches else "DriverReady"
            return StepResult(Outcome("done", reason, warnings=warnings))
        if plan.primary.binder == "agent" and node.inventory.nvswitches:
            warning = f"Mode full-passthrough: {hardware.PART_OF_BOARD_WARNING}."
            return StepResult(Outcome("done", "FullPassthrough", warnings=(warning,)))
        return StepResult(Outcome("done", "FabricManagerNotNeeded"))

    def undo(self, plan: NodePlan, node: NodeFacts) -> StepResult:
        try:
            return StepResult(Outcome("done", "Released", warnings=self._fabric.release()))
        except FabricError as error:
            return StepResult(_stopped(error))

    def while_busy(self, plan: NodePlan) -> StepResult:
        return busy(plan)


def result_of(error: FabricError, plan: NodePlan, node: NodeFacts) -> StepResult:
    """A wait under the driver's deadline if the error may pass by itself, and otherwise a stop."""
    back_off = _BETWEEN_STARTS if isinstance(error, StartError) else None
    if not error.transient:
        return StepResult(_stopped(error), back_off=back_off)
    logged = Driver(node.host, "/").last_logged_error() if error.reason == "WaitingForFabricManager" else ""
    deadline = _deadline(plan, error.reason, logged and f"Its last logged error: {logged}. ")
    return StepResult(Outcome("working", error.reason, str(error)), deadline=deadline, back_off=back_off)


def busy(plan: NodePlan) -> StepResult:
    """The result while Fabric Manager starts or GPUs are reset, which can take minutes."""
    return StepResult(_BUSY, deadline=_deadline(plan, _BUSY.reason))


def _deadline(plan: NodePlan, reason: str, detail: str = "") -> Deadline:
    seconds = (plan.fabric.settings if plan.fabric else FabricManagerSettings()).driver_timeout_seconds
    advice = f"{detail}Waited {seconds} s (fabricManager.driverTimeoutSeconds)."
    return Deadline("driver", seconds, advice, _TIMEOUT_OF.get(reason))


def _stopped(error: FabricError) -> Outcome:
    return Outcome("blocked" if error.reason in _BLOCKING else "failed", error.reason, str(error))
