"""The one place where the agent activates and deactivates NVLink partitions."""

import contextlib
import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from gpu_fabric.clock import Clock
from gpu_fabric.fabric import Board, FabricError, Partition
from gpu_fabric.publish.claims import audit
from gpu_fabric.publish.claims.devices import VfioUsers
from gpu_fabric.publish.claims.failures import Failures
from gpu_fabric.publish.claims.record import Grant, GrantFile, Owner
from gpu_fabric.publish.claims.timed_lock import TimedLock
from gpu_fabric.publish.errors import PartitionError, RecordError, RefusedError
from gpu_fabric.publish.worker import Worker

_log = logging.getLogger(__name__)

_RETRY_SECONDS = 2.0
_QUEUE_SECONDS = 25.0  # less than the kubelet waits for a container's devices
_GIVE_UP_SECONDS = 30.0  # a dead Fabric Manager must not keep a node from being released
_OTHER_GPUS = "To get other GPUs, delete the pod and create it again"


class Partitions:
    """Keeps Fabric Manager's active partitions equal to the granted ones. Thread-safe.

    `on_change` is called when a partition has changed, or Fabric Manager has failed a request.
    """

    def __init__(self, file: GrantFile, users: VfioUsers, clock: Clock, on_change: Callable[[], None]) -> None:
        self._file, self._users, self._clock, self._on_change = file, users, clock, on_change
        self._board: Board | None = None
        self._error: PartitionError | None = None
        self._changing = TimedLock(clock)
        self.failures = Failures(file, clock)
        self._give_up_at: float | None = None
        self._deactivator = Worker("partition release", clock, self._deactivate_until_done)

    @property
    def error(self) -> PartitionError | None:
        """Why the last change of a partition failed, until one succeeds."""
        return self._error

    @property
    def board(self) -> Board | None:
        return self._board

    def use_board(self, board: Board | None) -> None:
        self._board = board

    def table(self) -> list[Partition]:
        """Every partition, as last read. It never waits, and raises FabricError if the last question failed."""
        board = self._require_board()
        if failure := board.failure:
            raise FabricError(str(failure), failure.reason, transient=failure.transient, code=failure.code)
        return board.last_table()

    def id_of(self, addresses: Sequence[str]) -> int | None:
        """The ID of the partition of exactly these GPUs, in the last table that was read."""
        partition = audit.partition_of(self._board.last_table(), addresses) if self._board else None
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

    def note_cut(self, grant: Grant) -> bool:
        """Note that an activated grant's partition has gone down. Returns whether a VM has lost its links by that."""
        if grant.link_lost or not self.is_in_use(grant):
            return grant.link_lost
        _log.warning("the partition of %s went down under %s", ", ".join(grant.addresses), grant.pod or "a workload")
        with self._file.lock:
            record = self._file.record
            grants = tuple(replace(g, link_lost=True) if g.owner == grant.owner else g for g in record.grants)
            self._file.update(replace(record, grants=grants))
        return True

    def is_in_use(self, grant: Grant) -> bool:
        return bool(self._users.of_open(grant.addresses))

    def is_idle(self, table: Sequence[Partition], gpus: Collection[str]) -> bool:
        """Whether these GPUs are in no active partition, and open in no VM."""
        overlapped = any(each.active and not set(gpus).isdisjoint(each.addresses) for each in table)
        return not overlapped and not self._users.of_open(gpus)

    def test(self, partition: Partition) -> bool | None:
        """A `failures.Test`. It takes the lock for one partition only, so that pods can start in between."""
        with self._changing.held():
            board = self._board
            if board is None or not self.is_idle(board.table(), partition.addresses):
                return None
            with self._file.lock:  # so that it is deactivated also if the agent dies now
                record = self._file.record
                self._file.update(replace(record, released=record.released | {partition.addresses}))
            try:
                board.activate(partition.id)
            except FabricError as error:
                if not error.is_hardware_fault:
                    raise
                self._forget(partition.addresses)
                return False
            board.deactivate(partition.id)
            self._forget(partition.addresses)
            return True

    def deactivate_released_soon(self) -> None:
        if self._file.record.released:
            self._deactivator.run_soon()

    def deactivate_released(self) -> None:
        """Deactivate the partitions that have no owner and that no process uses. A failure shows in `error`.

        While Fabric Manager is not known to answer, that is left to another thread.
        """
        if self._board is not None and self._board.failure:
            self.deactivate_released_soon()
        else:
            self._deactivate_released()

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
                awaited = "Fabric Manager" if self._board.failure else "a process that has its GPUs open"
                cause = str(self._error or f"waits for {awaited}, to deactivate a released partition").rstrip(".")
                raise PartitionError(f"{cause}. It goes on by itself after {_GIVE_UP_SECONDS:g} s")
        self._give_up_at = self._error = None
        self.failures.forget_all()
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
        table = board.table()
        own = audit.partition_of(table, addresses)
        if own is None:
            raise FabricError(f"Fabric Manager no longer has it. {_OTHER_GPUS}.")
        grant = next((grant for grant in self._file.record.grants if grant.owner == owner), None)
        if grant is None:
            raise RefusedError(f"partition {own.id} has gone to another pod")
        has_ended = grant.link_lost and not self._users.of(gpus)  # the VM that lost its links
        if own.active and grant.activated and not has_ended:
            return own.id
        link_lost = grant.activated and not has_ended and self.note_cut(grant)
        if failed := self.failures.in_the_way(gpus):
            raise FabricError(f"Fabric Manager has just failed to activate {', '.join(failed)}. {_OTHER_GPUS}.")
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
        try:
            board.activate(own.id)
        except FabricError as error:
            if not error.is_hardware_fault:
                raise
            self.failures.note_failure(addresses)
            self._on_change()
            raise FabricError(f"{error} {_OTHER_GPUS}.") from error
        self.failures.note_success(addresses)
        self._mark_activated(owner, link_lost=link_lost)
        _log.info("activated partition %d for %s", own.id, grant.pod or grant.resource)
        self._on_change()
        return own.id

    def _mark_activated(self, owner: Owner, *, link_lost: bool) -> None:
        with self._file.lock:
            record = self._file.record
            grants = (replace(g, activated=True, link_lost=link_lost) if g.owner == owner else g for g in record.grants)
            self._file.commit(replace(record, grants=tuple(grants)))

    def _deactivate_released(self) -> None:
        if self._board is None or not self._file.record.released:
            return
        with self._changing.held():
            try:
                for addresses in self._file.record.released:
                    self._deactivate(addresses)
                    self._error = None
            except FabricError as error:
                self._failed(f"cannot deactivate a released partition: {error}")

    def _activated_for_a_grant(self, addresses: Collection[str]) -> bool:
        return any(g.activated and not set(g.addresses).isdisjoint(addresses) for g in self._file.record.grants)

    def _deactivate(self, addresses: tuple[str, ...]) -> None:
        # The activation of an overlapping partition has deactivated this one already.
        if not self._activated_for_a_grant(addresses):
            board = self._require_board()
            partition = audit.partition_of(board.table(), addresses)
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
        self._deactivate_released()
        return _RETRY_SECONDS if self._file.record.released and self._board is not None else None

    def _failed(self, message: str) -> PartitionError:
        message = message.rstrip(".")
        is_news = message != str(self._error)
        error = self._error = PartitionError(message)
        if is_news:
            _log.warning("%s", message)
            self._on_change()
        return error
