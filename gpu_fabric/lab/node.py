"""One simulated node: its hardware, its Node object, and the kubelet's device manager."""

import contextlib
import threading
import time
from collections.abc import Mapping, Sequence

from gpu_fabric.clock import Clock
from gpu_fabric.kube import kinds, timestamps
from gpu_fabric.kube.api import Api, ApiError, Object
from gpu_fabric.lab.device_manager import DeviceManager
from gpu_fabric.lab.dra_manager import DraManager
from gpu_fabric.lab.hardware import SimulatedHost
from gpu_fabric.publish.kubelet.sockets import KubeletPaths

_RESOURCES = {"cpu": "224", "memory": "2Ti", "ephemeral-storage": "2Ti", "pods": "250"}
_RETRY_SECONDS = 0.5
_SYNC_SECONDS = 0.25


class LabNode:
    """`host` is None on a node without GPUs. Images in `broken_images` cannot be pulled here."""

    def __init__(self, api: Api, name: str, host: SimulatedHost | None) -> None:
        self.name = name
        self.broken_images: set[str] = set()
        self.online = threading.Event()
        self._api = api
        self._host = host
        self._stale = threading.Event()
        self.closed = threading.Event()
        self._published: set[str] = set()
        self._dra = DraManager(KubeletPaths.of(host), Clock(), self._wipe_slices) if host else None
        self.devices = self._new_device_manager()

    @property
    def host(self) -> SimulatedHost:
        assert self._host is not None, f"{self.name} has no GPUs"
        return self._host

    @property
    def has_gpus(self) -> bool:
        return self._host is not None

    def register(self, labels: Mapping[str, str], taints: Sequence[Object]) -> None:
        architecture = "arm64" if self._host and self._host.layout.cpu == "grace" else "amd64"
        own = {"kubernetes.io/os": "linux", "kubernetes.io/arch": architecture, "kubernetes.io/hostname": self.name}
        labels = {**own, **labels}
        status = {"capacity": _RESOURCES, "allocatable": _RESOURCES} | self._readiness("True")
        self._api.create(
            {"apiVersion": "v1", "kind": "Node", "metadata": {"name": self.name, "labels": labels}, "status": status}
        )
        # Also lifts the not-ready taint, which is the job of a controller that the lab leaves off.
        self._api.patch(kinds.NODE, self.name, {"spec": {"taints": list(taints) or None}})
        self.online.set()
        if self._dra:
            self._dra.sync()  # so that the slices of a new node are deleted before anyone can make one
        threading.Thread(target=self._report_devices, name=f"status-{self.name}", daemon=True).start()
        threading.Thread(target=self._find_drivers, name=f"dra-{self.name}", daemon=True).start()

    def announce(self, *, ready: bool) -> None:
        self._api.patch(
            kinds.NODE, self.name, {"status": self._readiness("True" if ready else "Unknown")}, "", "status"
        )

    def restart_hardware(self, iommu: bool | None) -> None:
        if self.devices:
            self.devices.stop()
            self.devices.dra.forget_pods()
        self.host.reboot(iommu)
        self.devices = self._new_device_manager()
        self._stale.set()

    def close(self) -> None:
        self.closed.set()
        self._stale.set()
        self.online.set()
        if self.devices:
            self.devices.stop()

    def _new_device_manager(self) -> DeviceManager | None:
        if self._host is None:
            return None
        devices = DeviceManager(self._host.root, self._stale.set, dra=self._dra, kubelet_dir=self._host.kubelet_dir)
        devices.start()
        return devices

    def _find_drivers(self) -> None:
        while self._dra and self.online.wait() and not self.closed.wait(_SYNC_SECONDS):
            self._dra.sync()

    def _wipe_slices(self, driver: str | None) -> bool:
        selector = f"spec.nodeName={self.name}" + (f",spec.driver={driver}" if driver else "")
        try:
            for each in self._api.items(kinds.RESOURCE_SLICE, fieldSelector=selector):
                self._api.delete(kinds.RESOURCE_SLICE, each["metadata"]["name"])
        except ApiError as error:
            return error.code == 404
        return True

    def _readiness(self, status: str) -> Object:
        ready = {"type": "Ready", "status": status, "lastTransitionTime": timestamps.stamp(time.time())}
        return {"conditions": [ready], "nodeInfo": {"bootID": self._host.boot_id() if self._host else "none"}}

    def _report_devices(self) -> None:
        while self._stale.wait() and self.online.wait() and not self.closed.is_set() and self.devices:
            self._stale.clear()
            counts = {"capacity": self.devices.capacity(), "allocatable": self.devices.allocatable()}
            self._published |= counts["capacity"].keys()
            status = {key: {name: str(each.get(name, 0)) for name in self._published} for key, each in counts.items()}
            with contextlib.suppress(ApiError):
                self._api.patch(kinds.NODE, self.name, {"status": status}, "", "status")
                continue
            self._stale.set()
            time.sleep(_RETRY_SECONDS)
