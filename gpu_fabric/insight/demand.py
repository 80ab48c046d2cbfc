"""What a pod asks of the pools, and which of them could give it."""

import difflib
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from gpu_fabric.api import scheduling
from gpu_fabric.api.reasons import Reason
from gpu_fabric.api.views.base import View
from gpu_fabric.api.views.dra import ClaimView
from gpu_fabric.api.views.tenant_pod import TenantPodView
from gpu_fabric.controller.evaluation import Evaluation
from gpu_fabric.controller.resolved import ResolvedPool
from gpu_fabric.insight.cluster import GPU_DRIVERS, Cluster
from gpu_fabric.insight.explanation import Explanation
from gpu_fabric.manifests.publishers.dra_classes import standard_classes
from gpu_fabric.plan.node_plan import GpuGroup
from gpu_fabric.plan.publishers import RunBy
from gpu_fabric.spec import names, own_dra, resources
from gpu_fabric.text import listing

_STANDARD_CLASSES = {View.of(obj).name for obj in standard_classes().values()}
_PARTITION_ATTRIBUTES = tuple(f"{driver}/partition" for driver in GPU_DRIVERS)
_BESIDE_GPUS: tuple[own_dra.DeviceType, ...] = ("nvswitch", "audio")


@dataclass(frozen=True)
class Demand:
    """What one pod asks of our pools."""

    resources: Counter[str]  # by extended resource
    classes: Counter[str]  # by DeviceClass
    gpus: int
    partition: bool  # the GPUs must be those of one partition
    whole_node: bool  # it asks for all that a node has
    allocated_on: str | None  # the node of the GPUs that one of its claims has already

    @property
    def names(self) -> set[str]:
        return {*self.resources, *self.classes}

    def __str__(self) -> str:
        counts = {**self.resources, **(dict.fromkeys(self.classes, "all") if self.whole_node else self.classes)}
        return ", ".join(f"{name}: {count}" for name, count in sorted(counts.items())) or "the GPUs of its claim"


def on_offer(pool: ResolvedPool, device_classes: Collection[str]) -> list[str]:
    """The extended resources and DeviceClasses by which the pool's GPUs are asked for.

    NVIDIA's standard classes reach every pool of its DRA driver, if they are among the cluster's `device_classes`.
    """
    return [name for group in pool.plan.groups for name in _of_group(group, device_classes)]


def _of_group(group: GpuGroup, device_classes: Collection[str]) -> list[str]:
    if group.device_class and group.publisher.run_by is RunBy.AGENT:
        beside = (own_dra.class_beside(group.device_class, each) for each in _BESIDE_GPUS)
        return [group.device_class, *(name for name in beside if name in device_classes)]
    if group.device_class:
        return [group.device_class, *sorted(_STANDARD_CLASSES.intersection(device_classes))]
    return [group.publisher.fixed_resource] if group.publisher.fixed_resource else group.resources.all()


def demand_of(pod: TenantPodView, claims: list[ClaimView], cluster: Cluster, evaluation: Evaluation) -> Demand:
    """A pod's demand. Other people's resources and classes are left out, unless they look like a slip for ours."""
    pools = _pools(evaluation)
    known = {name for pool in pools for name in _in_any_mode(pool)} | {resources.NVIDIA_GPU, *_STANDARD_CLASSES}

    def ours(name: str) -> bool:
        return name in known or names.GROUP in name or bool(_slip(name, known))

    asked = Counter({name: count for name, count in scheduling.extended_requests(pod).items() if ours(name)})
    pending = [claim for claim in claims if not claim.allocated]
    requests = [request for claim in pending for request in claim.requests if ours(request.device_class)]
    classes = sum((Counter({each.device_class: each.devices}) for each in requests), Counter[str]())
    beside = {own_dra.class_of(pool.spec, each) for pool in pools for each in _BESIDE_GPUS}
    exclusive = [each for each in requests if not each.admin_access and each.device_class not in beside]
    # With selectors of its own, which are not evaluated, "all" may be as few as one.
    whole_node = any(each.takes_all and not each.has_selectors for each in exclusive)
    partition = any(name.startswith(_PARTITION_ATTRIBUTES) for claim in pending for name in claim.matched_attributes)
    reserved = [resources.reserved(pool.spec) for pool in pools]
    partition |= any(name in asked for each in reserved for name in each.partitions.values())
    others = {name for each in reserved for name in (each.counter, each.nvswitches, each.audio)}
    gpus = sum(count for name, count in asked.items() if name not in others) + sum(each.devices for each in exclusive)
    return Demand(asked, classes, gpus, partition, whole_node, _allocated_on(claims, cluster))


