"""Tells the scheduler at once what the kubelet would tell it in up to ten seconds, and keeps the shared counter."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from gpu_fabric.publish.ledger import Ledger
from gpu_fabric.publish.worker import Worker

PatchStatus = Callable[[dict[str, Any]], None]
"""Merges `{"capacity": {...}, "allocatable": {...}}` into the Node's status. None deletes a key."""

_RETRY_SECONDS = 2.0


@dataclass(frozen=True)
class Counts:
    capacity: Mapping[str, int]
    allocatable: Mapping[str, int]
    registrations: int
    """A kubelet that starts may zero the counter, so a new registration calls for a new patch."""


class Announcer:
    """Thread-safe. `counts` gives None while the kubelet does not have our lists."""

    def __init__(self, ledger: Ledger, counts: Callable[[], Counts | None], patch: PatchStatus) -> None:
        self._ledger = ledger
        self._counts = counts
        self._patch = patch
        self._lock = threading.Lock()
        self._announced: Counts | None = None
        self._worker = Worker("node status", lambda: _RETRY_SECONDS if self.announce() else None)

    def announce_soon(self) -> None:
        self._worker.kick()

    def announce(self) -> str:
        """Patch the Node if the counts have changed. Returns what went wrong, if anything."""
        with self._lock:
            counts = self._counts()
            if counts is None or not counts.capacity or counts == self._announced:
                return ""
            self._ledger.set_node_keys(self._ledger.node_keys.union(counts.capacity))
            self._announced = None  # a patch that fails may still have been applied
            problem = self._send(
                *({k: str(n) for k, n in part.items()} for part in (counts.capacity, counts.allocatable))
            )
            if not problem:
                self._announced = counts
            return problem

    def retract(self, *, keep: frozenset[str] = frozenset()) -> str:
        """Delete our other keys from the Node. Returns what went wrong, if anything."""
        with self._lock:
            stale = dict.fromkeys(sorted(self._ledger.node_keys - keep))
            if not stale:
                return ""
            self._announced = None
            problem = self._send(stale, stale)
            if not problem:
                self._ledger.set_node_keys(self._ledger.node_keys & keep)
            return problem

    def close(self) -> None:
        self._worker.close()

    def _send(self, capacity: Mapping[str, str | None], allocatable: Mapping[str, str | None]) -> str:
        try:
            self._patch({"capacity": dict(capacity), "allocatable": dict(allocatable)})
        except Exception as error:  # the caller's client, whose errors we do not know
            return f"cannot write {', '.join(capacity)} into the Node's status: {error}"
        return ""
