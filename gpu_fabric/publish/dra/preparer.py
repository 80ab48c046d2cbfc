"""Answers the kubelet's requests to prepare and unprepare claims."""

import logging
import threading
from collections.abc import Callable, Collection, Mapping

from gpu_fabric.api.views.dra import AllocatedDevice, ClaimView
from gpu_fabric.publish import stock
from gpu_fabric.publish.claims.record import Owner
from gpu_fabric.publish.dra.claim_ids import CDI_KIND, ClaimId, cdi_name
from gpu_fabric.publish.dra.cluster import Cluster, Object
from gpu_fabric.publish.dra.files import ClaimFiles
from gpu_fabric.publish.dra.offer import Offer
from gpu_fabric.publish.dra.tracker import ClaimTracker
from gpu_fabric.publish.errors import ClusterError, InvalidClaimError, RefusedError
from gpu_fabric.publish.kubelet.api.dra_pb2 import Claim, Device
from gpu_fabric.publish.publisher import Services
from gpu_fabric.spec import own_dra

_log = logging.getLogger(__name__)

# The kubelet waits 45 s, and asks again only after a minute or more. So whatever may pass is waited for in the call.
_PATIENCE_SECONDS = 40.0
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 0.1, 2.0

_Allocation = Mapping[str, AllocatedDevice]  # by PCI address


