"""The partitions that Fabric Manager could not activate: how few GPUs are to blame, and when to try again."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from gpu_fabric.clock import Clock
from gpu_fabric.fabric import Partition
from gpu_fabric.publish.claims.record import GrantFile

_FIRST_SECONDS, _LONGEST_SECONDS = 30.0, 300.0
_PASSES_NEEDED = 2
_RELAPSE_SECONDS = 3600.0

_Gpus = tuple[str, ...]

Test = Callable[[Partition], bool | None]
"""Activates a partition and deactivates it again. Whether that worked, or None if its GPUs are in use."""


@dataclass(frozen=True)
class _History:
    """One partition's failures since the agent started."""

    failed_at: float = -math.inf
    delay: float = _FIRST_SECONDS
    passes: int = 0
    due_at: float = -math.inf
    examined: bool = True
    """Whether tests have looked for a smaller partition that fails too."""
    is_relapse: bool = False


class Failures:
    """The failed partitions, kept in the grant record so that a restart fails no further pod. Thread-safe.

    Fabric Manager's error names no GPU. So the parts of a failed partition are tested, and only the smallest that
    fail are kept. A partition of one GPU needs no link, so it may work while its pair does not.
    """

    def __init__(self, file: GrantFile, clock: Clock) -> None:
        self._file, self._clock = file, clock
        self._histories: dict[_Gpus, _History] = {}

    def examined(self) -> list[_Gpus]:
        """The GPUs of each failed partition that has no failing part."""
        return [gpus for gpus in sorted(self._file.record.failed) if self._history(gpus).examined]

    def withholds(self, addresses: Collection[str]) -> bool:
        """Whether a partition must not be offered. Until a failure has been examined, each of its GPUs is suspect."""
        own = set(addresses)
        return any(
            own.issuperset(gpus) if self._history(gpus).examined else not own.isdisjoint(gpus)
            for gpus in self._file.record.failed
        )

    def in_the_way(self, addresses: Collection[str]) -> _Gpus | None:
        """A failed part of this partition whose time to be tried again has not come."""
        within = (gpus for gpus in sorted(self._file.record.failed) if set(addresses).issuperset(gpus))
        return next((gpus for gpus in within if self._clock.monotonic() < self._history(gpus).due_at), None)

    def due(self) -> list[_Gpus]:
        now, failed = self._clock.monotonic(), sorted(self._file.record.failed)
        return [gpus for gpus in failed if not self._history(gpus).examined or now >= self._history(gpus).due_at]

    def note_failure(self, gpus: _Gpus) -> None:
        """A workload's activation has failed."""
        with self._file.lock:
            known = [each for each in self._file.record.failed if set(gpus).issuperset(each)]
            for each in known or [gpus]:
                self._fail(each, examined=bool(known) and self._history(each).examined)

    def note_success(self, gpus: _Gpus) -> None:
        """A workload's activation has worked, which clears every part of its partition."""
        self._change(drop=[each for each in self._file.record.failed if set(gpus).issuperset(each)])

    def forget_all(self) -> None:
        self._change(drop=self._file.record.failed)

    def examine(self, gpus: _Gpus, table: Sequence[Partition], test: Test) -> None:
        """Test a failed partition, and if it fails again, its parts."""
        partition = next((each for each in table if each.addresses == gpus), None)
        if partition is None:  # nothing offers it, and a Fabric Manager that lists it again has checked its links
            self._change(drop=[gpus])
        elif (passed := test(partition)) is False:
            culprits = _smallest_failing(partition, table, test)
            with self._file.lock:
                for each in culprits:
                    self._fail(each, examined=True)
                self._change(drop={gpus} - set(culprits))
        elif passed:
            self._pass(gpus)

    def _fail(self, gpus: _Gpus, *, examined: bool) -> None:
        before, now = self._history(gpus), self._clock.monotonic()
        is_relapse = now - before.failed_at < _RELAPSE_SECONDS
        delay = min(before.delay * (2 if before.examined else 1), _LONGEST_SECONDS) if is_relapse else _FIRST_SECONDS
        self._histories[gpus] = _History(now, delay, 0, now + delay, examined, is_relapse)
        self._change(add=[gpus])

    def _pass(self, gpus: _Gpus) -> None:
        with self._file.lock:
            before = self._history(gpus)
            due_at = self._clock.monotonic() + _FIRST_SECONDS
            self._histories[gpus] = replace(before, passes=before.passes + 1, due_at=due_at, examined=True)
            happened_once = not (before.examined or before.is_relapse)
            if happened_once or before.passes + 1 >= _PASSES_NEEDED:
                self._change(drop=[gpus])

    def _history(self, gpus: _Gpus) -> _History:
        return self._histories.get(gpus, _History())

    def _change(self, *, add: Collection[_Gpus] = (), drop: Collection[_Gpus] = ()) -> None:
        with self._file.lock:
            record = self._file.record
            self._file.update(replace(record, failed=record.failed.difference(drop).union(add)))


def _smallest_failing(partition: Partition, table: Sequence[Partition], test: Test) -> list[_Gpus]:
    parts = [each for each in table if set(each.addresses) < set(partition.addresses)]
    largest = [part for part in parts if not any(set(part.addresses) < set(other.addresses) for other in parts)]
    found = [gpus for part in largest if test(part) is False for gpus in _smallest_failing(part, table, test)]
    return found or [partition.addresses]
