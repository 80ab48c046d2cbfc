"""What a pod asks of the pools, and which of them could give it."""

import difflib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from gpu_fabric.insight import scheduling
from gpu_fabric.insight.explanation import Explanation
from gpu_fabric.insight.judgement import Judgement
from gpu_fabric.kube.api import Object
from gpu_fabric.manifests.dra_classes import standard_classes
from gpu_fabric.spec import PoolSpec, names, resources, roles
from gpu_fabric.spec.status import listing

_STANDARD_CLASSES = {obj["metadata"]["name"] for obj in standard_classes().values()}
_PARTITION_ATTRIBUTE = f"{resources.DRA_DRIVER}/partition"


@dataclass(frozen=True)
class Demand:
    """Counts by extended resource and by DeviceClass. `partition` says that the GPUs must be those of one."""

    resources: Counter[str]
    classes: Counter[str]
    gpus: int
    partition: bool

    @property
    def names(self) -> set[str]:
        return {*self.resources, *self.classes}

    def __str__(self) -> str:
        return ", ".join(f"{name}: {count}" for name, count in sorted((self.resources + self.classes).items()))


def on_offer(pool: PoolSpec) -> list[str]:
    """The extended resources and DeviceClasses by which the pool's GPUs are asked for."""
    publisher = roles.publisher(pool)
    if publisher in ("dra", "host-dra"):
        return [resources.device_class(pool), *sorted(_STANDARD_CLASSES)]
    if publisher in ("nvidia-device-plugin", "host-device-plugin"):
        return [resources.NVIDIA_GPU]
    return resources.resources(pool).all()


def claim_names(pod: Object) -> Iterator[tuple[str, str | None]]:
    """Each claim as the pod's spec names it, and its ResourceClaim's name once there is one."""
    made = {
        each["name"]: each.get("resourceClaimName") for each in pod.get("status", {}).get("resourceClaimStatuses", ())
    }
    for each in pod["spec"].get("resourceClaims", ()):
        if own := each.get("resourceClaimName"):
            yield f"ResourceClaim {own}", own
        elif made.get(each["name"], "pending"):  # an entry with no name means that none is needed
            yield f"ResourceClaimTemplate {each['resourceClaimTemplateName']}", made.get(each["name"])


def demand_of(pod: Object, claims: list[Object], judgement: Judgement) -> Demand:
    """Other people's resources and classes are left out, unless they look like a slip for one of ours."""
    specs = _specs(judgement)
    known = {name for spec in specs for name in _in_any_mode(spec)} | {resources.NVIDIA_GPU, *_STANDARD_CLASSES}

    def ours(counts: Mapping[str, int]) -> Counter[str]:
        return +Counter(
            {name: n for name, n in counts.items() if name in known or names.GROUP in name or _slip(name, known)}
        )

    asked, classes, partition = ours(scheduling.extended_requests(pod)), Counter[str](), False
    for claim in claims:
        if "allocation" not in claim.get("status", {}):
            devices = claim["spec"].get("devices", {})
            for request in devices.get("requests", ()):
                least = request.get("exactly") or request["firstAvailable"][-1]
                classes[least["deviceClassName"]] += least.get("count", 1)
            matched = (each.get("matchAttribute", "") for each in devices.get("constraints", ()))
            partition |= any(name.startswith(_PARTITION_ATTRIBUTE) for name in matched)
    classes = ours(classes)
    reserved = [resources.reserved(spec) for spec in specs]
    partitions = {name for each in reserved for name in each.partitions.values()}
    others = {name for each in reserved for name in (each.counter, each.nvswitches, each.audio)}
    gpus = sum(count for name, count in asked.items() if name not in others) + classes.total()
    return Demand(asked, classes, gpus, partition or not partitions.isdisjoint(asked))


def why_no_pool(demand: Demand, judgement: Judgement) -> Explanation:
    """For a demand that no one pool meets."""
    specs = _specs(judgement)
    offered = {name for spec in specs for name in on_offer(spec)}
    for name in sorted(demand.names - offered):
        if owner := next((spec for spec in specs if name in _in_any_mode(spec)), None):
            instead = f"ask for one of {listing(on_offer(owner))}" if on_offer(owner) else "turn a publisher on"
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