def _allocated_on(claims: list[ClaimView], cluster: Cluster) -> str | None:
    """The node of the claims' GPUs. Without a slice that is their pool's name, as both drivers name it so."""
    nodes = {each.pool: each.node for each in cluster.snapshot.slices.values()}
    devices = (each for claim in claims for each in claim.devices if each.driver in GPU_DRIVERS)
    return next((nodes.get(each.pool) or each.pool for each in devices), None)


def why_no_pool(demand: Demand, cluster: Cluster, evaluation: Evaluation) -> Explanation:
    """Why no one pool meets a demand."""
    pools, classes = _pools(evaluation), cluster.device_classes
    offered = {name for pool in pools for name in on_offer(pool, classes)}
    own_classes = sorted({name for pool in pools if (name := pool.plan.primary.device_class)})
    by_nvidia = any(pool.plan.primary.device_class and pool.publisher.run_by is not RunBy.AGENT for pool in pools)
    for name in sorted(demand.names - offered):
        if name in _STANDARD_CLASSES and own_classes:
            fix = f"ask for one of {listing(own_classes)}{', or set dra.standardDeviceClasses in one pool' * by_nvidia}"
            return Explanation("failed", Reason.NOT_OFFERED, f"there is no DeviceClass {name}; {fix}")
        if owner := next((pool for pool in pools if name in _in_any_mode(pool)), None):
            own = on_offer(owner, classes)
            instead = f"ask for one of {listing(own)}" if own else "turn a publisher on"
            now = f"its mode is {owner.plan.primary.fabric_mode} and its publisher {owner.publisher.name}"
            message = f"pool {owner.spec.name} does not offer {name}, as {now}; {instead}"
            return Explanation("failed", Reason.NOT_OFFERED, message)
        sizes = sorted(
            each for each in offered if "-x" in name and each.rpartition("-x")[0] == name.rpartition("-x")[0]
        )
        if sizes:
            message = f"there is no partition of that size; ask for one of {listing(sizes)}"
            return Explanation("failed", Reason.UNKNOWN_RESOURCE, f"no pool offers {name}: {message}")
        close = _slip(name, offered)
        fix = f"did you mean {close}?" if close else f"ask for one of {listing(sorted(offered))}"
        return Explanation(
            "failed", Reason.UNKNOWN_RESOURCE, f"no pool offers {name}; {fix if offered else 'declare one'}"
        )
    return Explanation(
        "failed", Reason.MIXED_POOLS, f"no one pool offers all of {demand}; ask for one pool's resources only"
    )


def _pools(evaluation: Evaluation) -> list[ResolvedPool]:
    """The pools as they are declared, and as nodes still have them."""
    declared = (pool.resolved for pool in evaluation.pools.values())
    stored = (node.current for node in evaluation.nodes.values())
    return [each for each in dict.fromkeys((*declared, *stored)) if each]


def _in_any_mode(pool: ResolvedPool) -> list[str]:
    classes = [resources.device_class(pool.spec), *(own_dra.class_of(pool.spec, each) for each in _BESIDE_GPUS)]
    return [*resources.reserved(pool.spec).all(), resources.base_name(pool.spec), *classes]


def _slip(name: str, known: set[str]) -> str | None:
    return next(iter(difflib.get_close_matches(name, sorted(known), n=1, cutoff=0.9)), None)
