"""What a pod asks of the pools, and which of them could give it."""

import difflib
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from gpu_fabric.insight import scheduling
from gpu_fabric.insight.explanation import Explanation
from gpu_fabric.insight.fields import listed
from gpu_fabric.insight.judgement import Judgement
from gpu_fabric.insight.overview import Cluster
from gpu_fabric.kube.api import Object
from gpu_fabric.manifests.publishers.dra_classes import standard_classes
from gpu_fabric.spec import PoolSpec, names, resources, roles
from gpu_fabric.text import listing

_STANDARD_CLASSES = {obj["metadata"]["name"] for obj in standard_classes().values()}
_PARTITION_ATTRIBUTE = f"{resources.DRA_DRIVER}/partition"


@dataclass(frozen=True)
class Demand:
    """Counts by extended resource and by DeviceClass. `partition` says that the GPUs must be those of one, and
    `whole_node` that it wants all that a node has. `allocated_on` is the node of GPUs that a claim has already."""

    resources: Counter[str]
    classes: Counter[str]
    gpus: int
    partition: bool
    whole_node: bool
    allocated_on: str | None

    @property
    def names(self) -> set[str]:
        return {*self.resources, *self.classes}

    def __str__(self) -> str:
        counts = {**self.resources, **(dict.fromkeys(self.classes, "all") if self.whole_node else self.classes)}
        return ", ".join(f"{name}: {count}" for name, count in sorted(counts.items())) or "the GPUs of its claim"


def on_offer(pool: PoolSpec, device_classes: Collection[str]) -> list[str]:
    """The extended resources and DeviceClasses by which the pool's GPUs are asked for.

    NVIDIA's standard classes reach every DRA pool, but only if they are among the cluster's `device_classes`.
    """
    publisher = roles.publisher(pool)
    if publisher in ("dra", "host-dra"):
        return [resources.device_class(pool), *sorted(_STANDARD_CLASSES.intersection(device_classes))]
    if publisher in ("nvidia-device-plugin", "host-device-plugin"):
        return [resources.NVIDIA_GPU]
    return resources.resources(pool).all()


def claim_names(pod: Object) -> Iterator[tuple[str, str | None]]:
    """Each claim as the pod's spec names it, and its ResourceClaim's name once there is one."""
    made = {each["name"]: each.get("resourceClaimName") for each in listed(pod, "status", "resourceClaimStatuses")}
    for each in listed(pod, "spec", "resourceClaims"):
        if own := each.get("resourceClaimName"):
            yield f"ResourceClaim {own}", own
        elif made.get(each["name"], "pending"):  # an entry with no name means that none is needed
            yield f"ResourceClaimTemplate {each['resourceClaimTemplateName']}", made.get(each["name"])


def demand_of(pod: Object, claims: list[Object], cluster: Cluster, judgement: Judgement) -> Demand:
    """Other people's resources and classes are left out, unless they look like a slip for one of ours."""
    specs = _specs(judgement)
    known = {name for spec in specs for name in _in_any_mode(spec)} | {resources.NVIDIA_GPU, *_STANDARD_CLASSES}

    def ours(name: str) -> bool:
        return name in known or names.GROUP in name or bool(_slip(name, known))

    asked = Counter({name: count for name, count in scheduling.extended_requests(pod).items() if ours(name)})
    pending = [claim for claim in claims if not claim.get("status", {}).get("allocation")]
    requests = [
        least
        for claim in pending
        for request in listed(claim, "spec", "devices", "requests")
        if ours((least := request.get("exactly") or request["firstAvailable"][-1])["deviceClassName"])
    ]
    classes = sum((Counter({each["deviceClassName"]: each.get("count", 1)}) for each in requests), Counter[str]())
    exclusive = [each for each in requests if not each.get("adminAccess")]
    # With selectors of its own, which are not judged, "all" may be as few as one.
    whole_node = any(each.get("allocationMode") == "All" and not each.get("selectors") for each in exclusive)
    constraints = (each for claim in pending for each in listed(claim, "spec", "devices", "constraints"))
    partition = any(each.get("matchAttribute", "").startswith(_PARTITION_ATTRIBUTE) for each in constraints)
    reserved = [resources.reserved(spec) for spec in specs]
    partition |= any(name in asked for each in reserved for name in each.partitions.values())
    others = {name for each in reserved for name in (each.counter, each.nvswitches, each.audio)}
    gpus = sum(count for name, count in asked.items() if name not in others)
    gpus += sum(each.get("count", 1) for each in exclusive)
    return Demand(asked, classes, gpus, partition, whole_node, _allocated_on(claims, cluster))


def _allocated_on(claims: list[Object], cluster: Cluster) -> str | None:
    """NVIDIA's driver names each pool of devices after its node, which serves once the slices have gone."""
    nodes = {each["spec"]["pool"]["name"]: each["spec"].get("nodeName") for each in cluster.slices.values()}
    results = (each for claim in claims for each in listed(claim, "status", "allocation", "devices", "results"))
    return next((nodes.get(r["pool"]) or r["pool"] for r in results if r["driver"] == resources.DRA_DRIVER), None)


def why_no_pool(demand: Demand, cluster: Cluster, judgement: Judgement) -> Explanation:
    """For a demand that no one pool meets."""
    specs, classes = _specs(judgement), cluster.device_classes
    offered = {name for spec in specs for name in on_offer(spec, classes)}
    for name in sorted(demand.names - offered):
        if name in _STANDARD_CLASSES and (own := sorted(offered.intersection(map(resources.device_class, specs)))):
            fix = f"ask for one of {listing(own)}, or set dra.standardDeviceClasses in one pool"
            return Explanation("failed", "NotOffered", f"there is no DeviceClass {name}; {fix}")
        if owner := next((spec for spec in specs if name in _in_any_mode(spec)), None):
            own = on_offer(owner, classes)
            instead = f"ask for one of {listing(own)}" if own else "turn a publisher on"
            now = f"its mode is {roles.fabric_mode(owner)} and its publisher {roles.publisher(owner)}"
            return Explanation("failed", "NotOffered", f"pool {owner.name} does not offer {name}, as {now}; {instead}")
        sizes = sorted(
            each for each in offered if "-x" in name and each.rpartition("-x")[0] == name.rpartition("-x")[0]
        )
        if sizes:
            message = f"there is no partition of that size; ask for one of {listing(sizes)}"
            return Explanation("failed", "UnknownResource", f"no pool offers {name}: {message}")
        close = _slip(name, offered)
        fix = f"did you mean {close}?" if close else f"ask for one of {listing(sorted(offered))}"
        return Explanation("failed", "UnknownResource", f"no pool offers {name}; {fix if offered else 'declare one'}")
    return Explanation("failed", "MixedPools", f"no one pool offers all of {demand}; ask for one pool's resources only")


def _specs(judgement: Judgement) -> list[PoolSpec]:
    """The pools as they are declared, and as nodes still have them."""
    wanted = (pool.footprint for pool in judgement.pools.values())
    held = (node.current for node, _ in judgement.members.values())
    return [each.spec for each in dict.fromkeys((*wanted, *held)) if each]


def _in_any_mode(pool: PoolSpec) -> list[str]:
    return [*resources.reserved(pool).all(), resources.base_name(pool), resources.device_class(pool)]


def _slip(name: str, known: set[str]) -> str | None:
    return next(iter(difflib.get_close_matches(name, sorted(known), n=1, cutoff=0.9)), None)
