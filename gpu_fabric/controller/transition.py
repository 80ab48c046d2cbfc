"""One node's next step. A change goes: drain, old publisher gone, release if need be, old driver gone, serve."""

from typing import Literal, NamedTuple

from gpu_fabric.controller import marks, takeover
from gpu_fabric.controller.footprint import Footprint
from gpu_fabric.controller.node_state import PUBLISHERS, NodeState, Verdict, advice_for, is_ready
from gpu_fabric.controller.snapshot import Snapshot, Write, annotations_of, delete, is_deleting, write
from gpu_fabric.kube.api import Object
from gpu_fabric.manifests.common import labels, revision_of
from gpu_fabric.spec import names, resources
from gpu_fabric.spec.status import listing

ABANDON_SECONDS = 300

Need = Literal["drain", "release"]

AT_GATE = Verdict("waiting", "SharedDriver", "the GPU Operator restarts this driver once all of its nodes are idle")

_VERDICT_BY_PHASE: dict[str | None, Literal["progressing", "waiting", "failed"]] = {
    "Blocked": "waiting",
    "Failed": "failed",
}


class Step(NamedTuple):
    verdict: Verdict
    writes: list[Write]


class Patience:
    """How long each node has been waiting for a pod. Kept in memory: a new leader starts counting again."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._since: dict[tuple[str, ...], float] = {}
        self._asked: set[tuple[str, ...]] = set()

    def exhausted(self, now: float, *key: str) -> bool:
        self._asked.add(key)
        return now - self._since.setdefault(key, now) > self.seconds

    def end_pass(self) -> None:
        self._since = {key: self._since[key] for key in self._asked}
        self._asked = set()


class Transition:
    """`verdict` says how the node stands, and `step` what to write. `wants_slot` asks for a turn in the rollout."""

    def __init__(
        self, state: NodeState, snapshot: Snapshot, patience: Patience, *, held: bool, urgent: bool, gated: bool
    ) -> None:
        """A `held` node starts no change. On an `urgent` one a deletion is waiting. A `gated` one has a driver that
        the GPU Operator is about to restart, together with every other node that shares it."""
        self.state = state
        self.gated = gated
        self._snapshot = snapshot
        self._patience = patience
        self._held = held
        self._urgent = urgent
        self.need = None if held or state.gpu_node is None else self._need()
        self._old_agents = [] if held else state.outdated("agent")
        self.verdict = self._judge()

    @property
    def wants_slot(self) -> bool:
        return bool(self.need or self._old_agents) and self.state.reachable and not self.state.changing

    def step(self, *, admitted: bool) -> Step:
        state = self.state
        if state.gpu_node is None:
            return self._enrol()
        if self.need and self._urgent and state.unreachable_seconds(self._snapshot.now) > ABANDON_SECONDS:
            message = f"unreachable for over {ABANDON_SECONDS} s, so it is let go with its GPUs as they are"
            return Step(Verdict("progressing", "Abandoned", message), self._leave())
        if state.reachable and (admitted or state.changing) and (step := self._advance()):
            return step
        if not self._held and not self.need and state.target and not self._has(state.target, "Serve"):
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
        if driver not in (None, target.driver_daemon_set) or state.outdated("driver"):
            return "release"
        if current.offer != target.offer or publisher not in (None, target.publisher_daemon_set):
            return "drain"
        return "drain" if state.intent == "Observe" or self.gated or state.outdated("dra-driver") else None

    def _enrol(self) -> Step:
        state, target = self.state, self.state.target
        if state.owner is None:
            return Step(Verdict("progressing", "Leaving"), marks.unmark(state.node, self._snapshot))
        if self._held or target is None:
            return Step(self.verdict, [])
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
            turn = [] if state.changing else [self._gpu_node_write(spec, changing=True)]
            deletes = [delete(pod) for pod in self._old_agents if not is_deleting(pod)]
            return Step(self._replacing_agent(), turn + deletes)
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
            return self._await_pods("DriverLeaving", self._names(state.pods_of("driver")))
        return self._leaving_operator() or self._arrive()

    def _leaving_publisher(self) -> Step | None:
        state = self.state
        if state.pods_of(*PUBLISHERS) or names.PUBLISHER_LABEL in state.labels:
            return self._await_pods("PublisherLeaving", self._names(state.pods_of(*PUBLISHERS)))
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
        return self._respecify(target, "Serve", True, "Converging")

    def _leave(self) -> list[Write]:
        assert self.state.gpu_node is not None
        gone = delete(self.state.gpu_node, unchanged=True)
        return [gone] if self.state.owner else [gone, *marks.unmark(self.state.node, self._snapshot)]

    def _has(self, pool: Footprint, intent: str) -> bool:
        return self.state.gpu_node is not None and self.state.gpu_node["spec"] == {"pool": pool.data, "intent": intent}

    def _respecify(self, pool: Footprint, intent: str, changing: bool, reason: str) -> Step:
        spec = {"pool": pool.data, "intent": intent}
        return Step(Verdict("progressing", reason), [self._gpu_node_write(spec, changing)])

    def _gpu_node_write(self, spec: Object, changing: bool) -> Write:
        obj = self.state.gpu_node
        assert obj is not None
        annotations = {key: value for key, value in annotations_of(obj).items() if key != names.CHANGING_ANNOTATION}
        annotations |= {names.CHANGING_ANNOTATION: "true"} if changing else {}
        return write("replace", obj | {"metadata": obj["metadata"] | {"annotations": annotations}, "spec": spec})

    def _marks(self, intent: str, opt_out_for: Footprint | None = None) -> list[Write]:
        current = self.state.current
        if current is None:
            return []
        ready = intent == "Serve" and self.verdict.state == "ready"
        opt_out_for = opt_out_for or (current if intent == "Serve" else None)
        return marks.mark(self.state, current, intent, self._snapshot, ready=ready, opt_out_for=opt_out_for)

    def _judge(self) -> Verdict:
        state = self.state
        if not state.reachable:
            return Verdict("waiting", "Unreachable", "the Node is not Ready; mend it, or delete it from the cluster")
        if state.gpu_node is None:
            return Verdict("progressing", "Joining")
        if cause := state.why_pod_cannot_start("agent"):
            return Verdict("failed", "AgentCannotStart", cause)
        agents = [pod for pod in state.pods_of("agent") if not is_deleting(pod)]
        if state.phase is None or not any(revision_of(pod) == state.status["agentRevision"] for pod in agents):
            return self._await_start("Agent", agents)
        if state.intent == "Serve" and (cause := state.why_pod_cannot_start("driver")):
            return Verdict("failed", "DriverCannotStart", cause)
        if state.phase != "Ready":
            verdict = _VERDICT_BY_PHASE.get(state.phase, "progressing")
            return Verdict(verdict, state.status["reason"], state.status.get("message", ""))
        if state.current and state.current.publisher_daemon_set:
            if cause := state.why_pod_cannot_start(*PUBLISHERS):
                return Verdict("failed", "PublisherCannotStart", cause)
            if not any(map(is_ready, state.pods_of(*PUBLISHERS))):
                return self._await_start("Publisher", state.pods_of(*PUBLISHERS))
        return Verdict("ready", "Ready")

    def _await_start(self, who: str, pods: list[Object]) -> Verdict:
        # Keyed by what is awaited, so that a mended declaration or a new pod is given its own time.
        assert self.state.gpu_node is not None
        awaited = (who, str(self.state.gpu_node["metadata"]["generation"]), *self._names(pods))
        if not self._patience.exhausted(self._snapshot.now, self.state.name, *awaited):
            return Verdict("progressing", f"{who}Starting")
        fix = advice_for(pods[0]) if pods else "no pod was made: see the events of its DaemonSet"
        return Verdict("failed", f"{who}NotReady", f"no answer after {self._patience.seconds:.0f} s; {fix}")

    def _replacing_agent(self) -> Verdict:
        pods = self._names(self._old_agents)
        if not self._patience.exhausted(self._snapshot.now, self.state.name, "replacing", *pods):
            return Verdict("progressing", "AgentUpdating")
        return Verdict("failed", "AgentOutdated", f"pod {listing(pods)} does not stop; check the node's kubelet")

    @staticmethod
    def _names(pods: list[Object]) -> list[str]:
        return [pod["metadata"]["name"] for pod in pods]
