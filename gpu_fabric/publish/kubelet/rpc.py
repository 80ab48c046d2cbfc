"""Typed gRPC calls and servers on Unix sockets."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import grpc
from google.protobuf.message import Message

_LONGEST_SOCKET_PATH = 107

_Request = TypeVar("_Request", bound=Message)
_Response = TypeVar("_Response", bound=Message)


@dataclass(frozen=True)
class _Method(Generic[_Request, _Response]):
    service: str
    name: str
    request: type[_Request]
    response: type[_Response]

    @property
    def path(self) -> str:
        return f"/{self.service}/{self.name}"


class Unary(_Method[_Request, _Response]):
    """A remote method with one response."""

    def call(self, channel: grpc.Channel, request: _Request, *, timeout: float | None) -> _Response:
        stub = channel.unary_unary(self.path, self.request.SerializeToString, self.response.FromString)
        return stub(request, timeout=timeout)

    def served_by(self, answer: Callable[[_Request, grpc.ServicerContext], _Response]) -> grpc.GenericRpcHandler:
        handler = grpc.unary_unary_rpc_method_handler(answer, self.request.FromString, self.response.SerializeToString)
        return grpc.method_handlers_generic_handler(self.service, {self.name: handler})


class Streaming(_Method[_Request, _Response]):
    """A remote method with a stream of responses."""

    def call(self, channel: grpc.Channel, request: _Request) -> Iterator[_Response]:
        return channel.unary_stream(self.path, self.request.SerializeToString, self.response.FromString)(request)

    def served_by(
        self, answer: Callable[[_Request, grpc.ServicerContext], Iterator[_Response]]
    ) -> grpc.GenericRpcHandler:
        handler = grpc.unary_stream_rpc_method_handler(answer, self.request.FromString, self.response.SerializeToString)
        return grpc.method_handlers_generic_handler(self.service, {self.name: handler})


def connect(socket: Path) -> grpc.Channel:
    # With the shared pool, a new channel would inherit the back-off of an old one to a kubelet that was down.
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.default_authority", "localhost")]
    # A kubelet that stops sends GOAWAY. gRPC would retry that without pause until the deadline, keeping every attempt.
    options.append(("grpc.enable_retries", 0))
    return grpc.insecure_channel(f"unix:{socket.absolute()}", options)


def listen(socket: Path, handlers: Sequence[grpc.GenericRpcHandler]) -> grpc.Server:
    """Start a server, replacing whatever socket was there. Raises OSError."""
    path = socket.absolute()
    if len(bytes(path)) > _LONGEST_SOCKET_PATH:
        raise OSError(f"{path} is longer than the {_LONGEST_SOCKET_PATH} bytes of a socket's path; use a shorter root")
    # Threads start on demand. Eight waiting containers and an open stream must not keep Allocate out.
    server = grpc.server(ThreadPoolExecutor(32), list(handlers))
    try:
        server.add_insecure_port(f"unix:{path}")
    except RuntimeError as error:
        raise OSError(f"cannot listen on {path}") from error
    server.start()
    return server
