"""A client of the kubelet's pod resources API, which says which pod holds which device."""

import threading
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

import grpc
from google.protobuf.message import Message

from gpu_fabric.clock import Clock
from gpu_fabric.publish.errors import KubeletError
from gpu_fabric.publish.kubelet import rpc, sockets
from gpu_fabric.publish.kubelet.api import podresources_pb2 as api
from gpu_fabric.publish.kubelet.api import podresources_pb2_methods as methods

_CALL_SECONDS = 3.0
# A restarted kubelet answers with no pods, then for a moment with only some.
SETTLE_SECONDS = 2.0
_RATE_LIMIT_DELAYS = (0.02, 0.05, 0.1)
_GET_DISABLED = "PodResources API Get method disabled"  # it has no code of its own

_Request = TypeVar("_Request", bound=Message)
_Response = TypeVar("_Response", bound=Message)


@dataclass(frozen=True)
class PodDevices:
    """The devices of one pod.

    `pod` is namespace/name. `devices` has an entry for each container and resource. `claims` are DRA drivers,
    and `claimed` has the driver, pool and name of each of their devices. `cdi_devices` has the CDI names that they
    gave, each after its claim's name.
    """

    pod: str
    devices: tuple[tuple[str, frozenset[str]], ...]
    claims: frozenset[str] = frozenset()
    claimed: frozenset[tuple[str, str, str]] = frozenset()
    cdi_devices: frozenset[tuple[str, str]] = frozenset()


@dataclass(frozen=True)
class PodList:
    """One answer of the kubelet. A pod that it lacks is known to be gone only if the list is `settled`."""

    pods: tuple[PodDevices, ...]
    asked_at: float
    kubelet: object
    """Differs for each run of the kubelet."""
    settled: bool


class PodResourcesClient:
    """A thread-safe client that believes only a list with `own_pod` in it. Raises `KubeletError`."""

    def __init__(self, paths: sockets.KubeletPaths, own_pod: str, clock: Clock) -> None:
        self._clock = clock
        self._socket, self._shown = paths.pod_resources, paths.on_host(paths.pod_resources)
        self._own_pod = own_pod
        self._lock = threading.Lock()
        self._channel: grpc.Channel | None = None
        self._kubelet: object = None
        self._complete_since: float | None = None
        self.last: PodList | None = None
        """The latest list that `pods` returned."""

    def pods(self) -> PodList:
        with self._lock:
            asked_at = self._clock.monotonic()
            answer = self._call(methods.LIST, api.ListPodResourcesRequest())
            pods = tuple(map(_pod_devices, answer.pod_resources))
            if all(listed.pod != self._own_pod for listed in pods):
                self._complete_since = None
                raise KubeletError(f"the kubelet does not list the agent's own pod, {self._own_pod}, yet")
            if self._complete_since is None:
                self._complete_since = self._clock.monotonic()
            self.last = PodList(pods, asked_at, self._kubelet, asked_at - self._complete_since >= SETTLE_SECONDS)
            return self.last

    def allocatable(self) -> dict[str, frozenset[str]]:
        """Every plugin's healthy devices, held or free."""
        with self._lock:
            return _by_resource(
                self._call(methods.GET_ALLOCATABLE_RESOURCES, api.AllocatableResourcesRequest()).devices
            )

    def refuses_get(self) -> bool:
        """Whether the kubelet has turned off the call `Get`, which Kata makes. False while it does not say so."""
        namespace, _, name = self._own_pod.partition("/")
        with self._lock:
            try:
                self._call(methods.GET, api.GetPodResourcesRequest(pod_name=name, pod_namespace=namespace))
            except KubeletError as error:
                cause = error.__cause__
                return isinstance(cause, grpc.RpcError) and _GET_DISABLED in (cause.details() or "")
        return False

    def close(self) -> None:
        with self._lock:
            self._disconnect()

    def _disconnect(self) -> None:
        if self._channel is not None:
            self._channel.close()
        self._channel = None

    def _call(self, method: rpc.Unary[_Request, _Response], request: _Request) -> _Response:
        kubelet = sockets.identity(self._socket)
        if kubelet != self._kubelet:
            self._disconnect()
            self._kubelet, self._complete_since = kubelet, None
        if kubelet is None:
            raise KubeletError(f"the kubelet has no socket at {self._shown}")
        self._channel = self._channel or rpc.connect(self._socket)
        for delay in (*_RATE_LIMIT_DELAYS, None):
            try:
                answer = method.call(self._channel, request, timeout=_CALL_SECONDS)
                break
            except grpc.RpcError as error:
                if delay is None or error.code() != grpc.StatusCode.RESOURCE_EXHAUSTED:
                    self._disconnect()
                    raise KubeletError(f"the kubelet does not answer on {self._shown}") from error
                self._clock.sleep(delay)
        if sockets.identity(self._socket) != kubelet:
            raise KubeletError("the kubelet is restarting")
        return answer


def _by_resource(entries: Iterable[api.ContainerDevices]) -> dict[str, frozenset[str]]:
    merged: dict[str, frozenset[str]] = {}
    for entry in entries:
        merged[entry.resource_name] = merged.get(entry.resource_name, frozenset()).union(entry.device_ids)
    return merged


def _pod_devices(pod: api.PodResources) -> PodDevices:
    claims = [claim for each in pod.containers for claim in each.dynamic_resources]
    claimed = [device for claim in claims for device in claim.claim_resources]
    cdi = {(c.claim_name, each.name) for c in claims for device in c.claim_resources for each in device.cdi_devices}
    # Kubelets before 1.31 name no driver, only CDI devices such as k8s.gpu.nvidia.com/claim=....
    vendors = {name.partition("/")[0].removeprefix("k8s.") for _, name in cdi}
    return PodDevices(
        f"{pod.namespace}/{pod.name}",
        tuple(entry for container in pod.containers for entry in _by_resource(container.devices).items()),
        frozenset(vendors | {device.driver_name for device in claimed if device.driver_name}),
        frozenset((device.driver_name, device.pool_name, device.device_name) for device in claimed),
        frozenset(cdi),
    )
