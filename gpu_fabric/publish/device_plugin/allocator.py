"""Answers the kubelet's requests for devices."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace

from gpu_fabric.clock import Clock
from gpu_fabric.publish.claims.ledger import Claims
from gpu_fabric.publish.claims.record import Grant
from gpu_fabric.publish.device_plugin.offer import Offer, Pause, Usage
from gpu_fabric.publish.device_plugin.tracker import PodTracker
from gpu_fabric.publish.errors import KubeletError, RefusedError
from gpu_fabric.publish.kubelet.api.deviceplugin_pb2 import ContainerAllocateResponse
from gpu_fabric.publish.kubelet.device_ids import address_of, device_id
from gpu_fabric.publish.kubelet.plugin_server import allocate_response

# Allocate holds up every other pod of the node, so it waits no longer than this for Fabric Manager.
_KATA_ACTIVATION_SECONDS = 10.0


class Allocator:
    """The `RequestHandler` of all our resources: it applies the current offer, and records the result in `claims`.

    `on_grant` is called, with no lock held, after a grant is made.
    """

    def __init__(self, claims: Claims, tracker: PodTracker, clock: Clock, on_grant: Callable[[], None]) -> None:
        self._claims, self._tracker, self._clock, self._on_grant = claims, tracker, clock, on_grant
        self._lock = threading.RLock()
        self._offer = Offer(pause=Pause("the agent is starting"))
        self._occupied: frozenset[str] = frozenset()

    def state(self) -> tuple[Offer, Usage]:
        with self._lock:
            return self._offer, Usage(self._claims.grants("plugin"), self._occupied)

    def set_offer(self, offer: Offer, occupied: frozenset[str] = frozenset()) -> None:
        """Replace the offer. Once this returns, every grant made under the previous one is in `claims`."""
        with self._lock:
            self._offer, self._occupied = offer, occupied

    def pause(self, pause: Pause) -> None:
        """Grant nothing new until the next `set_offer`."""
        with self._lock:
            self._offer = replace(self._offer, pause=pause)

    def prefer(self, resource: str, available: Sequence[str], required: Sequence[str], size: int) -> Sequence[str]:
        if resource == self._offer.names.audio:
            return [*required, *(i for i in available if i not in required)][:size]
        # The scheduler learns that a pod has ended before our next poll would.
        with contextlib.suppress(KubeletError):
            self._tracker.poll()
        offer, usage = self.state()
        chosen = offer.choose(resource, _addresses(available), _addresses(required), size, usage)
        return [device_id(address) for address in chosen]

    def allocate(self, resource: str, ids: Sequence[str]) -> ContainerAllocateResponse:
        if resource == self._offer.names.audio:
            return allocate_response()
        gpus = frozenset(_addresses(ids))
        with self._tracker.admitting(resource) as owner:
            with self._lock:
                offer, usage = self.state()
                offer.check(resource, gpus, usage)
                # The kubelet hands a resource's devices out again only once their pod has ended.
                grant = self._claims.reserve(owner, gpus, has_ended=lambda other: other.resource == resource)
            self._on_grant()
            if offer.kata and grant.is_partition and not grant.predecessors:
                self._prepare_before_sandbox(grant)
        if offer.kata:
            return allocate_response(nodes=grant.nodes, cdi_devices=[f"{resource}={each}" for each in ids])
        return allocate_response(envs=_kubevirt_envs(offer, grant), nodes=grant.nodes)

    def pre_start(self, resource: str, ids: Sequence[str]) -> None:
        if resource == self._offer.names.audio:
            return
        addresses = _addresses(ids)
        if not self._claims.overlapping(resource, addresses):
            with contextlib.suppress(KubeletError):
                self._tracker.poll()
        grant = next(iter(self._claims.overlapping(resource, addresses)), None)
        if grant is None:
            raise RefusedError(f"the kubelet does not list {', '.join(addresses)} for any lasting container yet")
        self._claims.prepare(grant.owner, frozenset(grant.addresses))

    def _prepare_before_sandbox(self, grant: Grant) -> None:
        """Activate a partition during admission, since Kata boots the VM before PreStartContainer is called."""
        ended = threading.Event()

        def attempt() -> None:
            try:
                with contextlib.suppress(RefusedError):  # PreStartContainer tries again, and reports it
                    self._claims.prepare(grant.owner, frozenset(grant.addresses))
            finally:
                ended.set()

        threading.Thread(target=attempt, name="partition activation", daemon=True).start()
        self._clock.wait(ended, _KATA_ACTIVATION_SECONDS)


def _addresses(ids: Sequence[str]) -> tuple[str, ...]:
    return tuple(sorted(address_of(identifier) or identifier for identifier in ids))


def _kubevirt_envs(offer: Offer, grant: Grant) -> dict[str, str]:
    """The variables in which KubeVirt looks for PCI addresses."""
    # The audio variable is set with the GPUs', because separate requests could not be matched to one card.
    audio = [address for gpu in grant.addresses for address in offer.devices[gpu].audio]
    lists = {grant.resource: list(grant.addresses)}
    if offer.names.audio and audio:
        lists[offer.names.audio] = audio
    return {
        f"PCI_RESOURCE_{resource.upper().replace('/', '_').replace('.', '_')}": ",".join(addresses)
        for resource, addresses in lists.items()
    }
