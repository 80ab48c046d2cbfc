"""One node as the controller sees it: its Node, its GpuNode and our pods on it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gpu_fabric.controller.footprint import Footprint
from gpu_fabric.controller.pools import Pool
from gpu_fabric.controller.snapshot import annotations_of, is_deleting
from gpu_fabric.kube import timestamps
from gpu_fabric.kube.api import Object
from gpu_fabric.manifests.common import revision_of, settings_of
from gpu_fabric.spec import names

ABANDON_SECONDS = 300
PUBLISHERS = ("dra-driver", "device-plugin")

_HOPELESS = {
    "CrashLoopBackOff",
    "CreateContainerConfigError",
    "CreateContainerError",
    "ErrImageNeverPull",
    "ImagePullBackOff",
    "InvalidImageName",
    "RunContainerError",
}


class Verdict(NamedTuple):
    state: Literal["ready", "progressing", "waiting", "failed"]
    reason: str
    message: str = ""

    def about(self, node: str) -> str:
        return f"node {node}: {self.reason}" + (f": {self.message}" if self.message else "")


@dataclass
class NodeState:
    """`owner` is the pool that should have the node, and `current` what its GpuNode holds now."""

    node: Object
    gpu_node: Object | None
    owner: Pool | None
    current: Footprint | None
    daemon_sets: Mapping[str, Object]
    pods: list[Object] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.name: str = self.node["metadata"]["name"]
        self.labels: Mapping[str, str] = self.node["metadata"].get("labels", {})
        self.status: Object = self.gpu_node.get("status", {}) if self.gpu_node else {}
        self.intent: str = self.gpu_node["spec"]["intent"] if self.gpu_node else ""
        self.pool_name: str = self.gpu_node["spec"]["pool"]["name"] if self.gpu_node else ""
        self._ready = ready_condition(self.node)

    @property
    def target(self) -> Footprint | None:
        return self.owner.footprint if self.owner else None

    @property
    def reachable(self) -> bool:
        return bool(self._ready.get("status") == "True")

    def is_lost(self, now: float) -> bool:
        """Unreachable for so long that no deletion waits for it."""
        since = self._ready.get("lastTransitionTime") or self.node["metadata"]["creationTimestamp"]
        return not self.reachable and now - timestamps.seconds_of(since) > ABANDON_SECONDS

    @property
    def phase(self) -> str | None:
        """The agent's phase, if it is about this spec and this boot."""
        if self.gpu_node is None or self.status.get("observedGeneration") != self.gpu_node["metadata"]["generation"]:
            return None
        return self.status["phase"] if self.status["bootId"] == self.node["status"]["nodeInfo"]["bootID"] else None

    @property
    def changing(self) -> bool:
        return self.gpu_node is not None and names.CHANGING_ANNOTATION in annotations_of(self.gpu_node)

    @property
    def busy(self) -> bool:
        return bool(self.status.get("workloads"))

    @property
    def refuses_spec(self) -> bool:
        """Its agent is too old for its spec. Such an agent reports no offer, yet its device plugin goes on serving."""
        return self.status.get("reason") == "SpecNotUnderstood"

    @property
    def takes_turn(self) -> bool:
        """Whether its change, under way or about to begin, counts against maxUnavailable."""
        if self.gpu_node and self.changing:
            return annotations_of(self.gpu_node)[names.CHANGING_ANNOTATION] == "paced"
        return self.offers_gpus

    @property
    def has_nvidia_resources(self) -> bool:
        allocatable = self.node["status"].get("allocatable", {})
        return any(key.startswith("nvidia.com/") and count != "0" for key, count in allocatable.items())

    @property
    def offers_gpus(self) -> bool:
        """Through anyone's publisher. A node that is to be taken over from the GPU Operator counts as one that does."""
        ours = names.PUBLISHER_LABEL in self.labels or any(self.status.get("offered", {}).values())
        if (self.intent, self.status.get("phase")) == ("Serve", "Blocked"):
            return ours  # we stand back there, so no change of ours takes anything away
        return (
            ours
            or self.intent == "Observe"
            or self.status.get("phase") == "Ready"
            or self.busy
            or self.refuses_spec
            or self.has_nvidia_resources
        )

    def pods_of(self, *components: str) -> list[Object]:
        return [pod for pod in self.pods if pod["metadata"]["labels"].get(names.COMPONENT_LABEL) in components]

    def outdated(self, component: str) -> list[Object]:
        """Pods that are older than their DaemonSet's template."""
        return [
            pod
            for pod in self.pods_of(component)
            if (daemon_set := self.daemon_sets.get(daemon_set_of(pod))) and revision_of(daemon_set) != revision_of(pod)
        ]

    def has_other_settings(self, component: str) -> bool:
        """Whether a pod was started with other settings than the pool now declares."""
        outdated = self.outdated(component)
        return any(settings_of(pod) != settings_of(self.daemon_sets[daemon_set_of(pod)]) for pod in outdated)

    def why_pod_cannot_start(self, *components: str) -> str:
        """Empty unless the kubelet has given up on a pod for now."""
        for pod in self.pods_of(*components):
            if not is_deleting(pod) and (container := failing_container(pod)):
                waiting = container["state"]["waiting"]
                ended = container.get("lastState", {}).get("terminated", {}).get("message", "")
                detail = _without_image(f"{waiting.get('message', '')} {ended[-400:]}", container)
                return f"pod {pod['metadata']['name']} is in {waiting['reason']} ({detail}); {advice_for(pod)}"
        return ""


def failing_container(pod: Object) -> Object | None:
    """The status of a container that the kubelet has given up on for now."""
    status = pod.get("status", {})
    for container in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        if container.get("state", {}).get("waiting", {}).get("reason") in _HOPELESS:
            return dict(container)
    return None


def _without_image(message: str, container: Object) -> str:
    """An image may be a Pulumi secret, and a status ends up in Pulumi's state. Pull errors repeat it inside URLs."""
    repository = re.split(r"[:@][^/]*$", container.get("image", ""))[0]
    parts = [repository] if "/" not in repository else repository.split("/", 1)
    return " ".join(
        "<image>" if repository and any(part in word for part in parts) else word for word in message.split()
    )


def daemon_set_of(pod: Object) -> str:
    return str(pod["metadata"]["labels"].get("app.kubernetes.io/name", ""))


def pod_names(pods: list[Object]) -> list[str]:
    return [pod["metadata"]["name"] for pod in pods]


def ready_condition(obj: Object) -> Object:
    """A node's or a pod's, and empty if it has none."""
    return next((each for each in obj.get("status", {}).get("conditions") or () if each["type"] == "Ready"), {})


def is_ready(pod: Object) -> bool:
    return not is_deleting(pod) and ready_condition(pod).get("status") == "True"


def advice_for(pod: Object) -> str:
    metadata = pod["metadata"]
    return f"check its image and pull secrets with `kubectl -n {metadata['namespace']} describe pod {metadata['name']}`"


def node_of(pod: Object) -> str:
    """A DaemonSet's pod names its node in its affinity before the scheduler has bound it."""
    if name := pod["spec"].get("nodeName"):
        return str(name)
    required = (
        pod["spec"].get("affinity", {}).get("nodeAffinity", {}).get("requiredDuringSchedulingIgnoredDuringExecution")
    )
    terms = required["nodeSelectorTerms"] if required else ()
    return next((str(match["values"][0]) for term in terms for match in term.get("matchFields", ())), "")
