"""One node's writes for this pass."""

from collections.abc import Iterable
from typing import NamedTuple, assert_never

from gpu_fabric.api.gpu_node import Intent, bare_pool
from gpu_fabric.api.reasons import Reason
from gpu_fabric.api.status import NodeStatus, Note
from gpu_fabric.api.views.gpu_node import GpuNodeView
from gpu_fabric.api.views.pods import PodView
from gpu_fabric.controller.integrations.gpu_operator import restarts
from gpu_fabric.controller.planning import gpu_notes, labels_and_taints, letting_go
from gpu_fabric.controller.planning.deadlines import Deadlines
from gpu_fabric.controller.planning.faults import Faults
from gpu_fabric.controller.planning.health import node_status
from gpu_fabric.controller.planning.node_state import PUBLISHER_COMPONENTS, NodeState
from gpu_fabric.controller.planning.stages import PendingChange, Stage
from gpu_fabric.controller.resolved import ResolvedPool, resolve_stored
from gpu_fabric.controller.snapshot import Snapshot
from gpu_fabric.controller.writes import Write, delete, force_delete, write
from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import Object
from gpu_fabric.manifests.common import labels
from gpu_fabric.spec import names, resources
from gpu_fabric.text import listing


class Decision(NamedTuple):
    """What to write for one node, and how it stands once that is done."""

    status: NodeStatus
    writes: list[Write]


