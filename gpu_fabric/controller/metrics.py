"""The controller's Prometheus metrics."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import prometheus_client
from prometheus_client import CollectorRegistry, Histogram, Metric, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from gpu_fabric.api.status import STATES
from gpu_fabric.controller import capacity
from gpu_fabric.controller.demand import Request
from gpu_fabric.controller.planning.reconciler import Reconciliation
from gpu_fabric.kube import timestamps


class ControllerMetrics(Collector):
    def __init__(
        self,
        latest: Callable[[], Reconciliation | None],
        pending: Callable[[Reconciliation], Iterable[Request]] = lambda _: (),
    ) -> None:
        """`latest` gives None on a replica that is not the leader."""
        self._latest, self._pending = latest, pending
        self.registry = CollectorRegistry()
        self.writes = prometheus_client.Counter(
            "gpu_fabric_controller_writes", "Writes to the API server.", ["kind", "result"], registry=self.registry
        )
        self.passes = Histogram("gpu_fabric_controller_plan_seconds", "Time to plan one pass.", registry=self.registry)
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def describe(self) -> list[Metric]:
        return []

    def collect(self) -> Iterator[Metric]:
        result = self._latest()
        yield _gauge("controller_leader", "1 on the leader.", "", {(): result is not None})
        if result is not None:
            yield from (*_states(result), *_room(result), *_use(result), *_demand(self._pending(result)))


def _states(result: Reconciliation) -> Iterator[Metric]:
    pools = result.summaries.items()
    counts = {(pool, state): getattr(summary.counts, state) for pool, summary in pools for state in STATES}
    yield _gauge("pool_nodes", "A pool's nodes by state.", "pool state", counts)
    yield _gauge("pool_gpus", "GPUs on a pool's ready nodes.", "pool", {(pool,): each.gpus for pool, each in pools})
    yield _gauge("pool_phase", "1 for a pool's phase.", "pool phase", {(pool, each.phase): 1 for pool, each in pools})
    states = {
        (next(iter(each.state.pool_names), ""), name, each.status.state, each.status.reason): 1
        for name, each in result.members.items()
    }
    yield _gauge("pool_node_state", "1 for a node's state and reason.", "pool node state reason", states)


def _room(result: Reconciliation) -> Iterator[Metric]:
    nodes = defaultdict(list)
    for each in result.members.values():
        nodes[each.state.pool_name].append(capacity.free_on(each.state))
    pools = {pool: free for pool, each in nodes.items() if (free := capacity.total(each))}
    by_size = {(pool, size): count for pool, free in pools.items() for size, count in free.items()}
    yield _gauge("pool_free_vms", "VMs of one size that could start now.", "pool size", by_size)
    largest = {(pool,): free[max(free)] for pool, free in pools.items()}
    yield _gauge("pool_free_full_size_vms", "VMs of the pool's largest size that could start now.", "pool", largest)


def _use(result: Reconciliation) -> Iterator[Metric]:
    """The label is `tenant`, since Prometheus gives `namespace` to the pod that it scrapes."""
    held, since = Counter[tuple[object, ...]](), {}
    for name, member in result.members.items():
        for holding in member.state.report.holdings:
            tenant, _, pod = holding.holder.rpartition("/")
            held[member.state.pool_name, tenant] += holding.gpus
            with contextlib.suppress(ValueError):  # an agent of the first release gives no time
                since[member.state.pool_name, tenant, name, pod] = timestamps.seconds_of(holding.since)
    yield _gauge("pool_gpus_held", "GPUs that a namespace's pods hold.", "pool tenant", held)
    yield _gauge("pool_held_since_seconds", "When a pod got its GPUs, in Unix time.", "pool tenant node holder", since)


def _demand(requests: Iterable[Request]) -> Iterator[Metric]:
    pods = Counter[tuple[object, ...]](requests)
    yield _gauge("pool_pending_vms", "Pods that wait for a node, by their number of GPUs.", "pool tenant size", pods)


def _gauge(name: str, about: str, labels: str, values: Mapping[Any, float]) -> Metric:
    gauge = GaugeMetricFamily(f"gpu_fabric_{name}", about, labels=labels.split())
    for key, value in values.items():
        gauge.add_metric(list(map(str, key)), value)
    return gauge
