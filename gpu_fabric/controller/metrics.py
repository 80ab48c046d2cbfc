"""The controller's Prometheus metrics."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from gpu_fabric.api.status import STATES
from gpu_fabric.controller.planning.reconciler import Reconciliation


class ControllerMetrics(Collector):
    def __init__(self, latest: Callable[[], Reconciliation | None]) -> None:
        """`latest` gives None on a replica that is not the leader."""
        self._latest = latest
        self.registry = CollectorRegistry()
        self.writes = Counter(
            "gpu_fabric_controller_writes", "Writes to the API server.", ["kind", "result"], registry=self.registry
        )
        self.passes = Histogram(
            "gpu_fabric_controller_plan_seconds", "Time to plan one pass over every node.", registry=self.registry
        )
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def describe(self) -> list[Metric]:
        return []

    def collect(self) -> Iterator[Metric]:
        result = self._latest()
        yield GaugeMetricFamily("gpu_fabric_controller_leader", "1 on the leader.", value=result is not None)
        if result is None:
            return
        nodes = GaugeMetricFamily("gpu_fabric_pool_nodes", "A pool's nodes by state.", labels=["pool", "state"])
        gpus = GaugeMetricFamily("gpu_fabric_pool_gpus", "GPUs on a pool's ready nodes.", labels=["pool"])
        phase = GaugeMetricFamily("gpu_fabric_pool_phase", "1 for a pool's phase.", labels=["pool", "phase"])
        for pool, summary in result.summaries.items():
            for state in STATES:
                nodes.add_metric([pool, state], getattr(summary.counts, state))
            gpus.add_metric([pool], summary.gpus)
            phase.add_metric([pool, summary.phase], 1)
        statuses = GaugeMetricFamily(
            "gpu_fabric_pool_node_state", "1 for a node's state and reason.", labels=["pool", "node", "state", "reason"]
        )
        for name, (node, status) in result.members.items():
            pool = next(iter(node.pool_names), "")
            statuses.add_metric([pool, name, status.state, status.reason], 1)
        yield from (nodes, gpus, phase, statuses)
