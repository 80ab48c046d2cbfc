"""One node as the controller sees it: its Node, its GpuNode and our pods on it."""

from collections.abc import Mapping, Sequence

from gpu_fabric.api.gpu_node import Intent, Phase
from gpu_fabric.api.reasons import Reason
from gpu_fabric.api.views.gpu_node import NO_REPORT, GpuNodeView
from gpu_fabric.api.views.node import NodeView
from gpu_fabric.api.views.pods import DaemonSetView, PodView
from gpu_fabric.controller.planning.pools import Pool
from gpu_fabric.controller.resolved import ResolvedPool
from gpu_fabric.kube import timestamps
from gpu_fabric.plan.publishers import PUBLISHERS, Interface
from gpu_fabric.spec import names

ABANDON_SECONDS = 300

# Values of the component label of our pods.
PUBLISHER_COMPONENTS = tuple(each.pod_component for each in PUBLISHERS.values() if each.pod_component)
# A running workload depends on a DRA driver's pod, as on the driver's, so only the controller replaces these.
DRA_COMPONENTS = tuple(
    each.pod_component for each in PUBLISHERS.values() if each.pod_component and each.interface is Interface.DRA
)


class NodeState:
    """The facts about one node in one pass."""

    def __init__(
        self,
        node: NodeView,
        gpu_node: GpuNodeView | None,
        owner: Pool | None,
        current: ResolvedPool | None,
        daemon_sets: Mapping[str, DaemonSetView],
        pods: Sequence[PodView],
    ) -> None:
        self.node = node
        self.gpu_node = gpu_node
        self.owner = owner  # the pool that should have the node
        self.desired = owner.resolved if owner else None
        self.current = current  # what its GpuNode has now, if this release can read that
        self.pods = pods
        self._daemon_sets = daemon_sets

        self.name = node.name
        self.reachable = node.ready
        self.placed_driver = node.labels.get(names.DRIVER_LABEL)
        self.placed_publisher = node.labels.get(names.PUBLISHER_LABEL)
        self.report = gpu_node.report if gpu_node else NO_REPORT
        self.intent: Intent | None = gpu_node.intent if gpu_node else None
        self.pool_name = gpu_node.pool_name if gpu_node else ""
        self.changing = gpu_node is not None and names.CHANGING_ANNOTATION in gpu_node.annotations
        # The agent's phase counts only if it is about this spec and this boot.
        about_now = gpu_node is not None and self.report.observed_generation == gpu_node.generation
        self.phase: Phase | None = self.report.phase if about_now and self.report.boot_id == node.boot_id else None

    @property
    def pool_names(self) -> list[str]:
        """The pool that has the node, then the one that it is moving to."""
        return [name for name in dict.fromkeys((self.pool_name, self.owner.name if self.owner else "")) if name]

    def is_lost(self, now: float) -> bool:
        """Whether it has been unreachable for so long that no deletion waits for it."""
        return not self.reachable and now - timestamps.seconds_of(self.node.ready_changed) > ABANDON_SECONDS

    @property
    def busy(self) -> bool:
        return bool(self.report.workloads)

    @property
    def refuses_spec(self) -> bool:
        """Whether its agent is too old for its spec. Such an agent reports no offer, yet its plugin goes on serving."""
        return self.report.reason == Reason.SPEC_NOT_UNDERSTOOD.value

    @property
    def takes_turn(self) -> bool:
        """Whether its change, under way or about to begin, counts against maxUnavailable."""
        if self.gpu_node and self.changing:
            return self.gpu_node.annotations[names.CHANGING_ANNOTATION] == "paced"
        return self.offers_gpus

    @property
    def serves_in_part(self) -> bool:
        """Whether its agent offers some GPUs, although others have failed or are waited for."""
        return self.intent == "Serve" and self.phase in ("Failed", "Blocked") and any(self.report.offered.values())

    @property
    def offers_gpus(self) -> bool:
        """Whether a change might take GPUs off offer, whoever publishes them. In doubt it does, and so is paced."""
        ours = self.placed_publisher is not None or any(self.report.offered.values())
        if (self.intent, self.report.phase) == ("Serve", "Blocked"):
            return ours  # our plugin is paused there, so no change of ours takes anything away
        return (
            ours
            or self.intent == "Observe"  # it is to be taken over from the GPU Operator
            or self.report.phase == "Ready"
            or self.busy
            or self.refuses_spec
            # Passthrough plugins name their resources freely, so any of NVIDIA's may be a GPU.
            or any(name.startswith("nvidia.com/") and count != "0" for name, count in self.node.allocatable.items())
        )

    def pods_of(self, *components: str) -> list[PodView]:
        return [pod for pod in self.pods if pod.component in components]

    def outdated(self, *components: str) -> list[PodView]:
        """The pods that are older than their DaemonSet's template."""
        return [
            pod
            for pod in self.pods
            if pod.component in components
            and (daemon_set := self._daemon_sets.get(pod.daemon_set))
            and daemon_set.revision != pod.revision
        ]

    def has_other_settings(self, *components: str) -> bool:
        """Whether a pod was started with other settings than the pool now declares."""
        return any(pod.settings != self._daemon_sets[pod.daemon_set].settings for pod in self.outdated(*components))
