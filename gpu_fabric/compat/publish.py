"""The names of `gpu_fabric.publish.__all__`, with the first release's signatures, over today's code."""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from gpu_fabric.clock import Clock
from gpu_fabric.fabric import Board, FabricError
from gpu_fabric.host import Host
from gpu_fabric.outcome import Outcome
from gpu_fabric.pci import Inventory, UsableGroup
from gpu_fabric.plan.publishers import SeenAs
from gpu_fabric.publish import errors, publisher, stock
from gpu_fabric.publish.claims.ledger import GrantStatus
from gpu_fabric.publish.device_plugin import plugin, servers
from gpu_fabric.publish.device_plugin.offer import Pause, ResourceNames
from gpu_fabric.publish.kubelet import rivals
from gpu_fabric.publish.kubelet.api.deviceplugin_pb2 import ContainerAllocateResponse
from gpu_fabric.publish.kubelet.plugin_server import PluginServer, allocate_response
from gpu_fabric.publish.kubelet.pod_resources import PodResourcesClient
from gpu_fabric.publish.kubelet.sockets import KubeletPaths
from gpu_fabric.publish.workloads import find_workloads

_TABLE_SECONDS = 60

Granted = GrantStatus
KubeletError = errors.KubeletError
PatchStatus = publisher.PatchStatus
Publisher = rivals.OtherPublisher
PublisherKind = SeenAs
RecordError = errors.RecordError
RefusedError = errors.RefusedError
publishers = rivals.scan


@dataclass(frozen=True)
class Terms(ResourceNames):
    """A pool's resource names. `partitions` is by size; with `layout`, only those partitions are offered."""

    layout: tuple[int, ...] | None = None
    kata: bool = False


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


@dataclass(frozen=True)
class _Handler:
    allocator: Allocator

    def prefer(self, resource: str, available: Sequence[str], required: Sequence[str], size: int) -> Sequence[str]:
        return self.allocator.prefer(resource, available, required, size)

    def allocate(self, resource: str, ids: Sequence[str]) -> ContainerAllocateResponse:
        edits = self.allocator.allocate(resource, ids)
        return allocate_response(envs=edits.env, nodes=edits.nodes, cdi_devices=edits.cdi_devices)

    def pre_start(self, resource: str, ids: Sequence[str]) -> None:
        self.allocator.pre_start(resource, ids)


class Endpoint(PluginServer):
    """One resource's device plugin server. Call `maintain` about once a second."""

    def __init__(
        self,
        host_root: Path,
        resource: str,
        allocator: Allocator,
        *,
        socket_name: str | None = None,
        on_stream: Callable[[], None] = lambda: None,
    ) -> None:
        name = socket_name or servers.socket_name(resource)
        super().__init__(KubeletPaths(host_root), name, resource, _Handler(allocator), Clock(), on_stream)

    @property
    def problem(self) -> str:
        """Why the last attempt to listen or register failed, or nothing."""
        return str(self.error or "")


class PodResources(PodResourcesClient):
    """A thread-safe client of the kubelet's pod resources API. Raises `KubeletError`."""

    def __init__(self, host_root: Path, own_pod: str) -> None:
        super().__init__(KubeletPaths(host_root), own_pod, Clock())


class DevicePlugin:
    """Our device plugin with claims of its own. Call it from one thread; `grants` from any.

    `wake` is called when `serve` or `grants` would give another answer. Raises RecordError or HostError at first.
    """

    def __init__(
        self, host: Host, state_dir: Path, kubelet: PodResources, patch_status: PatchStatus, wake: Callable[[], None]
    ) -> None:
        self._services = publisher.Services.build(host, state_dir, kubelet, patch_status, wake)
        self._services.file.load()
        self._plugin = plugin.build(self._services)

    def serve(
        self, terms: Terms, inventory: Inventory, groups: Sequence[UsableGroup], board: Board | None, closed: str = ""
    ) -> Outcome:
        """Offer these groups. With a reason in `closed`, serve only the pods that have their devices already."""
        settings = plugin.PluginSettings(terms, terms.layout, terms.kata)
        if board is not None and terms.partitions:
            with contextlib.suppress(FabricError):  # the board remembers it, and the outcome tells it
                board.refresh(_TABLE_SECONDS)
        usable = publisher.Usable(inventory, groups, board)
        return self._plugin.publish(settings, usable, Pause(closed) if closed else None)

    def stand_back(self, why: str) -> None:
        """Grant nothing new until the next `serve`."""
        self._plugin.pause(Pause(why))

    def withdraw(self, board: Board | None = None) -> Outcome:
        """Undo everything, once no pod holds anything."""
        if board is not None:
            self._services.partitions.use_board(board)
        return stock.finish_partitions(self._services, self._plugin.withdraw())

    def workloads(self, inventory: Inventory, addresses: Collection[str]) -> list[str] | None:
        """The pods and processes that use these GPUs, or hold a grant. None while the kubelet cannot say."""
        return find_workloads(self._services, [self._plugin], inventory, addresses)

    def grants(self) -> list[Granted]:
        return self._services.claims.statuses()

    def offered(self) -> dict[str, int]:
        """Each resource's healthy devices, held or free."""
        return self._plugin.offered()

    def close(self) -> None:
        """Stop serving. Grants, partitions, CDI files and the Node stay as they are."""
        self._plugin.close()
        self._services.mender.close()
        self._services.partitions.close()
