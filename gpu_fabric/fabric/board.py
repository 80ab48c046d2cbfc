"""An HGX board's partitions, by PCI address."""

import contextlib
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from gpu_fabric.api.reasons import Reason
from gpu_fabric.fabric.active import ActivePartition, ActiveSet, ActiveSetFile
from gpu_fabric.fabric.client import Client, Row
from gpu_fabric.fabric.driver import Daemon, Driver
from gpu_fabric.fabric.errors import FabricError

_UNKNOWN_PARTITION, _AWAITS_LIST = -1, -8


@dataclass(frozen=True)
class Partition:
    """A set of GPUs that Fabric Manager can connect by NVLink, apart from all others."""

    id: int
    addresses: tuple[str, ...]  # sorted
    active: bool
    modules: tuple[int, ...] = ()  # in Fabric Manager's order


@dataclass
class _Session:
    """One locked conversation with one Fabric Manager."""

    daemon: Daemon
    client: Client
    record: ActiveSet
    rows: list[Row]


class Board:
    """The partitions of one HGX board, as its Fabric Manager has them. Threads and processes may share one.

    Every method that asks Fabric Manager raises FabricError on failure.
    The first call that reaches a restarted Fabric Manager gives it back the partitions that were active.
    `modules` gives the module map, from ID to PCI address.
    """

    def __init__(self, driver: Driver, modules: Callable[[], Mapping[int, str]], *, timeout: float = 30) -> None:
        self._driver, self._modules, self._timeout = driver, modules, timeout
        self._active = ActiveSetFile(driver.host)
        self._last_rows: list[Row] = []
        self._answered_at = -math.inf
        self._failure: FabricError | None = FabricError("Fabric Manager has not been asked yet.", transient=True)

    @property
    def failure(self) -> FabricError | None:
        """Why `last_table` cannot be relied on, until Fabric Manager answers again."""
        return self._failure

    def partitions(self) -> list[Partition]:
        """The partitions whose GPUs are all in the module map, by ID. Each call asks Fabric Manager."""
        return [partition for partition in self.table() if len(partition.addresses) == len(partition.modules)]

    def table(self) -> list[Partition]:
        """Every partition. `addresses` leaves out a GPU that is not in the module map."""
        with self._session() as session:
            return self._mapped(session.rows)

    def last_table(self) -> list[Partition]:
        """What Fabric Manager said last, without asking."""
        return self._mapped(self._last_rows)

    def refresh(self, seconds: float) -> None:
        """Ask for the table, unless Fabric Manager gave it less than `seconds` ago and has not failed since."""
        if self._failure or self._driver.host.clock.monotonic() - self._answered_at >= seconds:
            self.table()

    def size(self) -> int:
        """How many GPUs the module map has."""
        return len(self._modules())

    def is_driver_loaded(self) -> bool:
        """Without NVIDIA's module no partition is routed, whatever Fabric Manager said last."""
        return self._driver.host.exists("sys/module/nvidia")

    def activate(self, id: int, vfs: Sequence[str] = ()) -> None:
        """Activate a partition, unless it is. In vGPU mode `vfs` has a function of each GPU, in module order."""
        with self._session() as session:
            row = _row(session.rows, id)
            known = session.record.partitions.get(id, ActivePartition(id))
            if row.active:
                if vfs and known.vfs and tuple(vfs) != known.vfs:
                    message = f"Partition {id} is active with {', '.join(known.vfs)}. Deactivate it first."
                    raise FabricError(message, Reason.PARTITION_IN_USE)
                session.record.partitions[id] = replace(known, inherited=False)
                return
            _check_activation(session, row, vfs)
            # Recorded first, so that a restart at any moment from here on resumes it.
            session.record.partitions[id] = ActivePartition(id, tuple(vfs))
            self._active.save(session.record)
            try:
                session.rows = session.client.set_active(id, True, vfs)
            except FabricError as error:
                if not error.transient:
                    self._remember(session)  # or a restart would resume what never was
                raise

    def deactivate(self, id: int) -> None:
        """Deactivate a partition, if it is active."""
        with self._session() as session:
            if _row(session.rows, id).active:
                session.rows = session.client.set_active(id, False)

    def activations(self) -> list[ActivePartition]:
        """What is recorded as active, without asking."""
        return list(self._active.load().partitions.values())

    def forget_interruption(self, id: int) -> None:
        """Note that no VM was there to lose its links when a restart took this partition down."""
        with self._active.locked():
            record = self._active.load()
            if id in record.partitions:
                record.partitions[id] = replace(record.partitions[id], interrupted=False)
                self._active.save(record)

    def free_leaked(self, in_use: Collection[str] | None) -> None:
        """Of the partitions from before a restart, deactivate those with no GPU `in_use`. None keeps them all."""
        with self._session() as session:
            for partition in self._mapped(session.rows):
                known = session.record.partitions.get(partition.id)
                if known is None or not known.inherited:
                    continue
                mapped = len(partition.addresses) == len(partition.modules)
                if in_use is not None and mapped and not any(address in in_use for address in partition.addresses):
                    session.rows = session.client.set_active(partition.id, False)
                session.record.partitions[partition.id] = replace(known, inherited=False)

    @contextlib.contextmanager
    def _session(self) -> Iterator[_Session]:
        with self._active.locked():
            session = None
            try:
                session = self._begin()
                yield session
                self._remember(session)
            except FabricError as error:
                if session is None or error.transient:
                    self._failure = error
                raise

    def _begin(self) -> _Session:
        daemon = self._driver.daemon()
        if daemon is None:
            message = "Fabric Manager is not running. Start the unit nvidia-fabricmanager, or the driver's pod."
            raise FabricError(message, Reason.WAITING_FOR_FABRIC_MANAGER, transient=True)
        client, record = Client(self._driver, daemon, self._timeout), self._active.load()
        rows = client.table() if record.instance == daemon.instance else _restore_partitions(client, daemon, record)
        session = _Session(daemon, client, record, rows)
        self._remember(session)
        return session

    def _remember(self, session: _Session) -> None:
        now = self._driver.daemon()
        if now is None or now.instance != session.daemon.instance:
            # The answer may be a new Fabric Manager's, whose empty list must not replace the record.
            raise FabricError(
                "Fabric Manager is restarting. Try again.", Reason.WAITING_FOR_FABRIC_MANAGER, transient=True
            )
        known = session.record.partitions
        active = {row.id: known.get(row.id, ActivePartition(row.id)) for row in session.rows if row.active}
        session.record = ActiveSet(now.instance, active)
        self._active.save(session.record)
        self._last_rows, self._failure = session.rows, None
        self._answered_at = self._driver.host.clock.monotonic()

    def _mapped(self, rows: list[Row]) -> list[Partition]:
        modules = self._modules()
        return [
            Partition(row.id, tuple(sorted(modules[m] for m in row.modules if m in modules)), row.active, row.modules)
            for row in rows
        ]


