"""The controller's Prometheus metrics."""

from collections.abc import Callable, Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from gpu_fabric.controller.summary import Summary


class ControllerMetrics(Collector):
    def __init__(self, summaries: Callable[[], Mapping[str, Summary] | None]) -> None:
        """`summaries` gives None on a replica that is not the leader."""
        self._summaries = summaries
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
        summaries = self._summaries()
        yield GaugeMetricFamily("gpu_fabric_controller_leader", "1 on the leader.", value=summaries is not None)
        nodes = GaugeMetricFamily("gpu_fabric_pool_nodes", "A pool's nodes by state.", labels=["pool", "state"])
        gpus = GaugeMetricFamily("gpu_fabric_pool_gpus", "GPUs on a pool's ready nodes.", labels=["pool"])
        phase = GaugeMetricFamily("gpu_fabric_pool_phase", "1 for a pool's phase.", labels=["pool", "phase"])
        for pool, summary in (summaries or {}).items():
            for state in ("ready", "progressing", "waiting", "failed"):
                nodes.add_metric([pool, state], summary.counts[state])
            gpus.add_metric([pool], summary.gpus)
            phase.add_metric([pool, summary.phase], 1)
        yield from (nodes, gpus, phase)
