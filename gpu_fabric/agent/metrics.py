"""The agent's Prometheus metrics, read from the status that it last worked out."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Metric, ProcessCollector
from prometheus_client.registry import Collector

from gpu_fabric.api.gpu_node import GpuNodeStatus
from gpu_fabric.metrics import Catalogue, Declared

METRICS = Catalogue()
_PHASE = METRICS.declare("node_phase", "1 for the node's phase and reason.", "node", "phase", "reason")
_GPUS = METRICS.declare("node_gpus", "GPUs by driver, selected or not.", "node", "driver")
_GPUS_GRANTED = METRICS.declare("node_gpus_granted", "GPUs granted to pods.", "node")
_OFFERED = METRICS.declare("node_offered", "Healthy devices on offer, held or free.", "node", "resource")
_ACTIVE_PARTITIONS = METRICS.declare("node_active_partitions", "Active partitions by size.", "node", "size")
_GPU_STATE = METRICS.declare("node_gpu_state", "1 for each GPU's state.", "node", "address", "kind", "state", "reason")
_GPU_INFO = METRICS.declare("node_gpu_info", "1 for each GPU's identity.", "node", "address", "id", "uuid", "serial")
_NVLINK_LOST = METRICS.declare("node_nvlink_lost", "1 for each pod whose VM has lost NVLink.", "node", "holder")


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
        yield self._gauge(_PHASE, phase)
        yield self._gauge(_GPUS, Counter((gpu.driver or "none",) for gpu in gpus))
        yield self._gauge(_GPUS_GRANTED, {(): sum(bool(gpu.holder) for gpu in gpus)})
        offered = {(name,): count for name, count in status.offered.items()}
        yield self._gauge(_OFFERED, offered)
        active = Counter((str(len(each.modules)),) for each in partitions if each.active)
        yield self._gauge(_ACTIVE_PARTITIONS, active)
        taken = [device for device in status.devices if device.state]
        states = {(each.address, each.kind, each.state, each.reason or ""): 1 for each in taken}
        yield self._gauge(_GPU_STATE, states)
        identities = {(each.address, each.id, each.uuid or "", each.serial or ""): 1 for each in taken}
        yield self._gauge(_GPU_INFO, identities)
        lost = {(holder,): 1 for holder in self._lost_nvlink()}
        yield self._gauge(_NVLINK_LOST, lost)

    def _gauge(self, metric: Declared, values: Mapping[Any, int]) -> Metric:
        return metric.gauge({(self._node, *key): value for key, value in values.items()})
