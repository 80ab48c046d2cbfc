"""The step that offers the usable GPUs to the kubelet, or leaves that to the pool's publisher."""

from gpu_fabric.agent.gpus.roster import Roster
from gpu_fabric.agent.step import PASSING, Deadline, NodeFacts, Step, StepResult
from gpu_fabric.agent.steps.fabric import unanswered
from gpu_fabric.api.reasons import Reason
from gpu_fabric.fabric.node import NodeFabric
from gpu_fabric.fabric.paths import CONTAINER_DRIVER_ROOT
from gpu_fabric.outcome import Outcome
from gpu_fabric.pci import Kind
from gpu_fabric.plan.node_plan import GpuGroup, NodePlan
from gpu_fabric.plan.publishers import RunBy
from gpu_fabric.publish import driver_root
from gpu_fabric.publish.node import Publishing
from gpu_fabric.publish.publisher import Usable
from gpu_fabric.text import listing

_KUBELET_SECONDS = 120
_REPLACEMENT = Deadline(
    Reason.DRA_RESTARTING, 300, "It is still there: delete it, or resume the pool if that is paused."
)


class Publish(Step):
    condition = "Published"
    undo_condition = "Withdrawn"

    def __init__(self, publishing: Publishing, fabric: NodeFabric, roster: Roster) -> None:
        self._publishing, self._fabric, self._roster = publishing, fabric, roster

    def apply(self, plan: NodePlan, node: NodeFacts) -> StepResult:
        outcome = self._serve(plan, node, accepting=True)
        if outcome.reason == Reason.WAITING_FOR_PARTITIONS:
            return unanswered(outcome, plan)
        dra = plan.primary.dra
        on_container = dra is not None and dra.driver_root == CONTAINER_DRIVER_ROOT
        if outcome.done and on_container and (stale := driver_root.check(node.host, node.inventory)):
            return StepResult(stale, goes_on=True, deadline=_REPLACEMENT)
        settled = outcome.done or outcome.reason == Reason.NOTHING_TO_OFFER
        lost = node.withheld.intersection(node.taken) | node.given_up
        if settled and lost and not self._could_start(plan.primary, node):
            message = f"No VM can start without {listing(sorted(lost))}. Mend or uncordon what it needs."
            outcome = Reason.NO_GPU_IN_SERVICE.outcome(message, outcome.warnings)
        return from_kubelet(outcome)

    def undo(self, plan: NodePlan, node: NodeFacts) -> StepResult:
        return from_kubelet(self._publishing.withdraw(self._fabric.board()))

    def pause(self, plan: NodePlan, node: NodeFacts) -> None:
        self._serve(plan, node, accepting=False)  # running pods still need their plugin

    def _serve(self, plan: NodePlan, node: NodeFacts, *, accepting: bool) -> Outcome:
        usable = node.usable if plan.primary.binder == "agent" else []
        uuids = {address: known.uuid for address, known in self._roster.gpus.items() if known.uuid}
        faulty = [a for a, fault in node.ruled_out.items() if a in node.taken and fault.reason not in PASSING]
        found = Usable(node.inventory, usable, self._fabric.board(), uuids, faulty)
        return self._publishing.serve(plan.primary, found, accepting=accepting)

    def _could_start(self, group: GpuGroup, node: NodeFacts) -> bool:
        """Whether a VM could start if no other ran."""
        if group.publisher.run_by is not RunBy.AGENT:  # it knows nothing of a cordon
            return any(gpu.address not in node.ruled_out for gpu in node.selected.gpus)
        gpus = {function.address for each in node.usable for function in each.functions if function.kind is Kind.GPU}
        if sizes := group.layout or group.partition_sizes:
            return any(len(each) in sizes and gpus.issuperset(each) for each in self._partitions())
        return bool(gpus)

    def _partitions(self) -> list[tuple[str, ...]]:
        board = self._fabric.board()
        return [p.addresses for p in (board.last_table() if board else ()) if len(p.addresses) == len(p.modules)]


def from_kubelet(outcome: Outcome) -> StepResult:
    """The result of publishing, whose waits all have the same time."""
    at_fault = outcome.reason in (Reason.WAITING_FOR_KUBELET, Reason.ASKING_KUBELET)
    where = ": check the kubelet, and that kubeletDir is its --root-dir" if at_fault else ""
    advice = f"Still so after {_KUBELET_SECONDS} s{where}."
    return StepResult(outcome, deadline=Deadline(outcome.reason, _KUBELET_SECONDS, advice))
