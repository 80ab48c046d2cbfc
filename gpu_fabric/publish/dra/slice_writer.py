"""Keeps the node's one ResourceSlice equal to its offer."""

import threading
from collections.abc import Callable

from gpu_fabric.clock import Clock
from gpu_fabric.publish.dra.cluster import Cluster, Object
from gpu_fabric.publish.errors import ClusterError
from gpu_fabric.publish.worker import Worker
from gpu_fabric.spec import names, own_dra

_RETRY_SECONDS = 2.0
_LONGEST_PREFIX = 58  # of a generated name


class SliceWriter:
    """Thread-safe. A node with no `devices` has no slice, and it gets one only while `may_create`."""

    def __init__(
        self, cluster: Cluster, clock: Clock, devices: Callable[[], list[Object]], may_create: Callable[[], bool]
    ) -> None:
        self._cluster, self._devices, self._may_create = cluster, devices, may_create
        self._lock = threading.Lock()
        self._worker = Worker("resource slice", clock, self._write_or_retry)

    def write_soon(self) -> None:
        self._worker.run_soon()

    def write(self) -> None:
        """Read the slice back, and write it if it differs. Raises ClusterError."""
        with self._lock:
            devices = self._devices()
            present = sorted(self._cluster.slices(), key=lambda each: each["metadata"]["name"])
            kept = present.pop(0) if present and devices else None
            for surplus in present:  # also one from a request whose answer was lost
                self._cluster.delete_slice(surplus)
            if kept is None and not (devices and self._may_create()):
                return
            if kept is None or kept["spec"].get("devices") != devices:
                self._cluster.write_slice(self._slice(devices, kept))

    def close(self) -> None:
        self._worker.close()

    def _write_or_retry(self) -> float | None:
        try:
            self.write()
        except ClusterError:
            return _RETRY_SECONDS
        return None

    def _slice(self, devices: list[Object], before: Object | None) -> Object:
        node = self._cluster.node
        generation = before["spec"]["pool"].get("generation", 0) + 1 if before else 1
        # A name that could be foreseen could be taken by another node's agent.
        metadata = before["metadata"] if before else self._new_metadata()
        pool = {"name": node, "generation": generation, "resourceSliceCount": 1}
        spec = {"driver": own_dra.DRIVER, "nodeName": node, "pool": pool, "devices": devices}
        return {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice", "metadata": metadata, "spec": spec}

    def _new_metadata(self) -> Object:
        node = self._cluster.node
        owner = {"apiVersion": "v1", "kind": "Node", "name": node, "uid": self._cluster.node_uid(), "controller": True}
        prefix = f"{names.PART_OF}-{node}"[: _LONGEST_PREFIX - 1].rstrip(".-")
        return {"generateName": f"{prefix}-", "ownerReferences": [owner]}
