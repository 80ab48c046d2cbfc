"""The simulated kubelet's DRA manager. It finds drivers by their sockets, and speaks the real gRPC APIs to them."""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpu_fabric.clock import Clock
from gpu_fabric.publish.kubelet import dra_server, rpc, sockets
from gpu_fabric.publish.kubelet.api import dra_pb2 as api
from gpu_fabric.publish.kubelet.api import dra_pb2_methods as methods
from gpu_fabric.publish.kubelet.api import drahealth_pb2 as health_api
from gpu_fabric.publish.kubelet.api import drahealth_pb2_methods as health_methods
from gpu_fabric.publish.kubelet.api import pluginregistration_pb2 as registration_api
from gpu_fabric.publish.kubelet.api import pluginregistration_pb2_methods as registration_methods
from gpu_fabric.spec.resources import DRA_DRIVER

import grpc  # isort: skip  (gpu_fabric.publish configures it first)

Object = Mapping[str, Any]

WipeSlices = Callable[[str | None], bool]
"""Deletes the node's slices of one driver, or of all. Returns whether the API server let it."""

_CALL_SECONDS = 45.0
_DIAL_SECONDS = 1.0
_WIPE_SECONDS = 30.0


class ClaimError(Exception):
    """The pod waits, to start or to end, and the kubelet tries again later."""


@dataclass
class _Driver:
    channel: grpc.Channel
    socket: Path
    health: dict[str, bool] = field(default_factory=dict)


@dataclass
class _Claim:
    """An entry of the checkpoint. It is made before the first call, so a refused claim is unprepared too."""

    asked: api.Claim
    drivers: set[str]
    pods: set[str] = field(default_factory=set)
    devices: dict[str, list[api.Device]] = field(default_factory=dict)  # by driver, once that has prepared it


