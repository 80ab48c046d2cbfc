"""The kubelet's device plugin and pod-resources APIs, built at run time from the fields that we use."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

API_VERSION = "v1beta1"
HEALTHY = "Healthy"
UNHEALTHY = "Unhealthy"

PLUGIN_FOLDER = "var/lib/kubelet/device-plugins"
REGISTRATION_SOCKET = f"{PLUGIN_FOLDER}/kubelet.sock"
POD_RESOURCES_SOCKET = "var/lib/kubelet/pod-resources/kubelet.sock"

_LONGEST_SOCKET_PATH = 107

# "number name type". A map travels as repeated pairs, so it is declared as such.
_MESSAGES = {
    "Empty": (),
    "Pair": ("1 key string", "2 value string"),
    "Options": ("1 pre_start_required bool", "2 preferred_allocation_available bool"),
    "Registration": ("1 version string", "2 endpoint string", "3 resource string", "4 options Options"),
    "Device": ("1 id string", "2 health string"),
    "DeviceList": ("1 devices Device[]",),
    "Ids": ("1 ids string[]",),
    "IdsByContainer": ("1 containers Ids[]",),
    "Wish": ("1 available string[]", "2 required string[]", "3 size int32"),
    "Wishes": ("1 containers Wish[]",),
    "DeviceNode": ("1 container_path string", "2 host_path string", "3 permissions string"),
    "CdiDevice": ("1 name string",),
    "Edits": ("1 env Pair[]", "3 nodes DeviceNode[]", "5 cdi_devices CdiDevice[]"),
    "EditsByContainer": ("1 containers Edits[]",),
    "Devices": ("1 resource string", "2 ids string[]"),
    "ClaimedDevice": ("1 cdi_devices CdiDevice[]", "2 driver string", "3 pool string", "4 device string"),
    "Claim": ("2 name string", "3 namespace string", "4 devices ClaimedDevice[]"),
    "Container": ("1 name string", "2 devices Devices[]", "5 claims Claim[]"),
    "Pod": ("1 name string", "2 namespace string", "3 containers Container[]"),
    "Pods": ("1 pods Pod[]",),
    "Allocatable": ("1 devices Devices[]",),
}


def _message_classes() -> dict[str, Any]:
    kinds = descriptor_pb2.FieldDescriptorProto
    scalars = {"string": kinds.TYPE_STRING, "bool": kinds.TYPE_BOOL, "int32": kinds.TYPE_INT32}
    file = descriptor_pb2.FileDescriptorProto(name="kubelet.proto", package="kubelet", syntax="proto3")
    for message_name, fields in _MESSAGES.items():
        described = file.message_type.add(name=message_name)
        for number, name, kind in map(str.split, fields):
            label = kinds.LABEL_REPEATED if kind.endswith("[]") else kinds.LABEL_OPTIONAL
            kind = kind.removesuffix("[]")
            field = described.field.add(name=name, number=int(number), label=label)
            field.type = scalars.get(kind, kinds.TYPE_MESSAGE)
            if kind not in scalars:
                field.type_name = f".kubelet.{kind}"
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"kubelet.{name}")) for name in _MESSAGES}


_CLASSES = _message_classes()

Fields = Mapping[str, Any]
Handler = Callable[[Any, grpc.ServicerContext], Fields | Iterator[Fields]]


@dataclass(frozen=True)
class Method:
    """One remote method. Messages are sent as plain mappings and received as protobuf objects."""

    service: str
    name: str
    request: str
    response: str
    streams: bool = False

    def call(self, channel: grpc.Channel, fields: Fields | None = None, *, timeout: float | None) -> Any:
        stub: Any = channel.unary_stream if self.streams else channel.unary_unary
        return stub(f"/{self.service}/{self.name}", _encoder(self.request), _CLASSES[self.response].FromString)(
            fields or {}, timeout=timeout
        )

    def _served_by(self, handler: Handler) -> Any:
        adapt = grpc.unary_stream_rpc_method_handler if self.streams else grpc.unary_unary_rpc_method_handler
        served = adapt(handler, _CLASSES[self.request].FromString, _encoder(self.response))
        return grpc.method_handlers_generic_handler(self.service, {self.name: served})


def _encoder(message: str) -> Callable[[Fields], bytes]:
    return lambda fields: bytes(_CLASSES[message](**fields).SerializeToString())


_PLUGIN = f"{API_VERSION}.DevicePlugin"
REGISTER = Method(f"{API_VERSION}.Registration", "Register", "Registration", "Empty")
GET_OPTIONS = Method(_PLUGIN, "GetDevicePluginOptions", "Empty", "Options")
LIST_AND_WATCH = Method(_PLUGIN, "ListAndWatch", "Empty", "DeviceList", streams=True)
PREFER = Method(_PLUGIN, "GetPreferredAllocation", "Wishes", "IdsByContainer")
ALLOCATE = Method(_PLUGIN, "Allocate", "IdsByContainer", "EditsByContainer")
PRE_START = Method(_PLUGIN, "PreStartContainer", "Ids", "Empty")
LIST_PODS = Method("v1.PodResourcesLister", "List", "Empty", "Pods")
LIST_ALLOCATABLE = Method("v1.PodResourcesLister", "GetAllocatableResources", "Empty", "Allocatable")


def connect(socket: Path) -> grpc.Channel:
    # With the shared pool, a new channel would inherit the back-off of an old one to a kubelet that was down.
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.default_authority", "localhost")]
    return grpc.insecure_channel(f"unix:{socket.absolute()}", options)


def listen(socket: Path, handlers: Mapping[Method, Handler]) -> grpc.Server:
    """Start a server, replacing whatever socket was there. Raises OSError."""
    path = socket.absolute()
    if len(bytes(path)) > _LONGEST_SOCKET_PATH:
        raise OSError(f"{path} is longer than the {_LONGEST_SOCKET_PATH} bytes of a socket's path; use a shorter root")
    # Threads start on demand. Eight waiting containers and an open stream must not keep Allocate out.
    server = grpc.server(ThreadPoolExecutor(32), [method._served_by(handler) for method, handler in handlers.items()])
    try:
        server.add_insecure_port(f"unix:{path}")
    except RuntimeError as error:
        raise OSError(f"cannot listen on {path}") from error
    server.start()
    return server


def identity(socket: Path) -> tuple[int, int] | None:
    """What tells a socket from its successor at the same path. Inode numbers alone are reused."""
    try:
        found = socket.stat()
    except OSError:
        return None
    return found.st_ino, found.st_mtime_ns
