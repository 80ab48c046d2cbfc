"""The controller's Prometheus metrics."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from gpu_fabric.controller.plan import Plan


class ControllerMetrics(Collector):
    def __init__(self, latest: Callable[[], Plan | None]) -> None:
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
        plan = self._latest()
        yield GaugeMetricFamily("gpu_fabric_controller_leader", "1 on the leader.", value=plan is not None)
        if plan is None:
            return
        nodes = GaugeMetricFamily("gpu_fabric_pool_nodes", "A pool's nodes by state.", labels=["pool", "state"])
        gpus = GaugeMetricFamily("gpu_fabric_pool_gpus", "GPUs on a pool's ready nodes.", labels=["pool"])
        phase = GaugeMetricFamily("gpu_fabric_pool_phase", "1 for a pool's phase.", labels=["pool", "phase"])
        for pool, summary in plan.summaries.items():
            for state in ("ready", "progressing", "waiting", "failed"):
                nodes.add_metric([pool, state], summary.counts[state])
            gpus.add_metric([pool], summary.gpus)
            phase.add_metric([pool, summary.phase], 1)
        verdicts = GaugeMetricFamily(
            "gpu_fabric_pool_node_state", "1 for a node's state and reason.", labels=["pool", "node", "state", "reason"]
        )
        for name, (node, verdict) in plan.members.items():
            pool = node.pool_name or (node.owner.name if node.owner else "")
            verdicts.add_metric([pool, name, verdict.state, verdict.reason], 1)
        yield from (nodes, gpus, phase, verdicts)
