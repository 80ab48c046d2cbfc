"""Answers the kubelet's requests for devices."""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from gpu_fabric.publish.activation import Activation
from gpu_fabric.publish.devices import VfioUsers, address_of, device_id
from gpu_fabric.publish.endpoint import Edits, RefusedError
from gpu_fabric.publish.ledger import Entry, Ledger
from gpu_fabric.publish.offer import Holdings, Offer
from gpu_fabric.publish.pod_resources import KubeletError, Listing, PodResources
from gpu_fabric.publish.record import Grant, RecordError

# Allocate holds up every other pod of the node, so it waits no longer than this for Fabric Manager.
_KATA_ACTIVATION_SECONDS = 10.0


class Grantor:
    """An `Allocator`. `on_change` is called, with no lock held, after a grant is made, named or released."""

    def __init__(
        self,
        ledger: Ledger,
        kubelet: PodResources,
        activation: Activation,
        users: VfioUsers,
        on_change: Callable[[], None],
    ) -> None:
        self._ledger = ledger
        self._kubelet = kubelet
        self._activation = activation
        self._users = users
        self._on_change = on_change
        self._following = threading.Lock()
        self._offer = Offer(closed="the agent is starting")
        self._occupied: frozenset[str] = frozenset()

    def state(self) -> tuple[Offer, Holdings]:
        with self._ledger.lock:
            return self._offer, Holdings([entry.grant for entry in self._ledger.entries], self._occupied)

    def set_offer(self, offer: Offer, occupied: frozenset[str] = frozenset()) -> None:
        """Once this returns, every grant made under the previous offer is in the ledger."""
        with self._ledger.lock:
            self._offer, self._occupied = offer, occupied

    def close_offer(self, why: str) -> None:
        with self._ledger.lock:
            self._offer = replace(self._offer, closed=why)

    def follow_kubelet(self) -> Listing:
        """Bring the ledger up to date. Raises KubeletError."""
        with self._following:
            listing = self._kubelet.pods()
            changed = self._ledger.follow(listing, self._offer.terms)
        if changed:
            self._activation.release_soon()
            self._on_change()
        return listing

    def prefer(self, resource: str, available: Sequence[str], required: Sequence[str], size: int) -> Sequence[str]:
        if resource == self._offer.terms.audio:
            return [*required, *(i for i in available if i not in required)][:size]
        # The scheduler learns that a pod has ended before our next poll would.
        with contextlib.suppress(KubeletError):
            self.follow_kubelet()
        offer, holdings = self.state()
        chosen = offer.choose(resource, _addresses(available), _addresses(required), size, holdings)
        return [device_id(address) for address in chosen]

    def allocate(self, resource: str, ids: Sequence[str]) -> Edits:
        if resource == self._offer.terms.audio:
            return Edits()
        addresses = _addresses(ids)
        predecessors = tuple(sorted({holder.pid or 0 for holder in self._users.of(addresses)}))
        with self._ledger.lock:
            offer, holdings = self.state()
            offer.check(resource, addresses, holdings)
            is_partition = offer.terms.size_of(resource) is not None
            grant = Grant(resource, addresses, offer.nodes(addresses), is_partition, predecessors=predecessors)
            try:
                entry = self._ledger.add(grant)
            except RecordError as error:
                raise RefusedError(str(error)) from error
        try:
            self._on_change()
            self._activation.release_soon()
            if offer.terms.kata and is_partition and not predecessors:
                self._activate_before_sandbox(entry)
        finally:
            entry.granted_at = time.monotonic()
        if offer.terms.kata:
            return Edits(nodes=grant.nodes, cdi_devices=[f"{resource}={identifier}" for identifier in ids])
        return Edits(_kubevirt_env(offer, grant), grant.nodes)

    def pre_start(self, resource: str, ids: Sequence[str]) -> None:
        if resource == self._offer.terms.audio:
            return
        addresses = _addresses(ids)
        listed = ", ".join(addresses)
        if not self._ledger.find(resource, addresses):
            with contextlib.suppress(KubeletError):
                self.follow_kubelet()
        entry = next(iter(self._ledger.find(resource, addresses)), None)
        if entry is None:
            raise RefusedError(f"the kubelet does not list {listed} for any lasting container yet")
        offer, grant = self._offer, entry.grant
        if not set(grant.addresses) <= offer.devices.keys():
            raise RefusedError(f"{listed} is not ready on vfio; see the conditions of this node's GpuNode")
        if grant.nodes and grant.nodes != offer.nodes(grant.addresses):
            raise RefusedError(
                f"{listed} was granted as {', '.join(grant.nodes)} and is now {', '.join(offer.nodes(grant.addresses))}"
                ", so the container would get other devices; delete the pod and create it again"
            )
        if grant.predecessors:
            for holder in self._users.of(addresses):
                if (holder.pid or 0) in grant.predecessors:
                    raise RefusedError(
                        f"{holder.address} is still open in {holder}; the pod starts when that has ended"
                    )
        if grant.is_partition:
            self._activation.activate(entry)

    def _activate_before_sandbox(self, entry: Entry) -> None:
        """Kata boots the VM with its GPUs before PreStartContainer is called, which then reports any failure."""

        def attempt() -> None:
            with contextlib.suppress(RefusedError):
                self._activation.activate(entry)

        thread = threading.Thread(target=attempt, name="partition activation", daemon=True)
        thread.start()
        thread.join(_KATA_ACTIVATION_SECONDS)


def _addresses(ids: Sequence[str]) -> tuple[str, ...]:
    return tuple(sorted(address_of(identifier) or identifier for identifier in ids))


def _kubevirt_env(offer: Offer, grant: Grant) -> dict[str, str]:
    """The audio variable is set here, with the GPUs, because separate requests could not be matched to one card."""
    audio = [address for gpu in grant.addresses for address in offer.devices[gpu].audio]
    lists = {grant.resource: list(grant.addresses)} | (
        {offer.terms.audio: audio} if offer.terms.audio and audio else {}
    )
    return {
        f"PCI_RESOURCE_{resource.upper().replace('/', '_').replace('.', '_')}": ",".join(addresses)
        for resource, addresses in lists.items()
    }
