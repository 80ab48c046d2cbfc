"""Matches grants to pods. The kubelet never tells a plugin whom a device is for, or that it is done with it."""

import contextlib
import logging
import math
import threading
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from gpu_fabric.clock import Clock
from gpu_fabric.publish.claims.devices import VfioUsers
from gpu_fabric.publish.claims.ledger import Claims
from gpu_fabric.publish.claims.record import Grant, Owner
from gpu_fabric.publish.device_plugin.offer import ResourceNames
from gpu_fabric.publish.kubelet.device_ids import address_of
from gpu_fabric.publish.kubelet.pod_resources import PodList, PodResourcesClient

_log = logging.getLogger(__name__)

# How long a grant that this run of the kubelet has never listed must be missing before it is released.
GRACE_SECONDS = 3.0
_RESCAN_SECONDS = 2.0


@dataclass
class _History:
    """What the pod lists have shown of one grant since the agent started."""

    granted_at: float = -math.inf
    """When Allocate returned. Until then the kubelet cannot list the grant."""
    listed_by: object = None
    missing_since: tuple[object, float] | None = None
    open_at: float | None = None
    """When a process was last found to have the devices open, though the pod had gone."""


class PodTracker:
    """Names, adopts and releases grants by the kubelet's pod list. Thread-safe.

    `on_change` is called, with no lock held, after a grant has changed.
    """

    def __init__(
        self, claims: Claims, users: VfioUsers, kubelet: PodResourcesClient, clock: Clock, on_change: Callable[[], None]
    ) -> None:
        self._claims, self._users, self._kubelet = claims, users, kubelet
        self._clock, self._on_change = clock, on_change
        self._lock = threading.Lock()
        self._names = ResourceNames()
        self._histories: dict[Owner, _History] = {}
        self._latest = -math.inf
        self._has_looked = False

    @property
    def has_looked(self) -> bool:
        """Whether a pod list has been searched for our resources."""
        return self._has_looked

    def look_for(self, names: ResourceNames) -> None:
        """From now on, adopt the devices that pods hold under these names."""
        self._names = names

    @contextlib.contextmanager
    def admitting(self, resource: str) -> Iterator[Owner]:
        """The owner of a new request. Its grant is not expected in a pod list until the block has ended."""
        owner, history = _new_owner(resource), _History(granted_at=math.inf)
        with self._lock:
            self._histories[owner] = history
        try:
            yield owner
        finally:
            with self._lock:
                history.granted_at = self._clock.monotonic()

    def poll(self) -> None:
        """Ask the kubelet, and `follow` its answer. Raises KubeletError."""
        self.follow(self._kubelet.pods())

    def follow(self, pods: PodList) -> None:
        with self._lock:
            if pods.asked_at < self._latest:  # another thread has followed a newer list
                return
            self._latest, before = pods.asked_at, self._claims.grants("plugin")
            self._follow(pods, self._names)
            changed = before != self._claims.grants("plugin")
        if changed:
            self._on_change()

    def _follow(self, pods: PodList, names: ResourceNames) -> None:
        listed = [
            (each.pod, resource, frozenset(filter(None, map(address_of, ids))))
            for each in pods.pods
            for resource, ids in each.devices
        ]
        for grant in self._claims.grants("plugin"):
            history = self._histories.setdefault(grant.owner, _History())
            if history.granted_at >= pods.asked_at:
                continue
            holders = (pod for pod, name, gpus in listed if name == grant.resource and gpus & set(grant.addresses))
            if pod := next(holders, None):
                self._claims.set_pod(grant.owner, pod)
                self._histories[grant.owner] = _History(listed_by=pods.kubelet)
            elif _has_ended(history, pods):
                self._release_if_closed(grant, history, pods.asked_at)
        for pod, resource, gpus in listed:
            if resource in names.exclusive and gpus and not self._claims.overlapping(resource, gpus):
                is_partition = names.size_of(resource) is not None
                grant = Grant(_new_owner(resource), tuple(sorted(gpus)), (), is_partition, pod, activated=is_partition)
                if self._claims.adopt(grant):
                    _log.info("adopted %s, which %s holds as %s", ", ".join(grant.addresses), pod, resource)
                    self._histories[grant.owner] = _History(listed_by=pods.kubelet)
        self._has_looked |= bool(names.exclusive)
        held = self._claims.held()
        self._histories = {o: h for o, h in self._histories.items() if o in held or h.granted_at == math.inf}

    def _release_if_closed(self, grant: Grant, history: _History, now: float) -> None:
        if history.open_at is not None and now - history.open_at < _RESCAN_SECONDS:
            return
        # A VM outlives its pod after a forced delete, and Kata's does for a moment every time.
        if self._users.of(grant.addresses):
            history.open_at = now
        else:
            _log.info("released %s from %s", ", ".join(grant.addresses), grant.pod or "a pod")
            self._claims.release(grant.owner)


def _new_owner(resource: str) -> Owner:
    return Owner(resource, uuid.uuid4().hex)


def _has_ended(history: _History, pods: PodList) -> bool:
    """Whether the pod of a grant that the list lacks is gone. A kubelet that is starting leaves out pods that exist."""
    if history.listed_by == pods.kubelet:
        return True
    if not pods.settled:
        return False
    if history.missing_since is None or history.missing_since[0] != pods.kubelet:
        history.missing_since = pods.kubelet, pods.asked_at
    return pods.asked_at - history.missing_since[1] >= GRACE_SECONDS
