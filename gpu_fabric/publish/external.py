"""The publisher of a pool whose GPUs someone else's pod or the host offers."""

from collections.abc import Collection

from gpu_fabric.api.reasons import Reason
from gpu_fabric.outcome import Outcome
from gpu_fabric.plan.capacity import Free
from gpu_fabric.plan.node_plan import GpuGroup
from gpu_fabric.plan.publishers import RunBy
from gpu_fabric.publish.kubelet.pod_resources import PodList
from gpu_fabric.publish.publisher import Usable


class ExternalPublisher:
    """A `NodePublisher` that only says who publishes. The controller starts, stops and reads back that one's pod."""

    def serve(self, group: GpuGroup, usable: Usable, *, accepting: bool) -> Outcome:
        if group.publisher.run_by is not RunBy.USER:
            return Reason.PUBLISHED_BY_OTHER.outcome(f"The GPUs are left to {group.publisher.title}.")
        if group.fabric_mode == "vgpu":
            return Reason.NOTHING_PUBLISHED.outcome("gpu-fabric publishes nothing in mode vgpu.")
        message = "gpu-fabric publishes nothing, because devicePlugin.enabled is false and dra.enabled is not true."
        return Reason.NOTHING_PUBLISHED.outcome(message)

    def withdraw(self) -> Outcome:
        return Reason.WITHDRAWN.outcome()

    def follow(self, pods: PodList) -> None:
        """It has no grants."""

    def offered(self) -> dict[str, int]:
        return {}

    def free(self, sizes: Collection[int], *, with_switches: bool) -> Free:
        return {}

    def close(self) -> None:
        """It runs nothing."""
