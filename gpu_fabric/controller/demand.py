"""The GPUs that pods without a node are waiting for."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from gpu_fabric.api import scheduling
from gpu_fabric.api.views.dra import ClaimView
from gpu_fabric.api.views.tenant_pod import TenantPodView
from gpu_fabric.controller.resolved import ResolvedPool
from gpu_fabric.controller.sources import Source
from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import Object


class PendingPod(NamedTuple):
    """What is kept of a pod that waits for a node."""

    namespace: str
    resources: Mapping[str, int]
    claims: tuple[str, ...]


class Request(NamedTuple):
    pool: str
    tenant: str
    gpus: int


def demand_sources(own_namespace: str) -> tuple[Source, Source]:
    """The pods without a node, and the claims without devices. No pass reads them, so they wake nobody."""
    waiting = {"fieldSelector": f"spec.nodeName=,status.phase=Pending,metadata.namespace!={own_namespace}"}
    return (
        Source(kinds.POD, _pending_pod, selectors=waiting, optional=True),
        Source(kinds.RESOURCE_CLAIM, _pending_claim, optional=True),
    )


def requests(
    pods: Iterable[PendingPod], claims: Mapping[str, Mapping[str, int]], pools: Iterable[ResolvedPool]
) -> Iterator[Request]:
    """Each pod's GPUs by pool. A name that several pools offer counts for the first."""
    pool_of: dict[str, str] = {}
    for pool in pools:
        for group in pool.plan.groups:
            offered = (group.resources.gpus, *group.resources.partitions.values(), group.publisher.fixed_resource)
            for name in filter(None, (*offered, group.device_class)):
                pool_of.setdefault(name, pool.spec.name)
    for pod in pods:
        gpus = Counter[str]()
        for asked in (pod.resources, *(claims.get(f"{pod.namespace}/{name}", {}) for name in pod.claims)):
            for name in asked.keys() & pool_of.keys():
                gpus[pool_of[name]] += asked[name]
        yield from (Request(pool, pod.namespace, count) for pool, count in gpus.items())


def _pending_pod(obj: Object) -> PendingPod | None:
    pod = TenantPodView.of(obj)
    found = PendingPod(pod.namespace, scheduling.extended_requests(pod), tuple(c.name for c in pod.claims if c.name))
    return found if not pod.deleting and (found.resources or found.claims) else None


def _pending_claim(obj: Object) -> Mapping[str, int] | None:
    claim = ClaimView.of(obj)
    asked = (Counter({each.device_class: each.devices}) for each in claim.requests)
    return None if claim.allocated else sum(asked, Counter[str]())
