"""Asks the kubelet which pod holds which device, and judges how far the answer can be believed."""

import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from gpu_fabric.publish import wire

_CALL_SECONDS = 3.0
# A restarted kubelet answers with no pods, then for a moment with only some.
SETTLE_SECONDS = 2.0
_RATE_LIMIT_PAUSES = (0.02, 0.05, 0.1)


class KubeletError(Exception):
    """The kubelet gave no answer that can be trusted."""


@dataclass(frozen=True)
class PodDevices:
    """`pod` is namespace/name. `devices` has an entry for each container and resource. `claims` are DRA drivers."""

    pod: str
    devices: tuple[tuple[str, frozenset[str]], ...]
    claims: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Listing:
    """What is listed is there. What is not listed is known to be gone only if the listing is `settled`."""

    pods: tuple[PodDevices, ...]
    asked_at: float
    kubelet: object
    """Differs for each run of the kubelet."""
    settled: bool


class PodResources:
    """A thread-safe client. Raises `KubeletError`."""

    def __init__(self, host_root: Path, own_pod: str) -> None:
        self._socket = host_root / wire.POD_RESOURCES_SOCKET
        self._own_pod = own_pod
        self._lock = threading.Lock()
        self._channel: grpc.Channel | None = None
        self._kubelet: object = None
        self._complete_since: float | None = None

    def pods(self) -> Listing:
        with self._lock:
            asked_at = time.monotonic()
            pods = tuple(map(_pod_devices, self._call(wire.LIST_PODS).pods))
            if all(listed.pod != self._own_pod for listed in pods):
                self._complete_since = None
                raise KubeletError(f"the kubelet does not list the agent's own pod, {self._own_pod}, yet")
            if self._complete_since is None:
                self._complete_since = time.monotonic()
            return Listing(pods, asked_at, self._kubelet, asked_at - self._complete_since >= SETTLE_SECONDS)

    def allocatable(self) -> dict[str, frozenset[str]]:
        """Every plugin's healthy devices, held or free."""
        with self._lock:
            return _by_resource(self._call(wire.LIST_ALLOCATABLE).devices)

    def close(self) -> None:
        with self._lock:
            self._disconnect()

    def _disconnect(self) -> None:
        if self._channel is not None:
            self._channel.close()
        self._channel = None

    def _call(self, method: wire.Method) -> Any:
        kubelet = wire.identity(self._socket)
        if kubelet != self._kubelet:
            self._disconnect()
            self._kubelet, self._complete_since = kubelet, None
        if kubelet is None:
            raise KubeletError(f"the kubelet has no socket at /{wire.POD_RESOURCES_SOCKET}")
        self._channel = self._channel or wire.connect(self._socket)
        for pause in (*_RATE_LIMIT_PAUSES, None):
            try:
                answer = method.call(self._channel, timeout=_CALL_SECONDS)
                break
            except grpc.RpcError as error:
                if pause is None or error.code() != grpc.StatusCode.RESOURCE_EXHAUSTED:
                    self._disconnect()
                    raise KubeletError(f"the kubelet does not answer on /{wire.POD_RESOURCES_SOCKET}") from error
                time.sleep(pause)
        if wire.identity(self._socket) != kubelet:
            raise KubeletError("the kubelet is restarting")
        return answer


def _by_resource(entries: Iterable[Any]) -> dict[str, frozenset[str]]:
    merged: dict[str, frozenset[str]] = {}
    for entry in entries:
        merged[entry.resource] = merged.get(entry.resource, frozenset()).union(entry.ids)
    return merged


def _pod_devices(pod: Any) -> PodDevices:
    claimed = [device for container in pod.containers for claim in container.claims for device in claim.devices]
    # Kubelets before 1.31 name no driver, only CDI devices such as k8s.gpu.nvidia.com/claim=....
    vendors = {cdi.name.partition("/")[0].removeprefix("k8s.") for device in claimed for cdi in device.cdi_devices}
    return PodDevices(
        f"{pod.namespace}/{pod.name}",
        tuple(entry for container in pod.containers for entry in _by_resource(container.devices).items()),
        frozenset(vendors | {device.driver for device in claimed if device.driver}),
    )
