"""The agent's Prometheus metrics, read from the status that it last worked out."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Metric, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from gpu_fabric.api.gpu_node import GpuNodeStatus


class AgentMetrics(Collector):
    def __init__(
        self, node: str, status: Callable[[], GpuNodeStatus | None], lost_nvlink: Callable[[], Collection[str]] = tuple
    ) -> None:
        self._node = node
        self._status = status
        self._lost_nvlink = lost_nvlink
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def describe(self) -> list[Metric]:
        return []

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        if status is None:
            return
        gpus = [device for device in status.devices if device.kind == "gpu"]
        partitions = status.fabric.partitions if status.fabric else ()
        phase = {(status.phase, status.reason): 1}
        yield self._gauge("phase", "1 for the node's phase and reason.", ["phase", "reason"], phase)
        yield self._gauge("gpus", "GPUs by driver.", ["driver"], Counter((gpu.driver or "none",) for gpu in gpus))
        yield self._gauge("gpus_granted", "GPUs granted to pods.", [], {(): sum(bool(gpu.holder) for gpu in gpus)})
        offered = {(name,): count for name, count in status.offered.items()}
        yield self._gauge("offered", "Devices on offer.", ["resource"], offered)
        active = Counter((str(len(each.modules)),) for each in partitions if each.active)
        yield self._gauge("active_partitions", "Active partitions by size.", ["size"], active)
        taken = [device for device in status.devices if device.state]
        states = {(each.address, each.kind, each.state, each.reason or ""): 1 for each in taken}
        yield self._gauge("gpu_state", "1 for each GPU's state.", ["address", "kind", "state", "reason"], states)
        identities = {(each.address, each.id, each.uuid or "", each.serial or ""): 1 for each in taken}
        yield self._gauge("gpu_info", "1 for each GPU's identity.", ["address", "id", "uuid", "serial"], identities)
        lost = {(holder,): 1 for holder in self._lost_nvlink()}
        yield self._gauge("nvlink_lost", "1 for each pod whose VM has lost NVLink.", ["holder"], lost)

    def _gauge(self, name: str, about: str, labels: list[str], values: Mapping[Any, int]) -> Metric:
        gauge = GaugeMetricFamily(f"gpu_fabric_node_{name}", about, labels=["node", *labels])
        for key, value in values.items():
            gauge.add_metric([self._node, *key], value)
        return gauge