class DraManager:
    """Thread-safe. Call `sync` several times a second. NVIDIA's simulated driver is not its business."""

    def __init__(self, paths: sockets.KubeletPaths, clock: Clock, wipe_slices: WipeSlices = lambda _: True) -> None:
        self._folder, self._clock, self._wipe_slices = paths.registry, clock, wipe_slices
        self._lock = threading.RLock()
        self._running = False
        self._seen: dict[Path, object] = {}
        self._drivers: dict[str, _Driver] = {}
        self._wipes: dict[str | None, float] = {}
        self._claims: dict[str, _Claim] = {}

    def start(self) -> None:
        """Like the kubelet, it deletes every slice of the node, and dials the sockets that are there."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with self._lock:
            self._running, self._wipes = True, {None: 0.0}

    def stop(self) -> None:
        with self._lock:
            drivers, self._drivers, self._seen, self._running = self._drivers, {}, {}, False
        for driver in drivers.values():
            driver.channel.close()

    def forget_pods(self) -> None:
        """The node has lost power. The checkpoint's claims are unprepared once their drivers are back."""
        with self._lock:
            for claim in self._claims.values():
                claim.pods.clear()

    def sync(self) -> None:
        if not self._running:
            return
        for name, due in list(self._wipes.items()):
            if due <= self._clock.monotonic() and self._wipe_slices(name):
                self._wipes.pop(name, None)
        present = {path: sockets.identity(path) for path in self._folder.glob("*") if DRA_DRIVER not in path.name}
        self._seen = {path: identity for path, identity in self._seen.items() if path in present}
        for path, identity in present.items():
            if self._seen.get(path) != identity and self._register(path):
                self._seen[path] = identity
        for claim in [claim for claim in list(self._claims.values()) if not claim.pods]:
            with contextlib.suppress(ClaimError):
                self._unprepare(claim)

    def health(self, driver: str) -> dict[str, bool]:
        """What a registered driver last said of each device."""
        found = self._drivers.get(driver)
        return dict(found.health) if found else {}

    def devices_of(self, uid: str) -> Mapping[str, Sequence[api.Device]]:
        """The prepared devices of a claim, by driver."""
        claim = self._claims.get(uid)
        return dict(claim.devices) if claim else {}

    def prepare(self, pod: str, claims: Sequence[Object]) -> None:
        """Prepare the allocated claims of the pod with this UID. A claim that is prepared already gets no call."""
        batches: dict[str, list[_Claim]] = defaultdict(list)
        with self._lock:
            for obj in claims:
                metadata, results = obj["metadata"], obj["status"]["allocation"]["devices"]["results"]
                asked = api.Claim(namespace=metadata["namespace"], uid=metadata["uid"], name=metadata["name"])
                drivers = {each["driver"] for each in results} - {DRA_DRIVER}
                for name in drivers:
                    self._driver(name)
                claim = self._claims.setdefault(asked.uid, _Claim(asked, drivers))
                claim.pods.add(pod)
                for name in drivers - claim.devices.keys():
                    batches[name].append(claim)
        for name, batch in batches.items():
            request = api.NodePrepareResourcesRequest(claims=[claim.asked for claim in batch])
            try:
                answer = methods.NODE_PREPARE_RESOURCES.call(self._driver(name).channel, request, timeout=_CALL_SECONDS)
            except (grpc.RpcError, ValueError) as error:  # ValueError: the channel is closed
                raise ClaimError(f"NodePrepareResources: {error}") from None
            for claim in batch:
                if claim.asked.uid not in answer.claims or answer.claims[claim.asked.uid].error:
                    cause = answer.claims[claim.asked.uid].error or "the driver has left it out"
                    raise ClaimError(f"NodePrepareResources failed for ResourceClaim {claim.asked.name}: {cause}")
                claim.devices[name] = list(answer.claims[claim.asked.uid].devices)

    def unprepare(self, pod: str) -> None:
        """The pod has ended. A claim is unprepared with its last pod."""
        with self._lock:
            own = [claim for claim in self._claims.values() if pod in claim.pods]
        for claim in own:
            if claim.pods == {pod}:
                self._unprepare(claim)
            claim.pods.discard(pod)

    def _unprepare(self, claim: _Claim) -> None:
        request = api.NodeUnprepareResourcesRequest(claims=[claim.asked])
        for name in claim.drivers:
            try:
                channel = self._driver(name).channel
                answer = methods.NODE_UNPREPARE_RESOURCES.call(channel, request, timeout=_CALL_SECONDS)
            except (grpc.RpcError, ValueError) as error:
                raise ClaimError(f"NodeUnprepareResources: {error}") from None
            if claim.asked.uid not in answer.claims or answer.claims[claim.asked.uid].error:
                raise ClaimError(f"NodeUnprepareResources failed for ResourceClaim {claim.asked.name}")
        with self._lock:
            self._claims.pop(claim.asked.uid, None)

    def _driver(self, name: str) -> _Driver:
        if driver := self._drivers.get(name):
            return driver
        raise ClaimError(f"DRA driver {name} is not registered")

    def _register(self, socket: Path) -> bool:
        """Whether the socket has answered."""
        channel = rpc.connect(socket)
        try:
            info = registration_methods.GET_INFO.call(channel, registration_api.InfoRequest(), timeout=_DIAL_SECONDS)
            accepted = info.type == dra_server.PLUGIN_TYPE and dra_server.DRA_SERVICE in info.supported_versions
            driver = _Driver(channel, socket)
            with self._lock:
                accepted &= self._running
                if accepted:
                    self._drivers[info.name] = driver
                    self._wipes.pop(info.name, None)
                    threading.Thread(target=self._watch, args=(info.name, driver), daemon=True).start()
            status = registration_api.RegistrationStatus(
                plugin_registered=accepted, error="" if accepted else "unknown"
            )
            registration_methods.NOTIFY_REGISTRATION_STATUS.call(channel, status, timeout=_DIAL_SECONDS)
        except (grpc.RpcError, ValueError):
            channel.close()
            return False
        return True

    def _watch(self, name: str, driver: _Driver) -> None:
        """Follows the health stream, whose end is also how the loss of a driver is noticed."""
        with contextlib.suppress(grpc.RpcError, ValueError):
            for update in health_methods.NODE_WATCH_RESOURCES.call(
                driver.channel, health_api.NodeWatchResourcesRequest()
            ):
                driver.health = {
                    d.device.device_name: d.health == health_api.DeviceHealth.HEALTHY for d in update.devices
                }
        driver.channel.close()
        with self._lock:
            if self._drivers.get(name) is driver:
                del self._drivers[name]
                self._seen.pop(driver.socket, None)
                self._wipes[name] = self._clock.monotonic() + _WIPE_SECONDS
