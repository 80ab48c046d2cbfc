"""The step that lets NVIDIA's device plugin start, once it would find the containers' GPUs and no others."""

from dataclasses import replace

from gpu_fabric import store
from gpu_fabric.agent.step import NodeFacts, Step, StepResult
from gpu_fabric.agent.steps.fabric import unanswered
from gpu_fabric.agent.steps.publish import from_kubelet
from gpu_fabric.agent.steps.split import gate_failure, stopping_plugin
from gpu_fabric.api.reasons import Reason
from gpu_fabric.fabric.node import NodeFabric
from gpu_fabric.plan.node_plan import NodePlan
from gpu_fabric.publish import stock
from gpu_fabric.publish.errors import KubeletError
from gpu_fabric.publish.node import Publishing
from gpu_fabric.text import listing


class ServeContainers(Step):
    """Whatever keeps containers waiting, VMs are still offered their GPUs."""

    condition = "ContainersServed"
    undo_condition = "ContainersWithdrawn"
    needs_share = True

    def __init__(self, publishing: Publishing, fabric: NodeFabric) -> None:
        self._share, self._fabric = publishing.share, fabric

    def apply(self, plan: NodePlan, node: NodeFacts) -> StepResult:
        return replace(self._guarded(plan, node, serve=True), goes_on=True)

    def undo(self, plan: NodePlan, node: NodeFacts) -> StepResult:
        return self._guarded(plan, node, serve=False)

    def _guarded(self, plan: NodePlan, node: NodeFacts, *, serve: bool) -> StepResult:
        try:
            return self._serve(plan, node) if serve else self._stopping() or from_kubelet(self._share.dissolve())
        except KubeletError as error:
            return from_kubelet(stock.waiting_for_kubelet(error))
        except (OSError, store.StoreError) as error:
            return StepResult(gate_failure(error))

    def _serve(self, plan: NodePlan, node: NodeFacts) -> StepResult:
        share, wanted = self._share, node.for_containers
        on_nvidia = {gpu.address for gpu in node.inventory.gpus if gpu.driver == "nvidia"}
        sound = frozenset(wanted & on_nvidia - node.ruled_out.keys())
        strays = on_nvidia.intersection(node.taken) - wanted
        # A faulty GPU that cannot leave `nvidia` must not cost the containers theirs.
        unbound = [a for a in strays if a not in node.ruled_out or node.ruled_out[a].reason == Reason.IN_USE]
        held_back = any(fault.reason == Reason.CHANGING_SIDES for fault in node.ruled_out.values())
        if unbound or held_back or share.gate.is_closing:
            return StepResult(Reason.CONTAINERS_WAIT.outcome("GPUs have yet to change sides."))
        partitioned = plan.primary.fabric_mode == "shared-nvswitch"
        if not sound or (partitioned and (sound != wanted or share.partition_has_failed())):
            return self._stopping() or _out_of_service(wanted)
        if partitioned and not share.keep_partition(self._fabric.board()):
            message = f"Waiting for Fabric Manager to activate the partition of {', '.join(sorted(wanted))}."
            return unanswered(Reason.WAITING_FOR_PARTITIONS.outcome(message), plan)
        if not sound <= share.gate.gpus():
            if stopping := self._stopping():
                return stopping
            share.gate.open(sound)
        message = f"NVIDIA's device plugin may offer {', '.join(sorted(sound))}."
        return StepResult(Reason.CONTAINERS_SERVED.outcome(message, _unselected(on_nvidia.difference(node.taken))))

    def _stopping(self) -> StepResult | None:
        if pods := self._share.stop_plugin():
            return stopping_plugin(pods)
        self._share.gate.finish_closing()
        return None


def _out_of_service(wanted: frozenset[str]) -> StepResult:
    if not wanted:
        return StepResult(Reason.WITHDRAWN.outcome())
    message = f"Containers are offered nothing until {listing(sorted(wanted))} can serve again."
    return StepResult(Reason.CONTAINERS_UNSERVED.outcome(message, (f"{Reason.CONTAINERS_UNSERVED}: {message}",)))


def _unselected(gpus: set[str]) -> tuple[str, ...]:
    message = f"NVIDIA's device plugin also offers {listing(sorted(gpus))}, which the pool does not take."
    return (f"{message} It cannot be kept from a GPU that is on nvidia.",) if gpus else ()
