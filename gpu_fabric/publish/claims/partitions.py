"""The one place where the agent activates and deactivates NVLink partitions."""

import contextlib
import logging
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

from gpu_fabric.clock import Clock
from gpu_fabric.fabric import Board, FabricError, Partition
from gpu_fabric.publish.claims.devices import VfioUsers
from gpu_fabric.publish.claims.record import Grant, GrantFile, Owner
from gpu_fabric.publish.errors import PartitionError, RecordError, RefusedError
from gpu_fabric.publish.worker import Worker

_log = logging.getLogger(__name__)

# Each question to Fabric Manager costs a process, which an idle agent can afford only now and then.
_TABLE_SECONDS = 60.0
_RETRY_SECONDS = 2.0
_QUEUE_SECONDS = 25.0  # less than the kubelet waits for a container's devices
_GIVE_UP_SECONDS = 30.0  # a dead Fabric Manager must not keep a node from being released


class Partitions:
    """Keeps Fabric Manager's active partitions equal to the granted ones. Thread-safe.

    `on_change` is called when a partition has changed, or Fabric Manager has failed a request.
    """

    def __init__(self, file: GrantFile, users: VfioUsers, clock: Clock, on_change: Callable[[], None]) -> None:
        self._file, self._users, self._clock, self._on_change = file, users, clock, on_change
        self._board: Board | None = None
        self._error: PartitionError | None = None
        self._changing = _TimedLock(clock)
        self._table: list[Partition] = []
        self._table_until = 0.0
        self._give_up_at: float | None = None
        self._deactivator = Worker("partition release", clock, self._deactivate_until_done)

    @property
    def error(self) -> PartitionError | None:
        """Why the last change of a partition failed, until one succeeds."""
        return self._error

    def use_board(self, board: Board | None) -> None:
        self._board = board

    def table(self) -> list[Partition]:
        """Fabric Manager's partitions, as read within the last minute. Raises FabricError."""
        if self._board is None or self._clock.monotonic() >= self._table_until:
            self._table = self._require_board().partitions()
            self._table_until = self._clock.monotonic() + _TABLE_SECONDS
        return self._table

    def forget_table(self) -> None:
        self._table_until = 0.0

    def id_of(self, addresses: Sequence[str]) -> int | None:
        """The ID of the partition of exactly these GPUs, in the last table that was read."""
        partition = _exactly(self._table, addresses)
        return None if partition is None else partition.id

    def activate(self, grant: Grant) -> int:
        """Return the ID of the grant's partition once it is active. Raises RefusedError."""
        listed = ", ".join(grant.addresses)
        try:
            with self._changing.held(_QUEUE_SECONDS):
                number = self._activate(grant.owner, grant.addresses)
                self._error = None
                return number
        except TimeoutError:
            raise RefusedError(f"Fabric Manager is still busy with another partition, so {listed} must wait") from None
        except (FabricError, RecordError) as error:
            raise self._failed(f"cannot activate the partition of {listed}: {error}") from error

    def deactivate_released_soon(self) -> None:
        if self._file.record.released:
            self._deactivator.run_soon()

    def deactivate_released(self) -> None:
        """Deactivate the partitions that have no owner and that no process uses. A failure shows in `error`."""
        if self._board is None or not self._file.record.released:
            return
        with self._changing.held():
            try:
                for addresses in self._file.record.released:
                    self._deactivate(addresses)
                    self._error = None
            except FabricError as error:
                self._failed(f"cannot deactivate a released partition: {error}")

    def resume_serving(self) -> None:
        """Note that a withdrawal was called off, so that the next one has its own time."""
        self._give_up_at = None

    def finish_released(self) -> list[tuple[str, ...]]:
        """Deactivate the released partitions before another publisher takes over. Returns those that were given up.

        Raises PartitionError while one is left and there is still time.
        """
        self.deactivate_released()
        left, now = sorted(self._file.record.released), self._clock.monotonic()
        if left and self._board is not None:
            deadline = self._give_up_at = self._give_up_at or now + _GIVE_UP_SECONDS
            if now < deadline:
                raise PartitionError(self._error or "waits for a process to close a released partition's GPUs")
        self._give_up_at = None
        for addresses in left:  # forgotten, since the next publisher may activate the same partition
            self._forget(addresses)
        return left

    def free_leaked(self, board: Board, in_use: Collection[str] | None) -> None:
        """Of the partitions from before a restart, free those with no GPU granted or `in_use`. None keeps them all."""
        with self._changing.held():
            granted = {address for grant in self._file.record.grants for address in grant.addresses}
            board.free_leaked(None if in_use is None else granted.union(in_use))

    def free_all(self, board: Board) -> None:
        """Free every partition of a node that is idle."""
        # A Fabric Manager that is down has no active partition at its next start, once its record is gone.
        with self._changing.held(), contextlib.suppress(FabricError):
            for partition in board.table():
                if partition.active:
                    board.deactivate(partition.id)

    def close(self) -> None:
        self._deactivator.close()

    def _require_board(self) -> Board:
        if self._board is None:
            raise FabricError("Fabric Manager has not been found on this node yet")
        return self._board

    def _activate(self, owner: Owner, addresses: tuple[str, ...]) -> int:
        board, gpus = self._require_board(), set(addresses)
        table = board.partitions()
        own = _exactly(table, addresses)
        if own is None:
            raise FabricError("Fabric Manager no longer has it; look for an NVLink fault in its log")
        grant = next((grant for grant in self._file.record.grants if grant.owner == owner), None)
        if grant is None:
            raise RefusedError(f"partition {own.id} has gone to another pod")
        if own.active and grant.activated:
            return own.id
        for partition in table:
            if not partition.active or gpus.isdisjoint(partition.addresses):
                continue
            others = set(partition.addresses) - gpus
            if partition is own:
                # The last tenant's links are reset, unless this pod's VM runs already, as Kata's may.
                if not self._users.of(gpus):
                    board.deactivate(own.id)
            elif self._activated_for_a_grant(others) or self._users.of(others):
                raise RefusedError(f"partition {own.id} overlaps partition {partition.id}, which is active and in use")
            else:
                board.deactivate(partition.id)
        board.activate(own.id)
        self._mark_activated(owner)
        _log.info("activated partition %d for %s", own.id, grant.pod or "a new pod")
        self._on_change()
        return own.id

    def _mark_activated(self, owner: Owner) -> None:
        with self._file.lock:
            record = self._file.record
            grants = tuple(replace(g, activated=True) if g.owner == owner else g for g in record.grants)
            self._file.commit(replace(record, grants=grants))

    def _activated_for_a_grant(self, addresses: Collection[str]) -> bool:
        return any(g.activated and not set(g.addresses).isdisjoint(addresses) for g in self._file.record.grants)

    def _deactivate(self, addresses: tuple[str, ...]) -> None:
        # The activation of an overlapping partition has deactivated this one already.
        if not self._activated_for_a_grant(addresses):
            board = self._require_board()
            partition = _exactly(board.partitions(), addresses)
            if partition is not None and partition.active:
                if self._users.of(addresses):
                    return
                board.deactivate(partition.id)
                _log.info("deactivated partition %d", partition.id)
                self._on_change()
        self._forget(addresses)

    def _forget(self, addresses: tuple[str, ...]) -> None:
        with self._file.lock:
            self._file.update(replace(self._file.record, released=self._file.record.released - {addresses}))

    def _deactivate_until_done(self) -> float | None:
        self.deactivate_released()
        return _RETRY_SECONDS if self._file.record.released and self._board is not None else None

    def _failed(self, message: str) -> PartitionError:
        is_news = message != str(self._error)
        error = self._error = PartitionError(message)
        if is_news:
            _log.warning("%s", message)
            self.forget_table()
            self._on_change()
        return error


class _TimedLock:
    """A lock whose timeout runs on a `Clock`."""

    def __init__(self, clock: Clock) -> None:
        self._clock, self._guard, self._free = clock, threading.Lock(), threading.Event()
        self._free.set()

    @contextlib.contextmanager
    def held(self, seconds: float | None = None) -> Iterator[None]:
        """Raises TimeoutError."""
        started = self._clock.monotonic()
        while not self._take():
            left = None if seconds is None else max(0, started + seconds - self._clock.monotonic())
            if not self._clock.wait(self._free, left):
                raise TimeoutError
        try:
            yield
        finally:
            self._free.set()

    def _take(self) -> bool:
        with self._guard:
            if not self._free.is_set():
                return False
            self._free.clear()
            return True


def _exactly(table: Sequence[Partition], addresses: Sequence[str]) -> Partition | None:
    return next((partition for partition in table if set(partition.addresses) == set(addresses)), None)
