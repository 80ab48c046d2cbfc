"""The socket of a DRA driver, on which the kubelet registers it, prepares claims and follows its devices' health."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Protocol

import grpc

from gpu_fabric.clock import Clock
from gpu_fabric.publish.errors import KubeletError, RefusedError
from gpu_fabric.publish.kubelet import rpc, sockets
from gpu_fabric.publish.kubelet.api import dra_pb2 as api
from gpu_fabric.publish.kubelet.api import dra_pb2_methods as methods
from gpu_fabric.publish.kubelet.api import drahealth_pb2 as health_api
from gpu_fabric.publish.kubelet.api import drahealth_pb2_methods as health_methods
from gpu_fabric.publish.kubelet.api import pluginregistration_pb2 as registration_api
from gpu_fabric.publish.kubelet.api import pluginregistration_pb2_methods as registration_methods

_log = logging.getLogger(__name__)

_SOCKET_NAME = f"{sockets.OWN_PREFIX}dra.sock"
PLUGIN_TYPE = "DRAPlugin"
DRA_SERVICE, HEALTH_SERVICE = "v1.DRAPlugin", "v1alpha1.DRAResourceHealth"

_FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 10.0, 300.0
_HEALTH_SECONDS = 10.0  # the kubelet forgets a device's health after 30 s


class ClaimHandler(Protocol):
    """Answers the kubelet, from several threads at once."""

    def prepare(self, asked: api.Claim, cancelled: threading.Event) -> list[api.Device]:
        """Raises RefusedError."""

    def unprepare(self, asked: api.Claim) -> None: ...


class DraServer:
    """Between `start` and `stop`, call `maintain` about once a second. `pool` is that of the driver's devices.

    `on_registration` is called when the kubelet has accepted or refused the driver.
    """

    def __init__(
        self,
        paths: sockets.KubeletPaths,
        driver: str,
        pool: str,
        handler: ClaimHandler,
        clock: Clock,
        on_registration: Callable[[], None],
    ) -> None:
        self.listening = False
        self._paths, self._socket, self._kubelet_socket = paths, paths.registry / _SOCKET_NAME, paths.pod_resources
        self._driver, self._pool, self._handler = driver, pool, handler
        self._clock, self._on_registration = clock, on_registration
        self._lifecycle = threading.Lock()
        self._server: grpc.Server | None = None
        self._listening_on: object = None
        self._failure = ""
        # A run of the kubelet is known by its socket.
        self._registered_with: object = None
        self._awaited: object = None
        self._wait, self._wait_ends_at = _FIRST_WAIT_SECONDS, 0.0
        self._health: Mapping[str, bool] = {}
        self._streams: set[threading.Event] = set()

    @property
    def registered(self) -> bool:
        """Whether the kubelet that runs now has the driver."""
        return self._registered_with is not None and self._registered_with == sockets.identity(self._kubelet_socket)

    @property
    def error(self) -> KubeletError | None:
        if self.registered:
            return None
        return KubeletError(self._failure or f"the kubelet has not registered the DRA driver {self._driver} yet")

    def set_health(self, health: Mapping[str, bool]) -> None:
        """Whether each device is healthy, by name."""
        if health != self._health:
            self._health = health
            for changed in list(self._streams):
                changed.set()

    def start(self) -> None:
        self.listening = True
        self.maintain()

    def maintain(self) -> None:
        """The kubelet dials each new socket, and all as it starts. One that it has passed over is made anew."""
        with self._lifecycle:
            if not self.listening:
                return
            kubelet, now = sockets.identity(self._kubelet_socket), self._clock.monotonic()
            if kubelet != self._awaited or self.registered:
                self._awaited, self._wait, self._wait_ends_at = kubelet, _FIRST_WAIT_SECONDS, now + _FIRST_WAIT_SECONDS
            is_gone = self._listening_on is None or sockets.identity(self._socket) != self._listening_on
            if is_gone or now >= self._wait_ends_at:
                self._wait = _FIRST_WAIT_SECONDS if is_gone else min(2 * self._wait, _LONGEST_WAIT_SECONDS)
                self._wait_ends_at = now + self._wait
                self._listen()

    def stop(self) -> None:
        with self._lifecycle:
            self.listening = False
            self._stop_server()

    def _stop_server(self) -> None:
        if self._server is not None:
            # gRPC removes the socket's path as it stops, so it must be done before the next server binds.
            self._server.stop(None).wait()
        self._server = self._listening_on = self._registered_with = None

    def _listen(self) -> None:
        self._stop_server()
        if not self._socket.parent.is_dir():
            self._failure = f"the kubelet has not made {self._paths.on_host(self._socket.parent)}"
            return
        info = registration_api.PluginInfo(
            type=PLUGIN_TYPE, name=self._driver, supported_versions=[DRA_SERVICE, HEALTH_SERVICE]
        )
        handlers = [
            registration_methods.GET_INFO.served_by(lambda _request, _context: info),
            registration_methods.NOTIFY_REGISTRATION_STATUS.served_by(self._note_registration),
            methods.NODE_PREPARE_RESOURCES.served_by(self._prepare),
            methods.NODE_UNPREPARE_RESOURCES.served_by(self._unprepare),
            health_methods.NODE_WATCH_RESOURCES.served_by(self._watch_health),
        ]
        try:
            self._server = rpc.listen(self._socket, handlers)
        except OSError as error:
            self._failure = str(error)
        else:
            self._listening_on = sockets.identity(self._socket)

    def _note_registration(
        self, status: registration_api.RegistrationStatus, _context: grpc.ServicerContext
    ) -> registration_api.RegistrationStatusResponse:
        if status.plugin_registered:
            _log.info("registered the DRA driver %s with the kubelet", self._driver)
            self._registered_with, self._failure = sockets.identity(self._kubelet_socket), ""
        else:
            self._registered_with, self._failure = None, f"the kubelet refuses the DRA driver: {status.error}"
        self._on_registration()
        return registration_api.RegistrationStatusResponse()

    def _prepare(
        self, request: api.NodePrepareResourcesRequest, context: grpc.ServicerContext
    ) -> api.NodePrepareResourcesResponse:
        response, cancelled = api.NodePrepareResourcesResponse(), threading.Event()
        if not context.add_callback(cancelled.set):
            return response
        for claim in request.claims:
            try:
                response.claims[claim.uid].devices.extend(self._handler.prepare(claim, cancelled))
            except RefusedError as error:
                _log.warning("refused claim %s/%s: %s", claim.namespace, claim.name, error)
                response.claims[claim.uid].error = str(error)
        return response

    def _unprepare(
        self, request: api.NodeUnprepareResourcesRequest, _context: grpc.ServicerContext
    ) -> api.NodeUnprepareResourcesResponse:
        for claim in request.claims:
            self._handler.unprepare(claim)
        return api.NodeUnprepareResourcesResponse(
            claims={claim.uid: api.NodeUnprepareResourceResponse() for claim in request.claims}
        )

    def _watch_health(
        self, _request: health_api.NodeWatchResourcesRequest, context: grpc.ServicerContext
    ) -> Iterator[health_api.NodeWatchResourcesResponse]:
        changed = threading.Event()

        def ended() -> None:
            self._streams.discard(changed)
            changed.set()

        self._streams.add(changed)
        if not context.add_callback(ended):
            ended()
        while changed in self._streams:
            yield self._health_report()
            self._clock.wait(changed, _HEALTH_SECONDS)
            changed.clear()

    def _health_report(self) -> health_api.NodeWatchResourcesResponse:
        now, states = int(self._clock.time()), health_api.DeviceHealth
        devices = [
            health_api.DeviceHealth(
                device=health_api.DeviceIdentifier(pool_name=self._pool, device_name=name),
                health=states.HEALTHY if is_healthy else states.UNHEALTHY,
                last_updated_time=now,
            )
            for name, is_healthy in sorted(self._health.items())
        ]
        return health_api.NodeWatchResourcesResponse(devices=devices)
