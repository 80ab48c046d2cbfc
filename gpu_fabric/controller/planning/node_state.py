"""One node as the controller sees it: its Node, its GpuNode and our pods on it."""

from collections.abc import Mapping, Sequence

from gpu_fabric.api.gpu_node import Intent, Phase
from gpu_fabric.api.reasons import Reason
from gpu_fabric.api.views.gpu_node import NO_REPORT, GpuNodeView
from gpu_fabric.api.views.node import NodeView
from gpu_fabric.api.views.pods import DaemonSetView, PodView
from gpu_fabric.controller.planning.pools import Pool
from gpu_fabric.controller.resolved import ResolvedPool
from gpu_fabric.plan.publishers import PUBLISHERS, SHARE_PLUGIN, Interface, RunBy
from gpu_fabric.spec import names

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
        contested: bool = False,
    ) -> None:
        self.node = node
        self.gpu_node = gpu_node
        self.owner = owner  # the pool that should have the node
        self.desired = owner.resolved if owner else None
        self.current = current  # what its GpuNode has now, if this release can read that
        self.pods = pods
        self.contested = contested  # a younger pool selects it too
        self._daemon_sets = daemon_sets

        self.name = node.name
        self.reachable = node.ready
        self.placed_publisher = node.labels.get(names.PUBLISHER_LABEL)
        self.report = gpu_node.report if gpu_node else NO_REPORT
        self.intent: Intent | None = gpu_node.intent if gpu_node else None
        self.pool_name = gpu_node.pool_name if gpu_node else node.labels.get(names.POOL_LABEL, "")
        self.changing = gpu_node is not None and names.CHANGING_ANNOTATION in gpu_node.annotations
        self.phase = self._phase()
        self.placed_driver = self._placed_driver()

    def _phase(self) -> Phase | None:
        """The agent's phase, if it is about this pool, intent and boot, and a Ready agent stands behind it."""
        gpu_node, report = self.gpu_node, self.report
        if gpu_node is None or report.boot_id != self.node.boot_id:
            return None
        if not gpu_node.asked_since <= (report.observed_generation or 0) <= gpu_node.generation:
            return None
        # A released node stays so without an agent.
        return report.phase if report.phase == "Released" or self.has_ready_agent else None

    def _placed_driver(self) -> str | None:
        """The driver that belongs here. Until the node is released its pod decides, since a label can be lost."""
        labelled = self.node.labels.get(names.DRIVER_LABEL)
        running = [pod.daemon_set for pod in self.pods_of("driver") if not pod.deleting]
        if not running or self.phase == "Released":
            return labelled
        own = self.current.driver_daemon_set if self.current else None
        return next(name for name in (own, labelled, min(running)) if name in running)

    @property
    def has_ready_agent(self) -> bool:
        """Whether a Ready pod of the revision that wrote the report is here."""
        return any(pod.ready and pod.revision == self.report.agent_revision for pod in self.pods_of("agent"))

    @property
    def pool_names(self) -> list[str]:
        """The pool that has the node, then the one that it is moving to."""
        return [name for name in dict.fromkeys((self.pool_name, self.owner.name if self.owner else "")) if name]

    @property
    def busy(self) -> bool:
        return bool(self.report.workloads)

    @property
    def refuses_spec(self) -> bool:
        """Whether its agent is too old for its spec. Such an agent reports no offer, yet its plugin goes on serving."""
        return self.report.reason == Reason.SPEC_NOT_UNDERSTOOD.value

    @property
    def out_of_service(self) -> bool:
        """Whether it is set up as declared, and only faulty or cordoned GPUs keep it from being ready."""
        return (self.intent, self.phase, self.report.reason) == ("Serve", "Blocked", Reason.NO_GPU_IN_SERVICE.value)

    @property
    def has_dead_driver_root(self) -> bool:
        """Whether its DRA driver still sees the files of a driver container that has ended."""
        reasons = (Reason.DRIVER_ROOT_STALE.value, Reason.DRA_RESTARTING.value)
        return self.intent == "Serve" and self.phase is not None and self.report.reason in reasons

    @property
    def has_publisher(self) -> bool:
        """Whether a publisher's pod of ours is here, or about to be."""
        return self.placed_publisher is not None or bool(self.pods_of(*PUBLISHER_COMPONENTS))

    @property
    def has_share(self) -> bool:
        """Whether a VM pool's node has GPUs for containers, or still the plugin that offered them."""
        current = self.current
        if current is None or current.publisher.run_by is not RunBy.AGENT:
            return False
        plugin = SHARE_PLUGIN.daemon_set_name(current.spec.name)
        return self.placed_publisher == plugin or (self.placed_publisher is None and self.report.share is not None)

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
        if self.out_of_service:
            return False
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