class Transition:
    """One node's way to its pool's plan. The rollout reads `status` and `needs_turn`, and then calls `decide`."""

    def __init__(
        self,
        state: NodeState,
        snapshot: Snapshot,
        deadlines: Deadlines,
        driver_restarts: restarts.DriverRestarts,
        faults: Faults,
        *,
        lost: bool,
    ) -> None:
        self.state = state
        self._lost = lost
        self._snapshot = snapshot
        self._deadlines = deadlines
        self._faults = faults
        self.driver_restarts = state.name in driver_restarts.nodes
        stalled = driver_restarts.stalled.get(state.name)
        # Without these kinds, a node that nobody wants cannot be told from one whose objects cannot be read.
        self._blind = not {"GpuPool", "GpuNode"}.isdisjoint(snapshot.missing_kinds)
        self._frozen = self._blind or stalled is not None or (state.owner is not None and state.owner.frozen)
        assessed = faults.attempt(f"node {state.name}", self._assess, stalled)
        if isinstance(assessed, Note):  # no change is begun on it
            self._frozen = True
            assessed = self._assess(NodeStatus("failed", assessed.reason, assessed.message))
        self.change, self.status = assessed
        change = self.change
        has_work = bool(change.cost or change.old_agents or change.failed_pods or change.hands_plugin_over)
        self.needs_turn = has_work and state.reachable and not state.changing

    def decide(self, *, admitted: bool) -> Decision:
        """The node's next writes. `admitted` says that the rollout gives it a turn now."""
        decided = self._faults.attempt(f"node {self.state.name}", self._decide, admitted)
        if isinstance(decided, Note):
            return Decision(NodeStatus("failed", decided.reason, decided.message), [])
        return decided

    def _assess(self, known: NodeStatus | None) -> tuple[PendingChange, NodeStatus]:
        change = PendingChange(self.state, self._snapshot, frozen=self._frozen, driver_restarts=self.driver_restarts)
        return change, known or node_status(self.state, self._snapshot, self._deadlines)

    def _decide(self, admitted: bool) -> Decision:
        state, gpu_node = self.state, self.state.gpu_node
        if self._blind:
            return Decision(self.status, [])
        if gpu_node is None:
            return self._enrol(admitted) if state.owner else self._let_go(NodeStatus("progressing", Reason.LEAVING))
        status, writes = self._with_gpu_node(gpu_node, admitted)
        if all(each.kind != kinds.GPU_NODE for each in writes):  # or they are copied in the next pass
            writes = [*gpu_notes.update(state, gpu_node), *writes]
        if state.owner is None and status.state == "failed":
            way_out = "`kubectl delete gpunode NODE` lets the node go with its GPUs as they are"
            status = status._replace(message=". ".join(filter(None, (status.message.rstrip("."), way_out))))
        return Decision(status, writes)

    def _with_gpu_node(self, gpu_node: GpuNodeView, admitted: bool) -> Decision:
        state, desired = self.state, self.state.desired
        if state.owner is None and self._lost:
            message = f"unreachable for over {letting_go.ABANDON_SECONDS} s, so it is let go with its GPUs as they are"
            return self._let_go(NodeStatus("progressing", Reason.ABANDONED, message))
        if state.reachable and (admitted or state.changing) and (decision := self._advance(gpu_node)):
            return decision
        # An old agent may not know the new keys, so its node keeps the spec that it has until its turn.
        unfinished = self.change.cost or self.change.old_agents
        if desired and not (self._frozen or unfinished) and (gpu_node.pool, gpu_node.intent) != (desired.data, "Serve"):
            return _under_way(Reason.UPDATING, [self._respecify(gpu_node, "Serve", desired.data, state.changing)])
        writes = self._label(gpu_node.intent)
        if state.changing and (self.status.state == "ready" or state.out_of_service) and not unfinished:
            writes.append(self._respecify(gpu_node, gpu_node.intent, changing=False))
        return Decision(self.status, writes)

    def _let_go(self, status: NodeStatus) -> Decision:
        """Takes everything of ours off a node that no agent has released, once that can cut no VM's NVLink."""
        state = self.state
        if pods := letting_go.endangered_pods(state, self._snapshot):
            message = f"it is let go once {listing(pods)} can do without its driver; stop or delete what is named"
            return Decision(NodeStatus("waiting", Reason.WORKLOADS_RUNNING, message), labels_and_taints.hold(state))
        writes = [delete(state.gpu_node, unchanged=True)] if state.gpu_node else []
        writes += labels_and_taints.remove(state.node, self._snapshot, released=False)
        if state.reachable:
            return Decision(status, writes + _deletes(state.pods_of("driver")))
        # No kubelet will confirm that its pods have gone, and they would keep the namespace from going.
        return Decision(status, [*writes, *map(force_delete, state.pods)])

    def _enrol(self, admitted: bool) -> Decision:
        state, desired = self.state, self.state.desired
        if self._frozen or desired is None:
            return Decision(self.status, [])
        if old_agents := self.change.old_agents:  # its GpuNode was deleted during an upgrade
            return Decision(self._replacing_agent(), _deletes(old_agents)) if admitted else Decision(self.status, [])
        notes, annotations = gpu_notes.for_new_gpu_node(state)
        spec = {"pool": desired.data, "intent": "Observe" if self.change.may_be_in_use else "Serve"} | notes
        metadata = {"name": state.name, "labels": labels("node"), "annotations": annotations}
        obj = {"apiVersion": names.API_VERSION, "kind": "GpuNode", "metadata": metadata, "spec": spec}
        return Decision(self.status, [Write("create", kinds.GPU_NODE, state.name, obj)])

    def _advance(self, gpu_node: GpuNodeView) -> Decision | None:
        """The next move of a change that has its turn. None while it can only wait, and once it is done."""
        state, change = self.state, self.change
        match stage := change.stage():
            case Stage.REPLACING_AGENT:
                return Decision(self._replacing_agent(), self._take_turn(gpu_node) + _deletes(change.old_agents))
            case Stage.REPLACING_FAILED_PODS:
                pods = change.failed_pods
                driver = any(pod.component == "driver" for pod in pods)
                status = self._awaiting(Reason.DRIVER_LEAVING if driver else Reason.PUBLISHER_LEAVING, _names(pods))
                return Decision(status, self._take_turn(gpu_node) + _deletes(pods))
            case Stage.HANDING_PLUGIN_OVER:
                leaving = _names(state.pods_of(*PUBLISHER_COMPONENTS)) or [f"the kubelet's {resources.NVIDIA_GPU}"]
                status = self._awaiting(Reason.PUBLISHER_LEAVING, leaving)
                return Decision(status, self._take_turn(gpu_node) or self._label("Serve", hand_over=True))
            case Stage.STARTING_DRAIN:
                intent: Intent = "Drain" if gpu_node.intent == "Serve" else gpu_node.intent
                return _under_way(Reason.DRAINING, [*self._label(intent), self._respecify(gpu_node, intent)])
            case Stage.STOPPING_PUBLISHER:
                status = self._awaiting(Reason.PUBLISHER_LEAVING, _names(state.pods_of(*PUBLISHER_COMPONENTS)))
            case Stage.AWAITING_KUBELET:
                status = self._awaiting(Reason.PUBLISHER_LEAVING, [f"the kubelet's {resources.NVIDIA_GPU}"])
            case Stage.DELETING_SLICES:
                return _under_way(Reason.PUBLISHER_LEAVING, list(map(delete, self._snapshot.slices_of(state.name))))
            case Stage.STARTING_RELEASE:
                return _under_way(Reason.RELEASING, [self._respecify(gpu_node, "Release")])
            case Stage.STOPPING_DRIVER:
                status = self._awaiting(Reason.DRIVER_LEAVING, _names(state.pods_of("driver")))
            case Stage.OPTING_OUT_OF_OPERATOR:
                return _under_way(Reason.OPERATOR_LEAVING, self._label(gpu_node.intent, opt_out_for=state.desired))
            case Stage.STOPPING_OPERANDS:
                status = self._awaiting(Reason.OPERATOR_LEAVING, change.remaining_operands)
            case Stage.AWAITING_SHARED_DRIVER:
                return Decision(restarts.READY_FOR_RESTART, [])
            case Stage.LEAVING:
                unlabel = labels_and_taints.remove(state.node, self._snapshot, released=True)
                return _under_way(Reason.LEAVING, [delete(gpu_node, unchanged=True), *unlabel])
            case Stage.RESTARTING_OPERATOR_DRIVER:
                late = self._deadlines.passed(self._snapshot.monotonic, state.name, Reason.DRIVER_RESTARTING)
                return Decision(restarts.awaiting_replacement(change.outdated_operator_drivers, late=late), [])
            case Stage.STARTING_RESPLIT | Stage.STARTING_TO_SERVE:
                assert state.desired is not None  # or it would be leaving
                return _under_way(Reason.CONVERGING, [self._respecify(gpu_node, "Serve", state.desired.data)])
            case Stage.AWAITING_AGENT | Stage.DONE:
                return None
            case _:
                assert_never(stage)
        # What is awaited goes when its label does.
        return Decision(status, self._label(gpu_node.intent))

    def _awaiting(self, reason: Reason, leaving: list[str]) -> NodeStatus:
        message = f"waiting for {listing(leaving)} to go" if leaving else ""
        if self._deadlines.passed(self._snapshot.monotonic, self.state.name, reason):
            fix = "look for a finalizer or a process that has a GPU open, and check the node's kubelet"
            return NodeStatus("failed", reason, f"{message}; {fix}")
        return NodeStatus("progressing", reason, message)

    def _replacing_agent(self) -> NodeStatus:
        pods = _names(self.change.old_agents)
        if not self._deadlines.passed(self._snapshot.monotonic, self.state.name, "replacing", *pods):
            return NodeStatus("progressing", Reason.AGENT_UPDATING)
        message = f"pod {listing(pods)} does not stop; check the node's kubelet"
        return NodeStatus("failed", Reason.AGENT_OUTDATED, message)

    def _take_turn(self, gpu_node: GpuNodeView) -> list[Write]:
        return [] if self.state.changing else [self._respecify(gpu_node, gpu_node.intent)]

    def _respecify(
        self, gpu_node: GpuNodeView, intent: Intent, pool: Object | None = None, changing: bool = True
    ) -> Write:
        """The write that gives a GpuNode this intent and, if one is given, another pool."""
        annotations = {key: value for key, value in gpu_node.annotations.items() if key != names.CHANGING_ANNOTATION}
        if changing:  # only a node that offered GPUs when its change began takes up a turn
            annotations[names.CHANGING_ANNOTATION] = "paced" if self.state.takes_turn else "unpaced"
        return write(
            "replace", gpu_node, gpu_node.replacement({"pool": pool or gpu_node.pool, "intent": intent}, annotations)
        )

    def _label(
        self, intent: Intent, opt_out_for: ResolvedPool | None = None, *, hand_over: bool = False
    ) -> list[Write]:
        current = self.state.current
        if current is None:  # a spec that this release cannot read can still be drained and released
            if intent == "Serve":
                return []
            current = resolve_stored(bare_pool(self.state.pool_name))
        ready = intent == "Serve" and self.status.state == "ready"
        # The operands that a container pool keeps must let go of our driver before it can leave.
        holds_driver = current.driver_daemon_set is not None and current.plan.primary.workload == "container"
        if intent == "Serve" or (intent == "Release" and holds_driver):
            opt_out_for = opt_out_for or current
        return labels_and_taints.update(
            self.state, current, intent, self._snapshot, ready=ready, opt_out_for=opt_out_for, hand_over=hand_over
        )


def _under_way(reason: Reason, writes: list[Write]) -> Decision:
    return Decision(NodeStatus("progressing", reason), writes)


def _names(pods: Iterable[PodView]) -> list[str]:
    return [pod.name for pod in pods]


def _deletes(pods: Iterable[PodView]) -> list[Write]:
    return [delete(pod) for pod in pods if not pod.deleting]
