"""A pool's declaration in its three forms: as stored, parsed and resolved."""

import functools
import json
from dataclasses import dataclass

from gpu_fabric.api.views.pool import PACING_KEYS
from gpu_fabric.kube.api import Object
from gpu_fabric.plan.node_plan import NodePlan
from gpu_fabric.plan.publishers import PublisherTraits
from gpu_fabric.plan.resolve import resolve
from gpu_fabric.spec import names
from gpu_fabric.spec.pool import PoolSpec


@dataclass(frozen=True, eq=False)
class ResolvedPool:
    """A declaration with its plan. Equal declarations share one instance, so most nodes need no comparison of plans.

    `data` is what a GpuNode stores. It can differ where the plans are equal.
    """

    data: Object
    spec: PoolSpec
    plan: NodePlan

    @property
    def publisher(self) -> PublisherTraits:
        return self.plan.primary.publisher

    @property
    def publisher_daemon_set(self) -> str | None:
        """That of NVIDIA's publisher, for all of a node's GPUs or for the containers' share."""
        return self.plan.groups[-1].daemon_set

    @property
    def driver_daemon_set(self) -> str | None:
        return self.plan.fabric.daemon_set if self.plan.fabric else None

    @functools.cached_property
    def custom_resource_names(self) -> frozenset[str]:
        """What our device plugin offers outside our own domain."""
        offered = (name for group in self.plan.groups for name in group.resources.all())
        return frozenset(name for name in offered if not name.startswith(f"{names.GROUP}/"))


def resolve_declared(pool: Object) -> ResolvedPool:
    """The pool that is declared now. Raises `SpecError`."""
    resolved = resolve_stored(pool)
    _check_rules(resolved)
    return resolved


def resolve_stored(pool: Object) -> ResolvedPool:
    """The pool that a node has. It passed the rules across keys when it was written, so they are not applied again."""
    return _resolve(json.dumps({key: value for key, value in pool.items() if key not in PACING_KEYS}, sort_keys=True))


@functools.lru_cache(maxsize=1024)
def _resolve(text: str) -> ResolvedPool:
    data = json.loads(text)
    spec = PoolSpec.parse(data, provisional=True)
    return ResolvedPool(data, spec, resolve(spec))


@functools.lru_cache(maxsize=1024)
def _check_rules(pool: ResolvedPool) -> None:
    PoolSpec.parse(pool.data)
