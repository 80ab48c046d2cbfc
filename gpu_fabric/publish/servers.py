"""The device plugin servers of one node, and the lists that they show the kubelet."""

import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from gpu_fabric.publish import cdi
from gpu_fabric.publish.announcer import Counts
from gpu_fabric.publish.devices import device_id
from gpu_fabric.publish.endpoint import Endpoint
from gpu_fabric.publish.grants import Grantor
from gpu_fabric.publish.offer import Holdings, Offer
from gpu_fabric.publish.pod_resources import KubeletError, PodResources

_READ_BACK_PAUSES = (0.02, 0.05, 0.1, 0.2, 0.4)


class Servers:
    """Thread-safe, but `arrange` and `stop` belong to one thread. `on_stream`: the kubelet came or went."""

    def __init__(self, host_root: Path, grantor: Grantor, on_stream: Callable[[], None]) -> None:
        self._root = host_root
        self._grantor = grantor
        self._on_stream = on_stream
        self._lock = threading.Lock()
        self._endpoints: dict[str, Endpoint] = {}

    @property
    def resources(self) -> frozenset[str]:
        return frozenset(self._endpoints)

    def arrange(self) -> None:
        """Serve each resource that has devices. One that the pool has dropped stays for as long as a pod holds it."""
        offer, holdings = self._grantor.state()
        wanted = {resource for resource in offer.terms.served if offer.members(resource) or resource in self._endpoints}
        wanted |= {grant.resource for grant in holdings.grants}
        self._retire(self._endpoints.keys() - wanted)
        added = {r: Endpoint(self._root, r, self._grantor, on_stream=self._on_stream) for r in wanted - self.resources}
        with self._lock:
            self._endpoints = dict(sorted((self._endpoints | added).items()))
        self.refresh()

    def write_cdi_files(self) -> None:
        """Raises OSError."""
        offer, holdings = self._grantor.state()
        served = {*offer.terms.served, *(grant.resource for grant in holdings.grants)}
        specs = (cdi.spec(offer, r, offer.health(r, holdings)) for r in served) if offer.terms.kata else ()
        cdi.write(self._root, filter(None, specs))

    def refresh(self) -> None:
        """Send the current lists, and wait until they are on their way."""
        with self._lock:
            endpoints = self._endpoints
            for resource, health in self._lists(*self._grantor.state()).items():
                endpoints[resource].offer(health)
        for endpoint in endpoints.values():
            endpoint.flush()

    def maintain(self) -> None:
        for endpoint in self._endpoints.values():
            endpoint.maintain()

    def healthy(self) -> dict[str, frozenset[str]]:
        lists = self._lists(*self._grantor.state())
        return {resource: frozenset(i for i, ok in health.items() if ok) for resource, health in lists.items()}

    def counts(self) -> Counts | None:
        """What the Node's status should say. None while the kubelet does not have our lists."""
        self.refresh()
        endpoints = self._endpoints.values()
        if not endpoints or not all(endpoint.connected for endpoint in endpoints):
            return None
        offer, holdings = self._grantor.state()
        lists = {r: health for r, health in self._lists(offer, holdings).items() if r in offer.terms.served}
        counter = {offer.terms.counter: offer.slots(holdings)} if offer.terms.counter else {}
        return Counts(
            {resource: len(health) for resource, health in lists.items()} | counter,
            {resource: sum(health.values()) for resource, health in lists.items()} | counter,
            sum(endpoint.streams_opened for endpoint in endpoints),
        )

    def read_back(self, kubelet: PodResources) -> str:
        """Why the kubelet's devices are not the ones that we offer, or nothing if they are."""
        problem = ""
        for pause in (*_READ_BACK_PAUSES, 0):
            if refused := next((e for e in self._endpoints.values() if e.problem and not e.connected), None):
                return f"{refused.resource} is not registered: {refused.problem}"
            try:
                seen = kubelet.allocatable()
            except KubeletError as error:
                return str(error)
            behind = [
                resource
                for resource, ids in self.healthy().items()
                if seen.get(resource, frozenset()) != ids or not self._endpoints[resource].connected
            ]
            if not behind:
                return ""
            problem = f"the kubelet does not show the devices of {', '.join(behind)} yet"
            time.sleep(pause)
        return problem

    def stop(self, *, retire: bool) -> None:
        """`retire` empties the lists first, or the kubelet keeps their capacity for five minutes."""
        if retire:
            self._retire(self.resources)
        with self._lock:
            endpoints, self._endpoints = self._endpoints, {}
        for endpoint in endpoints.values():
            endpoint.stop()

    def _retire(self, resources: set[str] | frozenset[str]) -> None:
        with self._lock:
            retired = [self._endpoints[resource] for resource in resources]
            self._endpoints = {r: endpoint for r, endpoint in self._endpoints.items() if r not in resources}
        for endpoint in retired:
            endpoint.offer({})
            endpoint.flush()
            endpoint.stop()

    def _lists(self, offer: Offer, holdings: Holdings) -> dict[str, Mapping[str, bool]]:
        return {
            resource: {device_id(address): ok for address, ok in offer.health(resource, holdings).items()}
            for resource in self._endpoints
        }
