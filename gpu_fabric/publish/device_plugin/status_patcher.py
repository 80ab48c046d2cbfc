"""Writes our resources' counts into the Node's status, which the kubelet would do only within ten seconds."""

import logging
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

from gpu_fabric.clock import Clock
from gpu_fabric.publish.claims.record import GrantFile
from gpu_fabric.publish.errors import NodeStatusError
from gpu_fabric.publish.publisher import PatchStatus, ReadStatus
from gpu_fabric.publish.worker import Worker
from gpu_fabric.spec import names

_log = logging.getLogger(__name__)

_RETRY_SECONDS = 2.0
_FORBIDDEN = 403


@dataclass(frozen=True)
class Counts:
    """What the Node's status should say. It includes the shared counter, which the kubelet does not know."""

    capacity: Mapping[str, int]
    allocatable: Mapping[str, int]
    registrations: int
    """A kubelet that starts may zero the counter, so a new registration calls for a new patch."""
    counter: str | None = None


class StatusPatcher:
    """Keeps the Node's status equal to `counts`, which gives None while the kubelet lacks our lists. Thread-safe."""

    def __init__(
        self, file: GrantFile, counts: Callable[[], Counts | None], patch: PatchStatus, read: ReadStatus, clock: Clock
    ) -> None:
        self._file, self._counts, self._patch, self._read = file, counts, patch, read
        self._abandoned: set[str] = set()
        self._lock = threading.Lock()
        self._written: Counts | None = None
        self._worker = Worker("node status", clock, self._write_or_retry)

    def write_soon(self) -> None:
        self._worker.run_soon()

    def read_back(self) -> None:
        """Write soon if the Node no longer shows our last patch, as when the kubelet's older counts arrive after it."""
        if (written := self._written) is not None and not self._shows(written):
            self.write_soon()

    def write(self) -> None:
        """Patch the Node if the counts have changed, or if it shows others. Raises NodeStatusError."""
        with self._lock:
            counts = self._counts()
            if counts is None or not counts.capacity or (counts == self._written and self._shows(counts)):
                return
            if not counts.registrations and counts.counter not in self._file.record.node_keys:
                return  # nothing has been offered yet, so there is no count to correct
            self._record_keys(self._file.record.node_keys.union(counts.capacity))
            self._send(*({key: str(n) for key, n in part.items()} for part in (counts.capacity, counts.allocatable)))
            self._written = counts

    def remove_keys(self, *, keep: frozenset[str] = frozenset()) -> None:
        """Delete our other keys from the Node. Raises NodeStatusError."""
        with self._lock:
            self._abandoned -= keep
            stale = sorted(self._file.record.node_keys - keep)
            if ours := [key for key in stale if key.startswith(f"{names.GROUP}/")]:
                self._remove(ours)
            # Admission lets us touch any other name only while the Node lists it as ours, so each goes on its own.
            for key in (key for key in stale if key not in ours):
                try:
                    self._remove([key])
                except NodeStatusError as error:
                    if getattr(error.__cause__, "code", None) != _FORBIDDEN:
                        raise
                    _log.warning("leaving %s in the Node's status, since removing it is forbidden", key)
                    self._abandoned.add(key)
                    self._record_keys(self._file.record.node_keys - {key})

    def warnings(self) -> list[str]:
        """About keys that we may not remove, while the Node still shows devices under them."""
        shown = (self._read() or {}).get("allocatable") or {}
        return [
            f"The Node still shows {key}, of an earlier pool, which the agent may not remove. Run `kubectl edit node "
            "--subresource=status` and delete it from capacity and allocatable."
            for key in sorted(self._abandoned)
            if shown.get(key, "0") != "0"
        ]

    def close(self) -> None:
        self._worker.close()

    def _shows(self, counts: Counts) -> bool:
        if (status := self._read()) is None:
            return True
        parts = {"capacity": counts.capacity, "allocatable": counts.allocatable}
        return all((status.get(name) or {}).get(key) == str(n) for name in parts for key, n in parts[name].items())

    def _remove(self, keys: list[str]) -> None:
        self._send(dict.fromkeys(keys), dict.fromkeys(keys))
        self._record_keys(self._file.record.node_keys.difference(keys))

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
