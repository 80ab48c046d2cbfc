"""The step that reads back, after binding, the driver and Fabric Manager, and then whether a VM could have each GPU."""

from collections.abc import Mapping
from dataclasses import replace

from gpu_fabric.agent.step import Deadline, NodeFacts, Step, StepResult, failure
from gpu_fabric.agent.steps.fabric import busy, result_of
from gpu_fabric.api.reasons import Reason
from gpu_fabric.fabric import FabricError
from gpu_fabric.fabric.node import NodeFabric
from gpu_fabric.outcome import Fault
from gpu_fabric.pci import checks, vfio_rules
from gpu_fabric.plan.node_plan import NodePlan
from gpu_fabric.publish.node import Publishing
from gpu_fabric.text import listing

_ADVICE = "cannot be opened through vfio. Run `gpu-fabric doctor` on the node."


class CheckFabric(Step):
    """The part that may wait for Fabric Manager. `Validate` reports its condition anew once it is done."""

    condition = "Validated"

    def __init__(self, fabric: NodeFabric) -> None:
        self._fabric = fabric

    def apply(self, plan: NodePlan, node: NodeFacts) -> StepResult:
        if plan.fabric:
            try:
                self._fabric.validate(plan.fabric.settings)
            except FabricError as error:
                return result_of(error, plan, node)
        return StepResult(Reason.VALIDATED.outcome())

    def while_busy(self, plan: NodePlan) -> StepResult | None:
        return busy(plan) if plan.fabric else None


class Validate(Step):
    condition = "Validated"

    def __init__(self, fabric: NodeFabric, publishing: Publishing) -> None:
        self._fabric, self._publishing = fabric, publishing

    def apply(self, plan: NodePlan, node: NodeFacts) -> StepResult:
        binder = plan.primary.binder
        found = self._publishing.faults() | self._fabric.faults()
        if binder != "none":
            for notice in reversed(vfio_rules.refusals(node.host, node.inventory, node.for_vms)):
                found[notice.address or ""] = Fault(notice.reason, notice.message)
        faults = {address: found[address] for address in node.taken if address in found}
        closed = _unexplained(node, faults) if binder == "agent" else []
        ruled_out = faults | {address: Fault(Reason.NOT_USABLE, f"{address} {_ADVICE}") for address in closed}

        fine = Reason.VALIDATED if plan.fabric else Reason.FABRIC_MANAGER_NOT_NEEDED
        result = StepResult((Reason.USABLE if binder == "agent" else fine).outcome(), ruled_out, goes_on=True)
        new = {a: fault for a, fault in faults.items() if a not in node.withheld and not node.excuses(a, fault.reason)}
        if new:
            return replace(result, outcome=failure(new))
        if not (awaited := [address for address in closed if not node.excuses(address, Reason.NOT_USABLE)]):
            return result
        message = f"{listing(awaited)} {_ADVICE}"
        if plan.fabric is None:
            return replace(result, outcome=Reason.NOT_USABLE.outcome(message))
        seconds = plan.fabric.settings.vfio_timeout_seconds
        deadline = Deadline(
            "vfio", seconds, f"Waited {seconds} s (fabricManager.vfioTimeoutSeconds).", Reason.VFIO_TIMEOUT
        )
        return replace(result, outcome=Reason.WAITING_FOR_VFIO.outcome(message), deadline=deadline)


def _unexplained(node: NodeFacts, faults: Mapping[str, Fault]) -> list[str]:
    """The GPUs that are not usable, although nothing is known against them or whatever goes to a VM with them."""
    usable = {function.address for group in node.usable for function in group.functions}
    if usable.issuperset(node.for_vms):
        return []
    known = {*node.withheld, *faults}
    units = checks.units(node.inventory, node.for_vms)
    closed = (u for u in units if known.isdisjoint(f.address for f in u) and any(f.address not in usable for f in u))
    return [function.address for unit in closed for function in unit if function.is_primary]
