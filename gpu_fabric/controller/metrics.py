"""The controller's Prometheus metrics."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator

import prometheus_client
from prometheus_client import CollectorRegistry, Histogram, Metric, ProcessCollector
from prometheus_client.registry import Collector

from gpu_fabric.api.status import STATES
from gpu_fabric.controller import capacity
from gpu_fabric.controller.demand import Request
from gpu_fabric.controller.planning.reconciler import Reconciliation
from gpu_fabric.kube import timestamps
from gpu_fabric.metrics import Catalogue

METRICS = Catalogue()
_WRITES = METRICS.declare(
    "controller_writes_total",
    "Writes to the API server, ok or failed. A conflict is failed, and tried again.",
    "kind",
    "result",
)
_PASSES = METRICS.declare("controller_plan_seconds", "A histogram of the time to plan one pass.")
_LEADER = METRICS.declare("controller_leader", "1 on the leader.")
_NODES = METRICS.declare("pool_nodes", "A pool's nodes by state.", "pool", "state")
_GPUS = METRICS.declare("pool_gpus", "GPUs on a pool's ready nodes, less those that have left the bus.", "pool")
_PHASE = METRICS.declare("pool_phase", "1 for a pool's phase.", "pool", "phase")
_NODE_STATE = METRICS.declare("pool_node_state", "1 for a node's state and reason.", "pool", "node", "state", "reason")
_FREE_VMS = METRICS.declare("pool_free_vms", "VMs of one size that could start now.", "pool", "size")
_FREE_FULL_SIZE_VMS = METRICS.declare(
    "pool_free_full_size_vms", "VMs of the pool's largest size that could start now.", "pool"
)
_GPUS_HELD = METRICS.declare("pool_gpus_held", "GPUs that a namespace's pods hold.", "pool", "tenant")
_HELD_SINCE_SECONDS = METRICS.declare(
    "pool_held_since_seconds", "When a pod got its GPUs, in Unix time.", "pool", "tenant", "node", "holder"
)
_PENDING_VMS = METRICS.declare(
    "pool_pending_vms", "Pods that wait for a node, by their number of GPUs.", "pool", "tenant", "size"
)


class ControllerMetrics(Collector):
    def __init__(
        self,
        latest: Callable[[], Reconciliation | None],
        pending: Callable[[Reconciliation], Iterable[Request]] = lambda _: (),
    ) -> None:
        """`latest` gives None on a replica that is not the leader."""
        self._latest, self._pending = latest, pending
        self.registry = CollectorRegistry()
        self.writes = prometheus_client.Counter(*_WRITES, registry=self.registry)
        self.passes = Histogram(*_PASSES, registry=self.registry)
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def describe(self) -> list[Metric]:
        return []

    def collect(self) -> Iterator[Metric]:
        result = self._latest()
        yield _LEADER.gauge({(): result is not None})
        if result is not None:
            yield from (*_states(result), *_room(result), *_use(result), *_demand(self._pending(result)))


def _states(result: Reconciliation) -> Iterator[Metric]:
    pools = result.summaries.items()
    counts = {(pool, state): getattr(summary.counts, state) for pool, summary in pools for state in STATES}
    yield _NODES.gauge(counts)
    yield _GPUS.gauge({(pool,): each.gpus for pool, each in pools})
    yield _PHASE.gauge({(pool, each.phase): 1 for pool, each in pools})
    states = {
        (next(iter(each.state.pool_names), ""), name, each.status.state, each.status.reason): 1
        for name, each in result.members.items()
    }
    yield _NODE_STATE.gauge(states)


def _room(result: Reconciliation) -> Iterator[Metric]:
    nodes = defaultdict(list)
    for each in result.members.values():
        nodes[each.state.pool_name].append(capacity.free_on(each.state))
    pools = {pool: free for pool, each in nodes.items() if (free := capacity.total(each))}
    by_size = {(pool, size): count for pool, free in pools.items() for size, count in free.items()}
    yield _FREE_VMS.gauge(by_size)
    largest = {(pool,): free[max(free)] for pool, free in pools.items()}
    yield _FREE_FULL_SIZE_VMS.gauge(largest)


def _use(result: Reconciliation) -> Iterator[Metric]:
    """The label is `tenant`, since Prometheus gives `namespace` to the pod that it scrapes."""
    held, since = Counter[tuple[object, ...]](), {}
    for name, member in result.members.items():
        for holding in member.state.report.holdings:
            tenant, _, pod = holding.holder.rpartition("/")
            held[member.state.pool_name, tenant] += holding.gpus
            with contextlib.suppress(ValueError):  # an agent of the first release gives no time
                since[member.state.pool_name, tenant, name, pod] = timestamps.seconds_of(holding.since)
    yield _GPUS_HELD.gauge(held)
    yield _HELD_SINCE_SECONDS.gauge(since)


def _demand(requests: Iterable[Request]) -> Iterator[Metric]:
    pods = Counter[tuple[object, ...]](requests)
    yield _PENDING_VMS.gauge(pods)
