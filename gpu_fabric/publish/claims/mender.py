"""Brings back granted partitions that have gone down, brings up that of the containers, and has failed ones tested."""

import logging
import math
from collections.abc import Callable

from gpu_fabric.clock import Clock
from gpu_fabric.fabric import Board, FabricError
from gpu_fabric.publish.claims import audit
from gpu_fabric.publish.claims.partitions import Partitions
from gpu_fabric.publish.claims.record import CONTAINERS, Grant, GrantFile
from gpu_fabric.publish.errors import RefusedError
from gpu_fabric.publish.worker import Worker

_log = logging.getLogger(__name__)

_RETRY_SECONDS = 10.0


class Mender:
    """It works on a thread of its own, so that no pass waits for Fabric Manager. `on_change` is called from there."""

    def __init__(self, file: GrantFile, partitions: Partitions, clock: Clock, on_change: Callable[[], None]) -> None:
        self._file, self._partitions, self._clock, self._on_change = file, partitions, clock, on_change
        self._retry_at = -math.inf
        self._worker = Worker("partition mender", clock, self._work)

    def read_back(self) -> None:
        """Compare the grants with the board's last table, and start to mend what differs."""
        if (board := self._partitions.board) is None:
            return
        damaged = self._damaged(board)
        for grant in damaged:
            self._partitions.note_cut(grant)
        if board.failure is None and (damaged or self._awaiting_activation() or self._testable(board)):
            self._worker.run_soon()

    def close(self) -> None:
        self._worker.close()

    def _work(self) -> None:
        if (board := self._partitions.board) is None or board.failure:
            return
        try:
            for grant in self._damaged(board):
                self._mend(board, grant)
            for grant in self._awaiting_activation():
                self._activate(grant)
            for gpus in self._testable(board):
                whole = [each for each in board.last_table() if len(each.addresses) == len(each.modules)]
                self._partitions.failures.examine(gpus, whole, self._partitions.test)
                self._on_change()
        except FabricError as error:  # the next pass asks for this again
            _log.warning("cannot mend or test a partition: %s", error)

    def _damaged(self, board: Board) -> list[Grant]:
        """The activated grants whose partition is down, or was taken down by a restart that nobody has noted."""
        grants = [grant for grant in self._file.record.grants if grant.activated]  # before the table, which is newer
        try:
            interrupted = {each.id for each in board.activations() if each.interrupted} if grants else set()
        except FabricError:  # the step that sets Fabric Manager up reports it
            interrupted = set()
        return [
            grant
            for grant in grants
            if audit.is_cut(board, grant.addresses)
            or (not grant.link_lost and self._partitions.id_of(grant.addresses) in interrupted)
        ]

    def _mend(self, board: Board, grant: Grant) -> None:
        partition = audit.partition_of(board.last_table(), grant.addresses)
        if partition is None:
            return
        if partition.active:
            if not self._partitions.note_cut(grant):
                board.forget_interruption(partition.id)
        else:
            self._activate(grant)

    def _awaiting_activation(self) -> list[Grant]:
        """No pod asks for the containers' partition. Once it has lost its links, it is reset when they have ended."""
        grants = (grant for grant in self._file.record.grants if grant.owner == CONTAINERS)
        return [g for g in grants if not g.activated or (g.link_lost and not self._partitions.is_in_use(g))]

    def _activate(self, grant: Grant) -> None:
        if self._clock.monotonic() >= self._retry_at and not self._partitions.failures.in_the_way(grant.addresses):
            try:
                self._partitions.activate(grant)
            except RefusedError:
                self._retry_at = self._clock.monotonic() + _RETRY_SECONDS

    def _testable(self, board: Board) -> list[tuple[str, ...]]:
        return [gpus for gpus in self._partitions.failures.due() if self._partitions.is_idle(board.last_table(), gpus)]
