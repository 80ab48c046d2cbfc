"""The step that chooses the containers' GPUs, and holds back each GPU that cannot change sides yet."""

from collections.abc import Collection
from dataclasses import replace

from gpu_fabric import pci, store
from gpu_fabric.agent.gpus.roster import Roster
from gpu_fabric.agent.step import Deadline, NodeFacts, Step, StepResult, failure
from gpu_fabric.agent.steps.publish import from_kubelet
from gpu_fabric.api.reasons import Reason
from gpu_fabric.fabric.node import NodeFabric
from gpu_fabric.outcome import Fault, Outcome
from gpu_fabric.pci import checks
from gpu_fabric.plan.node_plan import NodePlan
from gpu_fabric.publish import stock
from gpu_fabric.publish.containers import choice
from gpu_fabric.publish.errors import KubeletError, RecordError
from gpu_fabric.publish.node import Publishing
from gpu_fabric.text import listing

RETRY_SECONDS = 600
_PLUGIN_STOP = Deadline(
    Reason.STOPPING_PLUGIN, 300, "The controller takes that pod away: see that it runs, and check the kubelet."
)
# What it costs to give a GPU to containers. Each outweighs any number of the next.
_OUT_OF_SERVICE, _IN_USE, _ON_NVIDIA = 10_000, 100, -1


class ChooseShare(Step):
    """The choice is stored, so that it changes only with `containerGpus`."""

    condition = "ShareChosen"
    needs_share = True

    def __init__(self, publishing: Publishing, fabric: NodeFabric) -> None:
        self._publishing, self._share, self._fabric = publishing, publishing.share, fabric

    def apply(self, plan: NodePlan, node: NodeFacts) -> StepResult:
        count, share, groups = plan.container_gpus, self._share.gpus, _groups(node)
        if count and node.inventory.nvswitches and plan.primary.fabric_mode != "shared-nvswitch":
            message = "This node has NVSwitches, so containerGpus needs fabricManager.mode shared-nvswitch."
            return _refused(message, node)
        if len(share) == count and share <= {*node.taken, *node.given_up} and choice.is_whole(share, groups):
            return StepResult(_chosen(share))
        possible = self._possible(plan, node, groups)
        if count not in possible:
            rule = "one partition, " if plan.primary.fabric_mode == "shared-nvswitch" else ""
            return _refused(
                f"containerGpus is {count}, but the containers' share must be {rule}whole IOMMU groups, and leave a "
                f"GPU for VMs. On this node it can be {', '.join(map(str, sorted(possible)))}.",
                node,
            )
        try:
            self._share.choose(possible[count])
        except RecordError as error:
            return StepResult(stock.unrecordable(error, ()))
        except store.StoreError as error:
            return StepResult(gate_failure(error))
        return StepResult(_chosen(possible[count]), moved=True)

    def _possible(self, plan: NodePlan, node: NodeFacts, groups: list[choice.Gpus]) -> dict[int, choice.Gpus]:
        held = {*self._publishing.held(), *self._publishing.holders(), *self._share.opened(node.taken)}

        def cost(address: str) -> int:
            on_nvidia = node.inventory.functions[address].driver == "nvidia"
            in_use = (-_IN_USE if on_nvidia else _IN_USE) * (address in held)
            return _OUT_OF_SERVICE * (address in node.withheld) + in_use + _ON_NVIDIA * on_nvidia

        if plan.primary.fabric_mode != "shared-nvswitch":
            return choice.by_groups(groups, cost)
        board = self._fabric.board()
        table = [each for each in (board.last_table() if board else ()) if len(each.addresses) == len(each.modules)]
        return choice.by_partitions(groups, (frozenset(each.addresses) for each in table), cost)


