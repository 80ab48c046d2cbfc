"""How a node stands, from its agent's report, our pods on it and what the cluster has been offered."""

import hashlib
from typing import Literal

from gpu_fabric.api.gpu_pool import DIGEST_LENGTH
from gpu_fabric.controller.node_state import PUBLISHERS, NodeState, Verdict, advice_for, is_ready, pod_names
from gpu_fabric.controller.snapshot import Snapshot, is_deleting
from gpu_fabric.kube.api import Object
from gpu_fabric.manifests.common import revision_of

_VERDICT_BY_PHASE: dict[str | None, Literal["progressing", "waiting", "failed"]] = {
    "Blocked": "waiting",
    "Failed": "failed",
}


def digest(*words: str) -> str:
    return hashlib.sha256("\n".join(words).encode()).hexdigest()[:DIGEST_LENGTH]


class Patience:
    """How long each node has been waiting for a pod. Kept in memory: a new leader starts counting again.

    `overdue` has, by subject, the digests of this pass's waits that are past the deadline. Those in `known_overdue`
    are past it from the start.
    """

    def __init__(self, seconds: float, known_overdue: frozenset[str] = frozenset()) -> None:
        self.seconds = seconds
        self.overdue: dict[str, list[str]] = {}
        self._known_overdue = known_overdue
        self._since: dict[tuple[str, ...], float] = {}
        self._asked: set[tuple[str, ...]] = set()

    def exhausted(self, now: float, subject: str, *awaited: str) -> bool:
        key = (subject, *awaited)
        self._asked.add(key)
        late = now - self._since.setdefault(key, now) > self.seconds
        if late and (mark := digest(*key)) not in self.overdue.setdefault(subject, []):
            self.overdue[subject].append(mark)
        return late or (bool(self._known_overdue) and digest(*key) in self._known_overdue)

    def end_pass(self) -> None:
        self._since = {key: self._since[key] for key in self._asked}
        self._asked, self.overdue = set(), {}


def judge(state: NodeState, snapshot: Snapshot, patience: Patience) -> Verdict:
    if not state.reachable:
        return Verdict("waiting", "Unreachable", "the Node is not Ready; mend it, or delete it from the cluster")
    if state.gpu_node is None:
        return Verdict("progressing", "Joining")
    generation = str(state.gpu_node["metadata"]["generation"])

    def starting(who: str, pods: list[Object], no_pod: str) -> Verdict:
        # Keyed by what is awaited, so that a mended declaration or a new pod is given its own time.
        if not patience.exhausted(snapshot.now, state.name, who, generation, *pod_names(pods)):
            return Verdict("progressing", f"{who}Starting")
        fix = advice_for(pods[0]) if pods else no_pod
        return Verdict("failed", f"{who}NotReady", f"nothing from it after {patience.seconds:.0f} s; {fix}")

    not_made = "no pod was made: see the events of its DaemonSet"
    if cause := state.why_pod_cannot_start("agent"):
        return Verdict("failed", "AgentCannotStart", cause)
    agents = [pod for pod in state.pods_of("agent") if not is_deleting(pod)]
    if state.phase is None or not any(revision_of(pod) == state.status["agentRevision"] for pod in agents):
        return starting("Agent", agents, not_made)
    if state.intent == "Serve" and (cause := state.why_pod_cannot_start("driver")):
        return Verdict("failed", "DriverCannotStart", cause)
    if state.phase != "Ready":
        verdict = _VERDICT_BY_PHASE.get(state.phase, "progressing")
        return Verdict(verdict, state.status["reason"], state.status.get("message", ""))
    publishers = state.pods_of(*PUBLISHERS)
    if cause := state.why_pod_cannot_start(*PUBLISHERS):
        return Verdict("failed", "PublisherCannotStart", cause)
    if state.current and state.current.publisher_daemon_set and not any(map(is_ready, publishers)):
        return starting("Publisher", publishers, not_made)
    if not _is_published(state, snapshot):
        return starting("Publisher", publishers, "check that the node booted with the pool's node image settings")
    return Verdict("ready", "Ready")


def _is_published(state: NodeState, snapshot: Snapshot) -> bool:
    """The agent reads its own offer back. Anyone else's shows only in the cluster."""
    publisher = state.current.publisher if state.current else "none"
    if publisher in ("dra", "host-dra"):
        return bool(snapshot.slices_of(state.name))
    return state.has_nvidia_resources or publisher in ("device-plugin", "none")
