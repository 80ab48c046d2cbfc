"""Keeps Fabric Manager's active partitions equal to the granted ones."""

import logging
import threading
import time
from collections.abc import Callable, Sequence

from gpu_fabric.fabric import Board, FabricError, Partition
from gpu_fabric.publish.devices import VfioUsers
from gpu_fabric.publish.endpoint import RefusedError
from gpu_fabric.publish.ledger import Entry, Ledger
from gpu_fabric.publish.record import RecordError
from gpu_fabric.publish.worker import Worker

_log = logging.getLogger(__name__)

# Each question to Fabric Manager costs a process, which an idle agent can afford only now and then.
_TABLE_SECONDS = 60.0
_RETRY_SECONDS = 2.0
_TURN_SECONDS = 25.0  # the kubelet gives PreStartContainer 30


class Activation:
    """Thread-safe. `on_change` is called when a partition has changed, or Fabric Manager has failed a request."""

    def __init__(self, ledger: Ledger, users: VfioUsers, on_change: Callable[[], None]) -> None:
        self.board: Board | None = None
        self.trouble = ""
        """Why the last change of a partition failed, until one succeeds."""
        self._ledger = ledger
        self._users = users
        self._on_change = on_change
        self._turn = threading.Lock()
        self._table: list[Partition] = []
        self._table_until = 0.0
        self._sweeper = Worker("partition release", self._sweep_until_done)

    def table(self) -> list[Partition]:
        """Fabric Manager's partitions, as read within the last minute. Raises FabricError."""
        if self.board is None or time.monotonic() >= self._table_until:
            self._table = self._board().partitions()
            self._table_until = time.monotonic() + _TABLE_SECONDS
        return self._table

    def forget_table(self) -> None:
        self._table_until = 0.0

    def number_of(self, addresses: Sequence[str]) -> int | None:
        partition = _exactly(self._table, addresses)
        return None if partition is None else partition.id

    def activate(self, entry: Entry) -> None:
        """Return once the grant's partition is active. Raises RefusedError."""
        listed = ", ".join(entry.grant.addresses)
        if not self._turn.acquire(timeout=_TURN_SECONDS):
            raise RefusedError(f"Fabric Manager is still busy with another partition, so {listed} must wait")
        try:
            self._activate(entry)
            self.trouble = ""
        except (FabricError, RecordError) as error:
            self._troubled(f"cannot activate the partition of {listed}: {error}")
            raise RefusedError(self.trouble) from error
        finally:
            self._turn.release()

    def release_soon(self) -> None:
        if self._ledger.leftovers:
            self._sweeper.kick()

    def release_now(self) -> None:
        """Deactivate the partitions that have been released. A failure shows in `trouble`."""
        with self._turn:
            try:
                for addresses in self._ledger.leftovers:
                    self._release(addresses)
                    self.trouble = ""
            except FabricError as error:
                self._troubled(f"cannot deactivate a released partition: {error}")

    def close(self) -> None:
        self._sweeper.close()

    def _board(self) -> Board:
        if self.board is None:
            raise FabricError("Fabric Manager has not been found on this node yet")
        return self.board

    def _activate(self, entry: Entry) -> None:
        board, gpus = self._board(), set(entry.grant.addresses)
        table = board.partitions()
        own = _exactly(table, entry.grant.addresses)
        if own is None:
            raise FabricError("Fabric Manager no longer has it; look for an NVLink fault in its log")
        if entry not in self._ledger.entries:
            raise RefusedError(f"partition {own.id} has gone to another pod")
        if own.active and entry.grant.activated:
            return
        for partition in table:
            if not partition.active or gpus.isdisjoint(partition.addresses):
                continue
            if partition is own:
                # The last tenant's links are reset, unless this pod's VM runs already, as Kata's may.
                if not self._users.of(gpus):
                    board.deactivate(own.id)
            elif self._in_use(set(partition.addresses) - gpus):
                raise RefusedError(f"partition {own.id} overlaps partition {partition.id}, which is active and in use")
            else:
                board.deactivate(partition.id)
        board.activate(own.id)
        self._ledger.mark_activated(entry)
        _log.info("activated partition %d for %s", own.id, entry.grant.pod or "a new pod")
        self._on_change()

    def _in_use(self, addresses: set[str]) -> bool:
        return any(e.grant.activated and addresses & set(e.grant.addresses) for e in self._ledger.entries) or bool(
            self._users.of(addresses)
        )

    def _release(self, addresses: tuple[str, ...]) -> None:
        # A later grant that overlaps it has dealt with it on activation.
        if not any(e.grant.activated and set(addresses) & set(e.grant.addresses) for e in self._ledger.entries):
            board = self._board()
            partition = _exactly(board.partitions(), addresses)
            if partition is not None and partition.active:
                if self._users.of(addresses):
                    return
                board.deactivate(partition.id)
                _log.info("deactivated partition %d", partition.id)
                self._on_change()
        self._ledger.drop_leftover(addresses)

    def _sweep_until_done(self) -> float | None:
        if self.board is not None:
            self.release_now()
        return _RETRY_SECONDS if self._ledger.leftovers and self.board is not None else None

    def _troubled(self, trouble: str) -> None:
        is_news, self.trouble = trouble != self.trouble, trouble
        if is_news:
            _log.warning("%s", trouble)
            self.forget_table()
            self._on_change()


def _exactly(table: Sequence[Partition], addresses: Sequence[str]) -> Partition | None:
    return next((partition for partition in table if set(partition.addresses) == set(addresses)), None)
