"""Writes our resources' counts into the Node's status, which the kubelet would do only within ten seconds."""

import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

from gpu_fabric.clock import Clock
from gpu_fabric.publish.claims.record import GrantFile
from gpu_fabric.publish.errors import NodeStatusError
from gpu_fabric.publish.publisher import PatchStatus
from gpu_fabric.publish.worker import Worker

_RETRY_SECONDS = 2.0


@dataclass(frozen=True)
class Counts:
    """What the Node's status should say. It includes the shared counter, which the kubelet does not know."""

    capacity: Mapping[str, int]
    allocatable: Mapping[str, int]
    registrations: int
    """A kubelet that starts may zero the counter, so a new registration calls for a new patch."""


class StatusPatcher:
    """Keeps the Node's status equal to `counts`, which gives None while the kubelet lacks our lists. Thread-safe."""

    def __init__(self, file: GrantFile, counts: Callable[[], Counts | None], patch: PatchStatus, clock: Clock) -> None:
        self._file, self._counts, self._patch = file, counts, patch
        self._lock = threading.Lock()
        self._written: Counts | None = None
        self._worker = Worker("node status", clock, self._write_or_retry)

    def write_soon(self) -> None:
        self._worker.run_soon()

    def write(self) -> None:
        """Patch the Node if the counts have changed. Raises NodeStatusError."""
        with self._lock:
            counts = self._counts()
            if counts is None or not counts.capacity or counts == self._written:
                return
            self._record_keys(self._file.record.node_keys.union(counts.capacity))
            self._send(*({key: str(n) for key, n in part.items()} for part in (counts.capacity, counts.allocatable)))
            self._written = counts

    def remove_keys(self, *, keep: frozenset[str] = frozenset()) -> None:
        """Delete our other keys from the Node. Raises NodeStatusError."""
        with self._lock:
            keys = self._file.record.node_keys
            if stale := dict.fromkeys(sorted(keys - keep)):
                self._send(stale, stale)
                self._record_keys(keys & keep)

    def close(self) -> None:
        self._worker.close()

    def _write_or_retry(self) -> float | None:
        try:
            self.write()
        except NodeStatusError:
            return _RETRY_SECONDS
        return None

    def _record_keys(self, keys: Iterable[str]) -> None:
        with self._file.lock:
            self._file.update(replace(self._file.record, node_keys=frozenset(keys)))

    def _send(self, capacity: Mapping[str, str | None], allocatable: Mapping[str, str | None]) -> None:
        self._written = None  # a patch that fails may still have been applied
        try:
            self._patch({"capacity": dict(capacity), "allocatable": dict(allocatable)})
        except Exception as error:  # the caller's client, whose errors we do not know
            raise NodeStatusError(f"cannot write {', '.join(capacity)} into the Node's status: {error}") from error
