"""The device plugin server of one extended resource, kept registered with the kubelet."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Protocol

import grpc

from gpu_fabric.clock import Clock
from gpu_fabric.publish.errors import KubeletError, RefusedError
from gpu_fabric.publish.kubelet import rpc, sockets
from gpu_fabric.publish.kubelet.api import deviceplugin_pb2 as api
from gpu_fabric.publish.kubelet.api import deviceplugin_pb2_methods as methods

_log = logging.getLogger(__name__)

API_VERSION = "v1beta1"
HEALTHY = "Healthy"
UNHEALTHY = "Unhealthy"

_OPTIONS = api.DevicePluginOptions(pre_start_required=True, get_preferred_allocation_available=True)
_REGISTER_SECONDS = 5.0
# The kubelet opens its stream only after Register has returned.
_STREAM_SECONDS = 3.0

_List = dict[str, tuple[bool, tuple[int, ...]]]  # by device ID, whether it is healthy, and its NUMA nodes


class RequestHandler(Protocol):
    """Answers the kubelet's requests for devices, from several threads at once. Each method may raise RefusedError."""

    def prefer(self, resource: str, available: Sequence[str], required: Sequence[str], size: int) -> Sequence[str]: ...

    def allocate(self, resource: str, ids: Sequence[str]) -> api.ContainerAllocateResponse: ...

    def pre_start(self, resource: str, ids: Sequence[str]) -> None: ...


def allocate_response(
    *, envs: Mapping[str, str] | None = None, nodes: Iterable[str] = (), cdi_devices: Iterable[str] = ()
) -> api.ContainerAllocateResponse:
    """What a container gets with its devices. Each of `nodes` is writable, at the same path as on the host."""
    return api.ContainerAllocateResponse(
        envs=envs,
        devices=[api.DeviceSpec(container_path=path, host_path=path, permissions="rw") for path in nodes],
        cdi_devices=[api.CDIDevice(name=name) for name in cdi_devices],
    )


def _device(identifier: str, healthy: bool, numa: tuple[int, ...]) -> api.Device:
    # Even an empty topology makes the kubelet align the resource.
    topology = api.TopologyInfo(nodes=[api.NUMANode(ID=node) for node in numa]) if numa else None
    return api.Device(ID=identifier, health=HEALTHY if healthy else UNHEALTHY, topology=topology)


