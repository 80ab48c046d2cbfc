"""The step that sets up NVIDIA's driver and Fabric Manager. Nothing is bound or unbound until it is done."""

from gpu_fabric import hardware
from gpu_fabric.agent.step import BackOff, Deadline, NodeFacts, Step, StepResult
from gpu_fabric.api.reasons import Reason
from gpu_fabric.fabric import Driver, FabricError
from gpu_fabric.fabric.errors import StartError
from gpu_fabric.fabric.module_reader import NONE_SPARED, Spared
from gpu_fabric.fabric.node import NodeFabric
from gpu_fabric.outcome import Outcome
from gpu_fabric.pci.health import read_health
from gpu_fabric.plan.node_plan import NodePlan
from gpu_fabric.spec.fabric import FabricManagerSettings

_TIMEOUT_OF: dict[str, Reason] = {
    Reason.WAITING_FOR_DRIVER: Reason.DRIVER_TIMEOUT,
    Reason.WAITING_FOR_FABRIC_MANAGER: Reason.FABRIC_MANAGER_TIMEOUT,
    Reason.WAITING_FOR_MODULE_MAP: Reason.MODULE_MAP_TIMEOUT,
    Reason.FABRIC_MANAGER_BUSY: Reason.FABRIC_MANAGER_TIMEOUT,
}
_BUSY = Reason.FABRIC_MANAGER_BUSY.outcome("Waiting for a restart, a GPU reset or an answer of Fabric Manager.")
_BETWEEN_STARTS = BackOff(first=10, longest=10)


class PrepareFabric(Step):
    condition = "FabricReady"
    undo_condition = "FabricReleased"

    def __init__(self, fabric: NodeFabric) -> None:
        self._fabric = fabric

    def apply(self, plan: NodePlan, node: NodeFacts) -> StepResult:
        spared = _spared(node) if plan.fabric else NONE_SPARED
        try:
            warnings = self._fabric.prepare(plan, whole_board=node.whole_board, spared=spared)
        except FabricError as error:
            return result_of(error, plan, node)
        if plan.fabric:
            reason = Reason.FABRIC_MANAGER_READY if node.inventory.nvswitches else Reason.DRIVER_READY
            return StepResult(reason.outcome(warnings=warnings))
        if plan.primary.binder == "agent" and node.inventory.nvswitches:
            warning = f"{Reason.PART_OF_A_BOARD}: in mode full-passthrough {hardware.PART_OF_BOARD_WARNING}."
            return StepResult(Reason.FULL_PASSTHROUGH.outcome(warnings=() if plan.primary.whole_board else (warning,)))
        return StepResult(Reason.FABRIC_MANAGER_NOT_NEEDED.outcome())

    def undo(self, plan: NodePlan, node: NodeFacts) -> StepResult:
        try:
            return StepResult(Reason.RELEASED.outcome(warnings=self._fabric.release()))
        except FabricError as error:
            return StepResult(_stopped(error))

    def while_busy(self, plan: NodePlan) -> StepResult:
        return busy(plan)


def _spared(node: NodeFacts) -> Spared:
    """The module map also has the GPUs that the pool does not take, whose health nothing else reads."""
    others = [gpu.address for gpu in node.inventory.gpus if gpu.address not in node.taken]
    dead = [address for address in others if read_health(node.host, address, wake=False).reachable is False]
    return Spared(unfit={*node.ruled_out, *dead}, excused=node.excused.union(others))


def result_of(error: FabricError, plan: NodePlan, node: NodeFacts) -> StepResult:
    """A wait under the driver's deadline if the error may pass by itself, and otherwise a stop."""
    back_off = _BETWEEN_STARTS if isinstance(error, StartError) else None
    if not error.transient:
        return StepResult(_stopped(error), back_off=back_off)
    logged = Driver(node.host, "/").last_logged_error() if error.reason == Reason.WAITING_FOR_FABRIC_MANAGER else ""
    deadline = _deadline(plan, error.reason, logged and f"Its last logged error: {logged}. ")
    return StepResult(Outcome("working", error.reason, str(error)), deadline=deadline, back_off=back_off)


def busy(plan: NodePlan) -> StepResult:
    """The result while Fabric Manager starts or GPUs are reset, which can take minutes."""
    return StepResult(_BUSY, deadline=_deadline(plan, _BUSY.reason))


def unanswered(outcome: Outcome, plan: NodePlan) -> StepResult:
    """The result of another step that waits for Fabric Manager. It shares this step's time."""
    return StepResult(outcome, deadline=_deadline(plan, Reason.WAITING_FOR_FABRIC_MANAGER))


def _deadline(plan: NodePlan, reason: str, detail: str = "") -> Deadline:
    seconds = (plan.fabric.settings if plan.fabric else FabricManagerSettings()).driver_timeout_seconds
    advice = f"{detail}Waited {seconds} s (fabricManager.driverTimeoutSeconds)."
    return Deadline("driver", seconds, advice, _TIMEOUT_OF.get(reason))


def _stopped(error: FabricError) -> Outcome:
    waits = Reason(error.reason).state == "waiting"
    return Outcome("blocked" if waits else "failed", error.reason, str(error))
