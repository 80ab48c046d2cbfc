"""One node's next step. A change goes: drain, old publisher gone, release if need be, old driver gone, serve."""

from typing import Literal, NamedTuple

from gpu_fabric.api.gpu_node import bare_pool
from gpu_fabric.controller import marks, takeover
from gpu_fabric.controller.footprint import Footprint, footprint
from gpu_fabric.controller.health import Patience, judge
from gpu_fabric.controller.node_state import (
    ABANDON_SECONDS,
    PUBLISHERS,
    NodeState,
    Verdict,
    failing_container,
    pod_names,
)
from gpu_fabric.controller.snapshot import Snapshot, Write, annotations_of, delete, force_delete, is_deleting, write
from gpu_fabric.kube.api import Object
from gpu_fabric.manifests.common import labels
from gpu_fabric.spec import names, resources
from gpu_fabric.text import listing

Need = Literal["drain", "release"]

AT_GATE = Verdict("waiting", "SharedDriver", "the GPU Operator restarts this driver once all of its nodes are idle")


class Step(NamedTuple):
    verdict: Verdict
    writes: list[Write]


class Transition:
    """`verdict` says how the node stands, and `step` what to write. `wants_slot` asks for a turn in the rollout."""

    def __init__(
        self, state: NodeState, snapshot: Snapshot, patience: Patience, *, gated: bool, stalled: Verdict | None
    ) -> None:
        """A `gated` node has a driver that the GPU Operator is about to restart, together with every other node that
        shares it. `stalled` says why that cannot begin yet."""
        self.state = state
        self.gated = gated
        self._snapshot = snapshot
        self._patience = patience
        self._held = stalled is not None or (state.owner is not None and state.owner.held)
        self.need = None if self._held or state.gpu_node is None else self._need()
        # A node that is leaving keeps an agent that works: the new image may be why the pool is being destroyed.
        keeps_agent = self._held or (state.owner is None and not state.why_pod_cannot_start("agent"))
        self._old_agents = [] if keeps_agent else state.outdated("agent")
        self._broken_pods = [] if self._held or self.need or state.gpu_node is None else self._outdated_broken_pods()
        self.verdict = stalled or judge(state, snapshot, patience)

    @property
    def wants_slot(self) -> bool:
        has_work = bool(self.need or self._old_agents or self._broken_pods)
        return has_work and self.state.reachable and not self.state.changing

    def step(self, *, admitted: bool) -> Step:
        state = self.state
        if state.gpu_node is None:
            return self._enrol(admitted=admitted)
        if state.owner is None and state.is_lost(self._snapshot.now):
            message = f"unreachable for over {ABANDON_SECONDS} s, so it is let go with its GPUs as they are"
            # No kubelet will confirm that its pods have gone, and they would keep the namespace from going.
            return Step(Verdict("progressing", "Abandoned", message), [*self._leave(), *map(force_delete, state.pods)])
        if state.reachable and (admitted or state.changing) and (step := self._advance()):
            return step
        # An old agent may not know the new keys, so its node keeps the spec that it has until its turn.
        waits = self._held or self.need or self._old_agents
        if not waits and state.target and not self._has(state.target, "Serve"):
            return self._respecify(state.target, "Serve", state.changing, "Updating")
        writes = self._marks(state.intent)
        if state.changing and self.verdict.state == "ready" and not self.need and not self._old_agents:
            writes.append(self._gpu_node_write(state.gpu_node["spec"], changing=False))
        return Step(self.verdict, writes)

    def _need(self) -> Need | None:
        state, current, target = self.state, self.state.current, self.state.target
        driver, publisher = state.labels.get(names.DRIVER_LABEL), state.labels.get(names.PUBLISHER_LABEL)
        untouched = state.intent == "Observe" and driver is None
        if target is None:
            return "release"
        if current is None or (current.host != target.host and not untouched):
            return "release"
        if driver not in (None, target.driver_daemon_set) or state.has_other_settings("driver"):
            return "release"
        if current.offer != target.offer or publisher not in (None, target.publisher_daemon_set):
            return "drain"
        return "drain" if state.intent == "Observe" or self.gated or state.has_other_settings("dra-driver") else None

    def _outdated_broken_pods(self) -> list[Object]:
        """A pod that cannot start serves no VM, and the new template may be what mends it."""
        return [pod for each in ("driver", "dra-driver") for pod in self.state.outdated(each) if failing_container(pod)]

    def _enrol(self, *, admitted: bool) -> Step:
        state, target = self.state, self.state.target
        if state.owner is None:
            return Step(Verdict("progressing", "Leaving"), marks.unmark(state.node, self._snapshot))
        if self._held or target is None:
            return Step(self.verdict, [])
        if self._old_agents:  # its GpuNode was deleted during an upgrade
            return Step(self._replacing_agent(), _deletes(self._old_agents)) if admitted else Step(self.verdict, [])
        foreign = (
            self.gated
            or takeover.active_operands(state.labels, target)
            or state.labels.get(names.DRIVER_LABEL) not in (None, target.driver_daemon_set)
            or state.labels.get(names.PUBLISHER_LABEL) not in (None, target.publisher_daemon_set)
        )
        spec = {"pool": target.data, "intent": "Observe" if foreign else "Serve"}
        metadata = {"name": state.name, "labels": labels("node")}
        obj = {"apiVersion": names.API_VERSION, "kind": "GpuNode", "metadata": metadata, "spec": spec}
        return Step(self.verdict, [write("create", obj)])

    def _advance(self) -> Step | None:
        """The next move of a change that has its turn; None while it can only wait."""
        state = self.state
        assert state.gpu_node is not None
        spec = state.gpu_node["spec"]
        if self._old_agents:  # first, since an old agent may not know the new keys
            return Step(self._replacing_agent(), self._take_turn() + _deletes(self._old_agents))
        if pods := self._broken_pods:
            reason = "DriverLeaving" if pods[0] in state.pods_of("driver") else "PublisherLeaving"
            return Step(self._await_pods(reason, pod_names(pods)).verdict, self._take_turn() + _deletes(pods))
        if not self.need:
            return None
        # An agent reports before it first touches its node, so one that never has leaves nothing to undo.
        placed = names.DRIVER_LABEL in state.labels or names.PUBLISHER_LABEL in state.labels
        if (not state.status and state.intent != "Observe" and not placed) or (
            state.intent == "Observe" and state.target is None and not placed
        ):
            return self._arrive()
        if state.intent == "Serve" or not state.changing:
            intent = "Drain" if state.intent == "Serve" else state.intent
            turn = [self._gpu_node_write(spec | {"intent": intent}, changing=True)]
            return Step(Verdict("progressing", "Draining"), self._marks(intent) + turn)
        if state.phase not in ("Idle", "Released"):
            return None
        if leaving := self._leaving_publisher():
            return leaving
        if self.need == "release" and state.intent != "Release":
            return Step(Verdict("progressing", "Releasing"), [self._gpu_node_write(spec | {"intent": "Release"}, True)])
        if self.need == "release" and (state.pods_of("driver") or names.DRIVER_LABEL in state.labels):
            return self._await_pods("DriverLeaving", pod_names(state.pods_of("driver")))
        return self._leaving_operator() or self._arrive()

    def _take_turn(self) -> list[Write]:
        assert self.state.gpu_node is not None
        return [] if self.state.changing else [self._gpu_node_write(self.state.gpu_node["spec"], changing=True)]

    def _leaving_publisher(self) -> Step | None:
        state = self.state
        if state.pods_of(*PUBLISHERS) or names.PUBLISHER_LABEL in state.labels:
            return self._await_pods("PublisherLeaving", pod_names(state.pods_of(*PUBLISHERS)))
        publisher = state.current.publisher if state.current and state.intent != "Observe" else None
        if publisher == "dra":
            return self._withdraw_slices()
        if (
            publisher == "nvidia-device-plugin"
            and state.node["status"]["allocatable"].get(resources.NVIDIA_GPU, "0") != "0"
        ):
            return self._await_pods("PublisherLeaving", [f"the kubelet's {resources.NVIDIA_GPU}"])
        return None

    def _leaving_operator(self) -> Step | None:
        state, target = self.state, self.state.target
        if target is None or (target is state.current and state.intent != "Observe"):
            return None
        if takeover.active_operands(state.labels, target):
            return Step(Verdict("progressing", "OperatorLeaving"), self._marks(state.intent, opt_out_for=target))
        if pods := takeover.remaining_pods(state.node, target, self._snapshot):
            return self._await_pods("OperatorLeaving", pods)
        return self._withdraw_slices() if self._snapshot.gpu_clusters else None

    def _withdraw_slices(self) -> Step | None:
        """NVIDIA's DRA driver leaves its ResourceSlices behind."""
        slices = self._snapshot.slices_of(self.state.name)
        return Step(Verdict("progressing", "PublisherLeaving"), [delete(each) for each in slices]) if slices else None

    def _await_pods(self, reason: str, pods: list[str]) -> Step:
        message = f"waiting for {listing(pods)} to go" if pods else ""
        late = self._patience.exhausted(self._snapshot.now, self.state.name, reason)
        verdict = (
            Verdict("failed", reason, f"{message}; see what keeps it")
            if late
            else Verdict("progressing", reason, message)
        )
        return Step(verdict, self._marks(self.state.intent))

    def _arrive(self) -> Step:
        if self.gated:
            return Step(AT_GATE, [])
        target = self.state.target
        if target is None:
            return Step(Verdict("progressing", "Leaving"), self._leave())
        if target.keeps_operator_driver and (pods := takeover.outdated_driver_pods(self.state.node, self._snapshot)):
            late = self._patience.exhausted(self._snapshot.now, self.state.name, "DriverRestarting")
            message = f"waiting for the GPU Operator to replace {listing(pods)}; delete that pod if it does not"
            return Step(Verdict("waiting" if late else "progressing", "DriverRestarting", message), [])
        return self._respecify(target, "Serve", True, "Converging")

    def _leave(self) -> list[Write]:
        assert self.state.gpu_node is not None
        return [delete(self.state.gpu_node, unchanged=True), *marks.unmark(self.state.node, self._snapshot)]

    def _has(self, pool: Footprint, intent: str) -> bool:
        return self.state.gpu_node is not None and self.state.gpu_node["spec"] == {"pool": pool.data, "intent": intent}

    def _respecify(self, pool: Footprint, intent: str, changing: bool, reason: str) -> Step:
        spec = {"pool": pool.data, "intent": intent}
        return Step(Verdict("progressing", reason), [self._gpu_node_write(spec, changing)])

    def _gpu_node_write(self, spec: Object, changing: bool) -> Write:
        obj = self.state.gpu_node
        assert obj is not None
        annotations = {key: value for key, value in annotations_of(obj).items() if key != names.CHANGING_ANNOTATION}
        if changing:  # only a node that offered GPUs when its change began takes up a turn
            annotations[names.CHANGING_ANNOTATION] = "paced" if self.state.takes_turn else "unpaced"
        return write("replace", obj | {"metadata": obj["metadata"] | {"annotations": annotations}, "spec": spec})

    def _marks(self, intent: str, opt_out_for: Footprint | None = None) -> list[Write]:
        current = self.state.current
        if current is None:  # a spec that this version cannot read can still be drained and released
            if intent == "Serve":
                return []
            current = footprint(bare_pool(self.state.pool_name))
        ready = intent == "Serve" and self.verdict.state == "ready"
        opt_out_for = opt_out_for or (current if intent == "Serve" else None)
        return marks.mark(self.state, current, intent, self._snapshot, ready=ready, opt_out_for=opt_out_for)

    def _replacing_agent(self) -> Verdict:
        pods = pod_names(self._old_agents)
        if not self._patience.exhausted(self._snapshot.now, self.state.name, "replacing", *pods):
            return Verdict("progressing", "AgentUpdating")
        return Verdict("failed", "AgentOutdated", f"pod {listing(pods)} does not stop; check the node's kubelet")


def _deletes(pods: list[Object]) -> list[Write]:
    return [delete(pod) for pod in pods if not is_deleting(pod)]