class ChangeSides(Step):
    """It moves nothing itself. `Bind` leaves where they are the GPUs that this step rules out."""

    condition = "SidesSettled"
    needs_share = True

    def __init__(self, publishing: Publishing, roster: Roster) -> None:
        self._share, self._roster = publishing.share, roster
        self._retry_at = 0.0
        self._tried: set[str] = set()  # let go to vfio, and not seen there since

    def apply(self, plan: NodePlan, node: NodeFacts) -> StepResult:
        sound = [gpu for gpu in node.selected.gpus if gpu.address not in node.ruled_out]
        arriving = {gpu.address for gpu in sound if gpu.address in node.for_containers and gpu.driver != "nvidia"}
        strays = (gpu.address for gpu in node.selected.gpus if gpu.driver == "nvidia")
        leaving = {
            a for a in strays if a not in node.for_containers and self._roster.gpus[a].symptoms.silent_since is None
        }
        self._tried &= leaving
        stuck: dict[str, Fault] = {}
        # After a reboot, a GPU of a new share can be on nvidia although a VM's pod still has it.
        arriving |= {address for address in node.for_containers if self._share.vms_on([address])}
        for_vms = self._wait_for_vms(arriving)
        try:
            stuck = self._stuck(node)
            leaving -= stuck.keys()
            # VMs are awaited first, so that containers go on being served for as long as possible.
            wait = for_vms if for_vms and self._share.gate.is_open else self._wait_for_containers(node, leaving)
        except KubeletError as error:
            wait = from_kubelet(stock.waiting_for_kubelet(error))
        except (OSError, store.StoreError) as error:
            wait = StepResult(gate_failure(error))
        old_share = (self._share.partition - node.for_containers) & set(node.taken)
        waiting = arriving | leaving | old_share if wait else arriving if for_vms else set()
        held_back = {a: Fault(Reason.CHANGING_SIDES, f"{a} is about to change sides.") for a in waiting}
        new = {address: fault for address, fault in stuck.items() if not node.excuses(address, fault.reason)}
        result = wait or for_vms or StepResult(failure(new) if new else Reason.SIDES_SETTLED.outcome())
        let_go = frozenset() if wait else frozenset(leaving)
        self._tried |= let_go
        return replace(result, ruled_out=held_back | stuck, goes_on=True, leaving=let_go)

    def _stuck(self, node: NodeFacts) -> dict[str, Fault]:
        """The GPUs that failed to leave `nvidia`. A new try stops the plugin, so it is seldom made."""
        now, known = node.host.clock.monotonic(), {address: self._roster.gpus[address] for address in self._tried}
        stuck = {
            address: Fault(gpu.reason, gpu.message or "")
            for address, gpu in known.items()
            if gpu.state == "faulty" and gpu.reason
        }
        if not self._share.gate.is_open:
            self._retry_at = now + RETRY_SECONDS
            return {}
        return stuck if stuck and (now < self._retry_at or self._share.containers_on(stuck)) else {}

    def _wait_for_vms(self, arriving: Collection[str]) -> StepResult | None:
        if vms := self._share.vms_on(arriving):
            return _awaiting(vms, arriving, "containers")
        if self._share.may_go_to_vms(arriving):
            return StepResult(Reason.LEAVING_THE_OFFER.outcome(f"{listing(sorted(arriving))} will go to containers."))
        return None

    def _wait_for_containers(self, node: NodeFacts, leaving: Collection[str]) -> StepResult | None:
        """Stop the plugin if GPUs leave it, and give up the old partition once its containers have ended."""
        share = self._share
        old_partition = share.partition if share.partition != node.for_containers else frozenset()
        if (leaving or old_partition or share.gate.is_closing) and (pods := share.stop_plugin()):
            return stopping_plugin(pods)
        # The containers that stay would lose their links with the old partition.
        cleared = old_partition.union(leaving)
        if cleared and (containers := share.containers_on(cleared)):
            return _awaiting(containers, cleared, "another partition" if old_partition else "VMs")
        if old_partition:
            share.release_partition()
        share.gate.finish_closing()
        return None


def stopping_plugin(pods: Collection[str]) -> StepResult:
    message = f"Waiting for {listing(pods)} to go, since NVIDIA's plugin finds its GPUs only as it starts."
    return StepResult(Reason.STOPPING_PLUGIN.outcome(message), deadline=_PLUGIN_STOP)


def gate_failure(error: Exception) -> Outcome:
    return Reason.GATE_NOT_WRITABLE.outcome(f"NVIDIA's device plugin cannot be let in or kept out: {error}")


def _groups(node: NodeFacts) -> list[choice.Gpus]:
    units = checks.units(node.inventory, node.selected.addresses)
    return [gpus for unit in units if (gpus := frozenset(f.address for f in unit if f.kind is pci.Kind.GPU))]


def _chosen(share: choice.Gpus) -> Outcome:
    return Reason.SHARE_CHOSEN.outcome(f"Containers get {', '.join(sorted(share)) or 'no GPU'}.")


def _refused(message: str, node: NodeFacts) -> StepResult:
    """A node that serves keeps the split that it has. On a new one nothing is moved."""
    serves = bool(node.for_containers) or any(gpu.on_vfio or gpu.address in node.excused for gpu in node.selected.gpus)
    return StepResult(Reason.SPLIT_IMPOSSIBLE.outcome(message), goes_on=serves)


def _awaiting(workloads: Collection[str], gpus: Collection[str], side: str) -> StepResult:
    message = (
        f"waiting for {listing(workloads)} to end, so that {listing(sorted(gpus))} can go to {side}; "
        "nothing is evicted, so stop them when it suits"
    )
    return StepResult(Reason.CHANGING_SIDES.outcome(message), workloads=tuple(workloads))
