"""Which devices are granted. The kubelet never says that it is done with one, so that is inferred from its pod list."""

import logging
import math
import threading
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from gpu_fabric.publish import record
from gpu_fabric.publish.devices import VfioUsers, address_of
from gpu_fabric.publish.offer import Terms
from gpu_fabric.publish.pod_resources import Listing
from gpu_fabric.publish.record import Grant, Record, RecordError

_log = logging.getLogger(__name__)

# How long a grant that this run of the kubelet has never listed must be missing before it is released.
GRACE_SECONDS = 3.0
_RESCAN_SECONDS = 2.0


@dataclass(eq=False)
class Entry:
    """A grant, and what has been seen of it since the agent started."""

    grant: Grant
    granted_at: float = field(default_factory=time.monotonic)
    """When Allocate returned. Until then the kubelet cannot list the grant."""
    listed_by: object = None
    missing_since: tuple[object, float] | None = None
    scanned_at: float | None = None
    """When a process was last found to have the devices open, though the pod had gone."""


class Ledger:
    """Thread-safe. Hold `lock` to decide and change in one step. Raises `RecordError` if the record is unreadable."""

    def __init__(self, path: Path, boot_id: str, users: VfioUsers) -> None:
        self.lock = threading.RLock()
        self._path = path
        self._boot_id = boot_id
        self._users = users
        self._saved = record.load(path)
        self.informed = self._saved != Record()
        """Whether what is held is known, from the record or else from the kubelet."""
        rebooted = self._saved.boot_id != boot_id
        # Grants outlive a reboot, as they do in the kubelet's checkpoint. Partitions and processes do not.
        self._entries = [
            Entry(replace(grant, activated=False, predecessors=()) if rebooted else grant)
            for grant in self._saved.grants
        ]
        self._leftovers = frozenset() if rebooted else self._saved.leftovers
        self._node_keys = self._saved.node_keys

    @property
    def entries(self) -> list[Entry]:
        with self.lock:
            return list(self._entries)

    @property
    def leftovers(self) -> frozenset[tuple[str, ...]]:
        return self._leftovers

    @property
    def node_keys(self) -> frozenset[str]:
        return self._node_keys

    def find(self, resource: str, addresses: Collection[str]) -> list[Entry]:
        """The resource's grants that have any of these addresses."""
        return [e for e in self.entries if e.grant.resource == resource and set(e.grant.addresses) & set(addresses)]

    def add(self, grant: Grant) -> Entry:
        """Record a grant in place of those that it takes over; the caller sets `granted_at`.

        Raises `RecordError`, and then changes nothing.
        """
        with self.lock:
            before = self._entries, self._leftovers
            for taken_over in self.find(grant.resource, grant.addresses):
                self._release(taken_over)
            self._leftovers -= {grant.addresses}  # its activation resets the partition
            entry = Entry(grant, granted_at=math.inf)
            self._entries = [*self._entries, entry]
            try:
                self._save()
            except RecordError:
                self._entries, self._leftovers = before
                raise
            return entry

    def mark_activated(self, entry: Entry) -> None:
        with self.lock:
            entry.grant = replace(entry.grant, activated=True)
            self._save()

    def drop_leftover(self, addresses: tuple[str, ...]) -> None:
        with self.lock:
            self._leftovers -= {addresses}
            self._save_if_possible()

    def set_node_keys(self, keys: Iterable[str]) -> None:
        with self.lock:
            self._node_keys = frozenset(keys)
            self._save_if_possible()

    def follow(self, listing: Listing, terms: Terms) -> bool:
        """Name, adopt and release grants. Listings must come in order. Returns whether anything changed."""
        held = [
            (listed.pod, resource, tuple(sorted(filter(None, map(address_of, ids)))))
            for listed in listing.pods
            for resource, ids in listed.devices
        ]
        with self.lock:
            before = [entry.grant for entry in self._entries]
            for entry in self.entries:
                if entry.granted_at < listing.asked_at:
                    own = (pod for pod, resource, addresses in held if entry in self.find(resource, addresses))
                    self._follow(entry, next(own, None), listing)
            for pod, resource, addresses in held:
                if resource in terms.exclusive and addresses and not self.find(resource, addresses):
                    _log.info("adopted %s, which %s holds as %s", ", ".join(addresses), pod, resource)
                    is_partition = terms.size_of(resource) is not None
                    grant = Grant(resource, addresses, (), is_partition, pod, activated=is_partition)
                    self._entries = [*self._entries, Entry(grant, listed_by=listing.kubelet)]
            self.informed = self.informed or bool(terms.exclusive)
            self._save_if_possible()
            return before != [entry.grant for entry in self._entries]

    def _follow(self, entry: Entry, pod: str | None, listing: Listing) -> None:
        if pod is not None:
            entry.grant = replace(entry.grant, pod=pod)
            entry.listed_by, entry.missing_since, entry.scanned_at = listing.kubelet, None, None
            return
        if not _has_ended(entry, listing):
            return
        if entry.scanned_at is not None and listing.asked_at - entry.scanned_at < _RESCAN_SECONDS:
            return
        # A VM outlives its pod after a forced delete, and Kata's does for a moment every time.
        if self._users.of(entry.grant.addresses):
            entry.scanned_at = listing.asked_at
        else:
            _log.info("released %s from %s", ", ".join(entry.grant.addresses), entry.grant.pod or "a pod")
            self._release(entry)

    def _release(self, entry: Entry) -> None:
        self._entries = [other for other in self._entries if other is not entry]
        if entry.grant.is_partition:
            self._leftovers |= {entry.grant.addresses}

    def _save(self) -> None:
        grants = tuple(entry.grant for entry in self._entries)
        now = Record(self._boot_id, grants, self._leftovers, self._node_keys)
        if now != self._saved and (self._saved != Record() or now != Record(self._boot_id)):
            record.save(self._path, now)
            self._saved = now

    def _save_if_possible(self) -> None:
        """For changes that the kubelet's list would bring back."""
        try:
            self._save()
        except RecordError as error:
            _log.debug("%s", error)


def _has_ended(entry: Entry, listing: Listing) -> bool:
    """For an entry that the listing lacks. Only a kubelet that is starting up leaves out a pod that exists."""
    if entry.listed_by == listing.kubelet:
        return True
    if not listing.settled:
        return False
    if entry.missing_since is None or entry.missing_since[0] != listing.kubelet:
        entry.missing_since = listing.kubelet, listing.asked_at
    return listing.asked_at - entry.missing_since[1] >= GRACE_SECONDS