class Preparer:
    """The driver's `ClaimHandler`: it applies the current offer, and records the result in the claims.

    `on_change` is called, with no lock held, after a grant has been made or released.
    """

    def __init__(
        self,
        services: Services,
        cluster: Cluster,
        tracker: ClaimTracker,
        files: ClaimFiles,
        on_change: Callable[[], None],
    ) -> None:
        self._services, self._cluster, self._tracker = services, cluster, tracker
        self._files, self._on_change = files, on_change
        self._lock = threading.Lock()
        self.offer = Offer(pause="its agent is starting")

    def set_offer(self, offer: Offer) -> None:
        """Replace the offer. Once this returns, every grant made under the previous one is in the claims."""
        with self._lock:
            self.offer = offer

    def slice_devices(self) -> list[Object]:
        return self.offer.slice_devices(stock.granted(self._services))

    def prepare(self, asked: Claim, cancelled: threading.Event) -> list[Device]:
        clock, claim_id = self._services.host.clock, ClaimId(asked.namespace, asked.name, asked.uid)
        deadline, delay = clock.monotonic() + _PATIENCE_SECONDS, _FIRST_RETRY_SECONDS
        claim = None
        while True:
            try:
                claim = claim or self._fetch(claim_id)
                return self._prepare(claim_id, claim)
            except RefusedError as error:
                self._tracker.expect(claim_id.owner, _pod_of(claim) if claim else f"the pod of {claim_id}")
                if isinstance(error, InvalidClaimError):
                    raise
                # A partition that Fabric Manager could not activate is tested without a pod.
                has_failed = self._services.partitions.failures.withholds(self._held_by(claim_id.owner))
                if has_failed or clock.monotonic() + delay >= deadline or clock.wait(cancelled, delay):
                    raise
            delay = min(2 * delay, _LAST_RETRY_SECONDS)

    def unprepare(self, asked: Claim) -> None:
        claim_id = ClaimId(asked.namespace, asked.name, asked.uid)
        if held := self._held_by(claim_id.owner):
            _log.info("released %s from %s", ", ".join(sorted(held)), claim_id)
        self._tracker.unprepared(claim_id.owner)
        self._on_change()

    def _held_by(self, owner: Owner) -> frozenset[str]:
        return self._services.claims.held().get(owner, frozenset())

    def _get(self, claim_id: ClaimId) -> ClaimView | None:
        """The claim, while it is allocated."""
        try:
            claim = self._cluster.claim(claim_id.namespace, claim_id.name)
        except ClusterError as error:
            raise RefusedError(f"the node's agent {error}") from error
        return claim if claim and claim.uid == claim_id.uid and claim.reserved_for else None

    def _fetch(self, claim_id: ClaimId) -> ClaimView:
        claim = self._get(claim_id)
        if claim is None:
            raise InvalidClaimError(f"{claim_id} is no longer allocated to a pod")
        return claim

    def _prepare(self, claim_id: ClaimId, claim: ClaimView) -> list[Device]:
        services, owner = self._services, claim_id.owner
        allocation = self._allocation(claim)
        cards = self._cards(allocation)
        gpus = frozenset(cards.values())
        if not self._held_by(owner):
            self._check_shape(gpus)
            ended = self._ended_holders(gpus)
            with self._lock:
                self.offer.check(gpus)
                services.claims.reserve(owner, gpus, pod=_pod_of(claim), has_ended=ended.__contains__)
            self._on_change()
        nodes = services.claims.prepare(owner, gpus).nodes_by_address
        try:
            self._files.write(claim, allocation, {address: nodes[card] for address, card in cards.items()})
        except OSError as error:
            raise RefusedError(f"the node's agent cannot write {error.filename} ({error.strerror})") from error
        return [
            Device(
                request_names=[each.request],
                pool_name=each.pool,
                device_name=each.device,
                cdi_device_ids=[f"{CDI_KIND}={cdi_name(claim.uid, address)}"],
            )
            for address, each in allocation.items()
        ]

    def _allocation(self, claim: ClaimView) -> _Allocation:
        found = {}
        for each in (device for device in claim.devices if device.driver == own_dra.DRIVER):
            address = own_dra.address_of(each.device)
            if address is None or each.pool != self._cluster.node:
                raise InvalidClaimError(f"{each.device} of pool {each.pool} is no device of this node")
            if each.admin_access:
                raise InvalidClaimError("a device on vfio has one user, so adminAccess is refused; remove it")
            found[address] = each
        return found

    def _cards(self, allocation: _Allocation) -> dict[str, str]:
        """The GPU or NVSwitch of each allocated function."""
        inventory = self._services.users.inventory()
        cards = {address: card.address if (card := inventory.card_of(address)) else address for address in allocation}
        if strays := sorted(address for address, card in cards.items() if card not in allocation):
            raise InvalidClaimError(
                f"{', '.join(strays)} is the audio function of a card that the claim lacks; tie each such request to "
                f"a GPU's with the constraint matchAttribute: {own_dra.qualified(own_dra.CARD)}"
            )
        return cards

    def _check_shape(self, gpus: frozenset[str]) -> None:
        """The admission policy does not see a claim that selects our devices through another class."""
        board = self._services.partitions.board
        table = board.last_table() if board and not board.failure else []
        # Fabric Manager drops the partitions of a bad GPU, and then the claim is not to blame.
        is_whole = board is not None and any(len(each.addresses) == board.size() for each in table)
        if is_whole and not any(gpus == set(each.addresses) for each in table):
            attribute = own_dra.qualified(own_dra.partition(len(gpus)))
            sizes = sorted({len(each.addresses) for each in table})
            fix = f"add the constraint matchAttribute: {attribute}" if len(gpus) in sizes else f"ask for one of {sizes}"
            raise InvalidClaimError(f"{', '.join(sorted(gpus))} is no NVLink partition; {fix}")

    def _ended_holders(self, gpus: frozenset[str]) -> Collection[Owner]:
        """The owners of these GPUs whose Unprepare is only late, as it is after a forced delete."""
        holders = self._services.claims.overlapping(own_dra.DRIVER, gpus)
        closed = (grant for grant in holders if not self._services.users.of(grant.addresses))
        return [grant.owner for grant in closed if not self._still_has(ClaimId.of(grant.owner), grant.addresses)]

    def _still_has(self, claim_id: ClaimId, addresses: Collection[str]) -> bool:
        claim = self._get(claim_id)
        devices = (each for each in (claim.devices if claim else ()) if each.pool == self._cluster.node)
        return any(own_dra.address_of(each.device) in addresses for each in devices)


def _pod_of(claim: ClaimView) -> str:
    return f"{claim.namespace}/{claim.reserved_for[0]}"
