"""Holds claims to the kubelet's pod list, for when the grant record or an Unprepare has been lost."""

import logging
import threading
from collections import defaultdict
from dataclasses import replace

from gpu_fabric.publish.claims.record import Grant, Owner
from gpu_fabric.publish.dra.claim_ids import ClaimId, read_cdi_name
from gpu_fabric.publish.kubelet.pod_resources import PodList
from gpu_fabric.publish.publisher import Services

_log = logging.getLogger(__name__)

# The kubelet looks once a minute for claims whose pods have gone, and it needs us to be there for their Unprepare.
GRACE_SECONDS = 120.0


class ClaimTracker:
    """Adopts, names and releases the grants of claims. Thread-safe."""

    def __init__(self, services: Services) -> None:
        self._services, self._claims = services, services.claims
        self._lock = threading.Lock()
        self._missing_since: dict[Owner, float] = {}
        self._unprepared: set[Owner] | None = set()  # None once there is nothing left to adopt
        self.has_looked = False
        """Whether a pod list has been searched for our claims."""

    def expect(self, owner: Owner, pod: str) -> None:
        """A claim has been refused. The kubelet will still want to unprepare it, and its pod cannot end before."""
        with self._lock:
            self._note_refused(owner, pod)
            self._missing_since.pop(owner, None)

    def unprepared(self, owner: Owner) -> None:
        with self._lock:
            self._note_refused(owner, None)
            if self._unprepared is not None:
                self._unprepared.add(owner)
            self._claims.release(owner)

    def pods(self) -> list[str]:
        """The pods that cannot end without us."""
        with self._lock:
            return sorted(set(self._pod_by_owner().values()))

    def follow(self, pods: PodList) -> None:
        prepared = _prepared(pods)
        with self._lock:
            for owner, (pod, _) in prepared.items():
                self._claims.set_pod(owner, pod)
            if pods.settled:
                self._release_missing(pods, set(prepared))

    def adopt(self, pods: PodList, *, partitioned: bool) -> None:
        """Record the claims that were prepared before this agent started, and that the record lacks."""
        with self._lock:
            if self._unprepared is None:
                return
            inventory = self._services.users.inventory()
            for owner, (pod, addresses) in _prepared(pods).items():
                gpus = tuple(sorted({card.address if (card := inventory.card_of(a)) else a for a in addresses}))
                grant = Grant(owner, gpus, (), partitioned, pod, activated=partitioned)
                if owner not in self._unprepared and self._claims.adopt(grant):
                    _log.info("adopted %s, which %s holds", ", ".join(gpus), pod)
            self.has_looked = True
            if pods.settled:
                self._unprepared = None

    def _pod_by_owner(self) -> dict[Owner, str]:
        refused = {ClaimId(*claim.split("/")).owner: pod for claim, pod in self._services.file.record.refused}
        return refused | {grant.owner: grant.pod or "" for grant in self._claims.grants("claim")}

    def _note_refused(self, owner: Owner, pod: str | None) -> None:
        file = self._services.file
        with file.lock:
            others = frozenset(each for each in file.record.refused if each[0] != owner.id)
            file.update(replace(file.record, refused=others | {(owner.id, pod)} if pod else others))

    def _release_missing(self, pods: PodList, prepared: set[Owner]) -> None:
        listed, held = {each.pod for each in pods.pods}, self._claims.held()
        missing = [owner for owner, pod in self._pod_by_owner().items() if pod not in listed and owner not in prepared]
        self._missing_since = {owner: self._missing_since.get(owner, pods.asked_at) for owner in missing}
        for owner, since in self._missing_since.items():
            if pods.asked_at - since >= GRACE_SECONDS and not self._services.users.of(held.get(owner, ())):
                _log.warning("released %s, whose pod has gone with no word from the kubelet", ClaimId.of(owner))
                self._note_refused(owner, None)
                self._claims.release(owner)


def _prepared(pods: PodList) -> dict[Owner, tuple[str, set[str]]]:
    """The pod and the functions of each claim of ours that the kubelet has as prepared."""
    addresses: dict[Owner, set[str]] = defaultdict(set)
    users: dict[Owner, str] = {}
    for each in sorted(pods.pods, key=lambda each: each.pod):
        for claim, name in each.cdi_devices:
            if found := read_cdi_name(name):
                owner = ClaimId(each.pod.partition("/")[0], claim, found[0]).owner
                addresses[owner].add(found[1])
                users.setdefault(owner, each.pod)
    return {owner: (pod, addresses[owner]) for owner, pod in users.items()}
