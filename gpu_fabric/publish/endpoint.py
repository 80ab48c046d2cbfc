"""One extended resource's device plugin server, kept registered with the kubelet."""

import hashlib
import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import grpc

from gpu_fabric.publish import wire

_log = logging.getLogger(__name__)

OWN_SOCKET_PREFIX = "gpu-fabric-"
_OPTIONS = {"pre_start_required": True, "preferred_allocation_available": True}
_REGISTER_SECONDS = 5.0
# The kubelet opens its stream only after Register has returned.
_STREAM_SECONDS = 3.0


class RefusedError(Exception):
    """The kubelet is told no. It shows the text on the pod."""


@dataclass(frozen=True)
class Edits:
    """What a container gets with its devices."""

    env: Mapping[str, str] = field(default_factory=dict)
    nodes: Sequence[str] = ()
    cdi_devices: Sequence[str] = ()


class Allocator(Protocol):
    """Answers the kubelet, from several threads at once. Each method may raise `RefusedError`."""

    def prefer(self, resource: str, available: Sequence[str], required: Sequence[str], size: int) -> Sequence[str]: ...

    def allocate(self, resource: str, ids: Sequence[str]) -> Edits: ...

    def pre_start(self, resource: str, ids: Sequence[str]) -> None: ...


class Endpoint:
    """Call `maintain` about once a second: it listens and registers again after a kubelet restart."""

    def __init__(
        self,
        host_root: Path,
        resource: str,
        allocator: Allocator,
        *,
        socket_name: str | None = None,
        on_stream: Callable[[], None] = lambda: None,
    ) -> None:
        self.resource = resource
        self.problem = ""
        """Why the last attempt to listen or register failed."""
        self.streams_opened = 0
        digest = hashlib.sha256(resource.encode()).hexdigest()[:10]
        self._socket = host_root / wire.PLUGIN_FOLDER / (socket_name or f"{OWN_SOCKET_PREFIX}{digest}.sock")
        self._kubelet = host_root / wire.REGISTRATION_SOCKET
        self._allocator = allocator
        self._on_stream = on_stream
        self._lifecycle = threading.Lock()
        self._server: grpc.Server | None = None
        self._listening_on: tuple[int, int] | None = None
        self._register_after = 0.0
        self._stopped = False
        self._changed = threading.Condition()
        self._health: dict[str, bool] = {}
        self._sent: dict[object, dict[str, bool] | None] = {}

    @property
    def connected(self) -> bool:
        return bool(self._sent)

    def offer(self, health: Mapping[str, bool]) -> None:
        """Set the whole list: each device ID, and whether it may be granted."""
        with self._changed:
            self._health = dict(health)
            self._changed.notify_all()

    def flush(self, seconds: float = 1.0) -> None:
        """Wait until the list has gone out on every open stream."""
        with self._changed:
            self._changed.wait_for(lambda: all(sent == self._health for sent in self._sent.values()), seconds)

    def maintain(self) -> None:
        with self._lifecycle:
            if self._stopped:
                return
            try:
                if self._server is None or wire.identity(self._socket) != self._listening_on:
                    self._listen()
                if not self.connected and time.monotonic() >= self._register_after:
                    self._register()
            except OSError as error:
                self.problem = str(error)
            except grpc.RpcError as error:
                refused = error.code() == grpc.StatusCode.UNKNOWN
                self.problem = (
                    f"the kubelet refuses it: {error.details()}" if refused else "the kubelet does not answer"
                )

    def stop(self) -> None:
        with self._lifecycle:
            self._stopped = True
            self._stop_server()

    def _stop_server(self) -> None:
        if self._server is not None:
            # gRPC removes the socket's path as it stops, so it must be done before the next server binds.
            self._server.stop(None).wait()
            self._server = None

    def _listen(self) -> None:
        self._stop_server()
        if not self._socket.parent.is_dir():
            raise OSError(f"the kubelet has not made /{wire.PLUGIN_FOLDER}")
        self._server = wire.listen(
            self._socket,
            {
                wire.GET_OPTIONS: lambda _request, _context: _OPTIONS,
                wire.LIST_AND_WATCH: self._watch,
                wire.PREFER: self._answering(self._prefer),
                wire.ALLOCATE: self._answering(self._allocate),
                wire.PRE_START: self._answering(self._pre_start),
            },
        )
        self._listening_on = wire.identity(self._socket)
        self._register_after = 0.0

    def _register(self) -> None:
        fields = {
            "version": wire.API_VERSION,
            "endpoint": self._socket.name,
            "resource": self.resource,
            "options": _OPTIONS,
        }
        with wire.connect(self._kubelet) as channel:
            wire.REGISTER.call(channel, fields, timeout=_REGISTER_SECONDS)
        self._register_after = time.monotonic() + _STREAM_SECONDS
        self.problem = ""
        _log.info("registered %s with the kubelet", self.resource)

    def _watch(self, _request: Any, context: grpc.ServicerContext) -> Iterator[wire.Fields]:
        stream = object()

        def ended() -> None:
            with self._changed:
                self._sent.pop(stream, None)
                self._changed.notify_all()
            self._register_after = 0.0
            self._on_stream()

        with self._changed:
            if not context.add_callback(ended):
                return
            self._sent[stream] = None
            self.streams_opened += 1
        while True:
            with self._changed:
                self._changed.wait_for(lambda: stream not in self._sent or self._sent[stream] != self._health)
                if stream not in self._sent:
                    return
                health, first = self._health, self._sent[stream] is None
            yield {"devices": [{"id": i, "health": wire.HEALTHY if ok else wire.UNHEALTHY} for i, ok in health.items()]}
            with self._changed:
                if stream in self._sent:
                    self._sent[stream] = health
                self._changed.notify_all()
            if first:
                self._on_stream()

    def _answering(self, answer: Callable[[Any], wire.Fields]) -> wire.Handler:
        def handle(request: Any, context: grpc.ServicerContext) -> wire.Fields:
            try:
                return answer(request)
            except RefusedError as error:
                _log.warning("refused a request for %s: %s", self.resource, error)
                context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))

        return handle

    def _prefer(self, request: Any) -> wire.Fields:
        return {
            "containers": [
                {"ids": self._allocator.prefer(self.resource, sorted(wish.available), sorted(wish.required), wish.size)}
                for wish in request.containers
            ]
        }

    def _allocate(self, request: Any) -> wire.Fields:
        granted = [self._allocator.allocate(self.resource, sorted(container.ids)) for container in request.containers]
        return {
            "containers": [
                {
                    "env": [{"key": key, "value": value} for key, value in edits.env.items()],
                    "nodes": [{"container_path": path, "host_path": path, "permissions": "rw"} for path in edits.nodes],
                    "cdi_devices": [{"name": name} for name in edits.cdi_devices],
                }
                for edits in granted
            ]
        }

    def _pre_start(self, request: Any) -> wire.Fields:
        self._allocator.pre_start(self.resource, sorted(request.ids))
        return {}