class PluginServer:
    """One resource's server. Call `maintain` about once a second: it registers again after a kubelet restart.

    `on_stream` is called when the kubelet has opened or closed its stream of device lists.
    """

    def __init__(
        self,
        paths: sockets.KubeletPaths,
        socket_name: str,
        resource: str,
        handler: RequestHandler,
        clock: Clock,
        on_stream: Callable[[], None] = lambda: None,
    ) -> None:
        self.resource = resource
        self.error: KubeletError | None = None
        """Why the last attempt to listen or register failed."""
        self.streams_opened = 0
        self._paths, self._socket, self._kubelet = paths, paths.device_plugins / socket_name, paths.registration
        self._handler, self._clock, self._on_stream = handler, clock, on_stream
        self._lifecycle = threading.Lock()
        self._server: grpc.Server | None = None
        self._listening_on: tuple[int, int] | None = None
        self._register_after = 0.0
        self._stopped = False
        self._changed = threading.Condition()
        self._listed: _List = {}
        self._sent: dict[object, _List | None] = {}
        self._all_sent = threading.Event()
        self._all_sent.set()

    @property
    def connected(self) -> bool:
        return bool(self._sent)

    def offer(self, health: Mapping[str, bool], numa: Mapping[str, tuple[int, ...]] | None = None) -> None:
        """Set the whole list: each device ID, whether it may be granted, and any NUMA nodes that it is near."""
        with self._changing_streams():
            self._listed = {each: (ok, (numa or {}).get(each, ())) for each, ok in health.items()}

    def flush(self, seconds: float = 1.0) -> None:
        """Wait until the list has gone out on every open stream."""
        self._clock.wait(self._all_sent, seconds)

    def maintain(self) -> None:
        with self._lifecycle:
            if self._stopped:
                return
            try:
                # A kubelet that starts removes every socket, perhaps before we had looked at our new one.
                if self._listening_on is None or sockets.identity(self._socket) != self._listening_on:
                    self._listen()
                if not self.connected and self._clock.monotonic() >= self._register_after:
                    self._register()
            except OSError as error:
                self.error = KubeletError(str(error))
            except grpc.RpcError as error:
                refused = error.code() == grpc.StatusCode.UNKNOWN
                cause = f"refuses it: {error.details()}" if refused else "does not answer"
                self.error = KubeletError(f"the kubelet {cause}")

    def stop(self) -> None:
        with self._lifecycle:
            self._stopped = True
            self._stop_server()

    def _stop_server(self) -> None:
        if self._server is not None:
            # gRPC removes the socket's path as it stops, so it must be done before the next server binds.
            self._server.stop(None).wait()
        self._server = self._listening_on = None

    def _listen(self) -> None:
        self._stop_server()
        if not self._socket.parent.is_dir():
            raise OSError(f"the kubelet has not made {self._paths.on_host(self._socket.parent)}")
        handlers = [
            methods.GET_DEVICE_PLUGIN_OPTIONS.served_by(lambda _request, _context: _OPTIONS),
            methods.LIST_AND_WATCH.served_by(self._watch),
            methods.GET_PREFERRED_ALLOCATION.served_by(self._prefer),
            methods.ALLOCATE.served_by(self._allocate),
            methods.PRE_START_CONTAINER.served_by(self._pre_start),
        ]
        self._server = rpc.listen(self._socket, handlers)
        self._listening_on = sockets.identity(self._socket)
        self._register_after = 0.0

    def _register(self) -> None:
        request = api.RegisterRequest(
            version=API_VERSION, endpoint=self._socket.name, resource_name=self.resource, options=_OPTIONS
        )
        with rpc.connect(self._kubelet) as channel:
            methods.REGISTER.call(channel, request, timeout=_REGISTER_SECONDS)
        self._register_after = self._clock.monotonic() + _STREAM_SECONDS
        self.error = None
        _log.info("registered %s with the kubelet", self.resource)

    @contextlib.contextmanager
    def _changing_streams(self) -> Iterator[None]:
        """Guards a change to the list, or to what a stream has been sent, and wakes whoever waits for one."""
        with self._changed:
            yield
            if all(sent == self._listed for sent in self._sent.values()):
                self._all_sent.set()
            else:
                self._all_sent.clear()
            self._changed.notify_all()

    def _watch(self, _request: api.Empty, context: grpc.ServicerContext) -> Iterator[api.ListAndWatchResponse]:
        stream = object()

        def ended() -> None:
            with self._changing_streams():
                self._sent.pop(stream, None)
            self._register_after = 0.0
            self._on_stream()

        with self._changing_streams():
            if not context.add_callback(ended):
                return
            self._sent[stream] = None
            self.streams_opened += 1
        while True:
            with self._changed:
                self._changed.wait_for(lambda: stream not in self._sent or self._sent[stream] != self._listed)
                if stream not in self._sent:
                    return
                listed, first = self._listed, self._sent[stream] is None
            yield api.ListAndWatchResponse(devices=[_device(each, *state) for each, state in listed.items()])
            with self._changing_streams():
                if stream in self._sent:
                    self._sent[stream] = listed
            if first:
                self._on_stream()

    @contextlib.contextmanager
    def _reporting_refusal(self, context: grpc.ServicerContext) -> Iterator[None]:
        try:
            yield
        except RefusedError as error:
            _log.warning("refused a request for %s: %s", self.resource, error)
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))

    def _prefer(
        self, request: api.PreferredAllocationRequest, context: grpc.ServicerContext
    ) -> api.PreferredAllocationResponse:
        response = api.PreferredAllocationResponse()
        with self._reporting_refusal(context):
            for each in request.container_requests:
                available, required = sorted(each.available_deviceIDs), sorted(each.must_include_deviceIDs)
                preferred = self._handler.prefer(self.resource, available, required, each.allocation_size)
                response.container_responses.add(deviceIDs=preferred)
        return response

    def _allocate(self, request: api.AllocateRequest, context: grpc.ServicerContext) -> api.AllocateResponse:
        with self._reporting_refusal(context):
            granted = [self._handler.allocate(self.resource, sorted(c.devices_ids)) for c in request.container_requests]
        return api.AllocateResponse(container_responses=granted)

    def _pre_start(
        self, request: api.PreStartContainerRequest, context: grpc.ServicerContext
    ) -> api.PreStartContainerResponse:
        with self._reporting_refusal(context):
            self._handler.pre_start(self.resource, sorted(request.devices_ids))
        return api.PreStartContainerResponse()
