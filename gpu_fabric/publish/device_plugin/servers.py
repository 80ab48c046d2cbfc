"""The device plugin servers of one node, and the lists that they show the kubelet."""

import hashlib
import threading
from collections.abc import Callable, Collection, Mapping

from gpu_fabric.host import Host
from gpu_fabric.publish.device_plugin.allocator import Allocator
from gpu_fabric.publish.device_plugin.offer import Offer, Usage
from gpu_fabric.publish.device_plugin.status_patcher import Counts
from gpu_fabric.publish.errors import KubeletError
from gpu_fabric.publish.kubelet import sockets
from gpu_fabric.publish.kubelet.device_ids import device_id
from gpu_fabric.publish.kubelet.plugin_server import PluginServer
from gpu_fabric.publish.kubelet.pod_resources import PodResourcesClient

_READ_BACK_DELAYS = (0, 0.02, 0.05, 0.1, 0.2, 0.4)


def socket_name(resource: str) -> str:
    """The name of our socket for a resource. It holds a digest, since a resource's name can be too long for one."""
    return f"{sockets.OWN_PREFIX}{hashlib.sha256(resource.encode()).hexdigest()[:10]}.sock"


class Servers:
    """A `PluginServer` for each resource on offer. Thread-safe, but `arrange`, `retire` and `stop` share one thread.

    `on_stream` is called when the kubelet has connected to one, or has gone.
    """

    def __init__(self, host: Host, allocator: Allocator, on_stream: Callable[[], None]) -> None:
        self._host, self._allocator, self._on_stream = host, allocator, on_stream
        self._lock = threading.Lock()
        self._servers: dict[str, PluginServer] = {}

    @property
    def resources(self) -> frozenset[str]:
        return frozenset(self._servers)

    def arrange(self) -> None:
        """Serve each resource that has devices. One that the pool has dropped stays for as long as a pod holds it."""
        offer, usage = self._allocator.state()
        desired = {name for name in offer.names.served if offer.health(name, usage) or name in self._servers}
        desired |= {grant.resource for grant in usage.grants}
        self.retire(self.resources - desired)
        added = {resource: self._new_server(resource) for resource in desired - self.resources}
        with self._lock:
            self._servers = dict(sorted((self._servers | added).items()))
        self.refresh()

    def refresh(self) -> None:
        """Send the current lists, and wait until they are on their way."""
        with self._lock:
            servers = self._servers
            offer, usage = self._allocator.state()
            for resource, health in self._lists(offer, usage).items():
                servers[resource].offer(health, {device_id(a): near for a, near in offer.hints(resource).items()})
        for server in servers.values():
            server.flush()

    def maintain(self) -> None:
        for server in self._servers.values():
            server.maintain()

    def healthy(self) -> dict[str, frozenset[str]]:
        lists = self._lists(*self._allocator.state())
        return {resource: frozenset(i for i, ok in health.items() if ok) for resource, health in lists.items()}

    def counts(self) -> Counts | None:
        """What the Node's status should say. None while the kubelet does not have our lists."""
        self.refresh()
        servers = self._servers.values()
        if not all(server.connected for server in servers):
            return None
        offer, usage = self._allocator.state()
        lists = {r: health for r, health in self._lists(offer, usage).items() if r in offer.names.served}
        counter = {offer.names.counter: offer.slots(usage)} if offer.names.counter else {}
        return Counts(
            {resource: len(health) for resource, health in lists.items()} | counter,
            {resource: sum(health.values()) for resource, health in lists.items()} | counter,
            sum(server.streams_opened for server in servers),
            offer.names.counter,
        )

    def read_back(self, kubelet: PodResourcesClient) -> None:
        """Raise KubeletError unless the kubelet's devices are, within a moment, the ones that we offer."""
        for delay in _READ_BACK_DELAYS:
            self._host.clock.sleep(delay)
            if refused := next((each for each in self._servers.values() if each.error and not each.connected), None):
                raise KubeletError(f"{refused.resource} is not registered: {refused.error}")
            seen = kubelet.allocatable()
            behind = [
                resource
                for resource, ids in self.healthy().items()
                if seen.get(resource, frozenset()) != ids or not self._servers[resource].connected
            ]
            if not behind:
                return
        raise KubeletError(f"the kubelet does not show the devices of {', '.join(behind)} yet")

    def retire(self, resources: Collection[str]) -> None:
        """Stop servers for good. Their lists are emptied first, or the kubelet keeps the capacity for five minutes."""
        for server in self._take(resources):
            server.offer({})
            server.flush()
            server.stop()

    def stop(self) -> None:
        for server in self._take(self.resources):
            server.stop()

    def _take(self, resources: Collection[str]) -> list[PluginServer]:
        with self._lock:
            taken = [self._servers[resource] for resource in resources]
            self._servers = {r: server for r, server in self._servers.items() if r not in resources}
        return taken

    def _new_server(self, resource: str) -> PluginServer:
        paths, clock = sockets.KubeletPaths.of(self._host), self._host.clock
        return PluginServer(paths, socket_name(resource), resource, self._allocator, clock, self._on_stream)

    def _lists(self, offer: Offer, usage: Usage) -> dict[str, Mapping[str, bool]]:
        return {
            resource: {device_id(address): ok for address, ok in offer.health(resource, usage).items()}
            for resource in self._servers
        }