def _restore_partitions(client: Client, daemon: Daemon, record: ActiveSet) -> list[Row]:
    """Activate on a new Fabric Manager what its predecessor had. Safe to repeat after a failure at any point."""
    rows = _resume(client, record) if daemon.resuming else client.table()
    for known in list(record.partitions.values()):
        lost = any(row.id == known.id and not row.active for row in rows)
        record.partitions[known.id] = replace(known, inherited=True, interrupted=known.interrupted or lost)
        if lost:
            try:
                rows = client.set_active(known.id, True, known.vfs)
            except FabricError as error:
                if error.transient:
                    raise  # any other refusal is for good, and must not keep the rest of the board from working
    return rows


def _resume(client: Client, record: ActiveSet) -> list[Row]:
    if not record.partitions:
        with contextlib.suppress(FabricError):
            rows = client.table()
            if any(row.active for row in rows):
                return rows  # someone else resumed it, and an empty list could undo that
    # A start drops the partitions of a GPU that it finds faulty. Their IDs spoil the whole list, and which they are
    # cannot be asked before a list has been taken. So the longest list that it takes is searched for.
    ids = sorted(record.partitions)
    for kept in (each for count in range(len(ids), -1, -1) for each in itertools.combinations(ids, count)):
        if (resumed := _try_to_resume(client, kept)) is not None:
            return resumed
    return client.table()


def _try_to_resume(client: Client, ids: Sequence[int]) -> list[Row] | None:
    """The table, or None if Fabric Manager does not know one of these IDs and still waits for its list."""
    try:
        return client.resume(ids)
    except FabricError as refusal:
        if refusal.transient:
            raise
        try:
            return client.table()  # it takes the list only once
        except FabricError as error:
            if (refusal.code, error.code) != (_UNKNOWN_PARTITION, _AWAITS_LIST):
                raise
            return None


def _row(rows: list[Row], partition: int) -> Row:
    for row in rows:
        if row.id == partition:
            return row
    known = ", ".join(str(row.id) for row in rows) or "none"
    raise FabricError(f"Fabric Manager has no partition {partition}. It offers: {known}.", Reason.NO_SUCH_PARTITION)


def _check_activation(session: _Session, row: Row, vfs: Sequence[str]) -> None:
    if overlapping := [str(other.id) for other in session.rows if other.active and set(other.modules) & {*row.modules}]:
        message = f"Partition {row.id} shares a GPU with active partition {', '.join(overlapping)}."
        raise FabricError(f"{message} Deactivate that first, or choose another.", Reason.PARTITION_IN_USE)
    if session.daemon.mode != "2" and vfs:
        raise FabricError("Virtual functions need Fabric Manager in vGPU mode. Leave them out.", Reason.WRONG_FUNCTIONS)
    if session.daemon.mode == "2" and len(vfs) != len(row.modules):
        modules = ", ".join(map(str, row.modules))
        message = f"In vGPU mode partition {row.id} needs one virtual function for each of its modules ({modules})."
        raise FabricError(f"{message} Give each with --vf.", Reason.WRONG_FUNCTIONS)
