"""Moving whole cards to vfio and back."""

import contextlib
import fcntl
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from gpu_fabric.host import Host, HostError
from gpu_fabric.pci.inventory import DEVICES, Inventory, scan
from gpu_fabric.pci.jobs import JobBuilder
from gpu_fabric.pci.journal import Journal, UnreadableJournalError, UnwritableJournalError, unwritable
from gpu_fabric.pci.mover import Sysfs
from gpu_fabric.pci.report import Notice, Reason, Report
from gpu_fabric.pci.run import Run
from gpu_fabric.pci.selection import Selection

__all__ = ["Binder"]


class _LockedOutError(HostError):
    pass


_REASON_BY_ERROR: dict[type[HostError], Reason] = {
    _LockedOutError: Reason.ANOTHER_RUN,
    UnreadableJournalError: Reason.JOURNAL_UNREADABLE,
    UnwritableJournalError: Reason.JOURNAL_UNWRITABLE,
}


class Binder:
    """The binder of one host, which moves cards between drivers. A failure is a refusal in the report, not an error.

    Every run also ends any move that an earlier one left half done. `timeout` bounds each write that can block, and
    the wait for another run, in seconds. A dry run only reads.
    """

    def __init__(self, host: Host, state_dir: Path, *, timeout: float = 30) -> None:
        self._host, self._state_dir = host, Path(state_dir).absolute()
        self._sysfs = Sysfs(host, self._state_dir / "in-flight", timeout)

    def scan(self) -> Inventory:
        """The inventory, in which a function is `stuck` while a write to it has not returned. Never waits for a run."""
        return self._scan(grace=0)

    def held(self) -> list[str]:
        """The functions that `converge(None)` would give back. Raises HostError if the journal is unreadable."""
        inventory = self.scan()
        entries = Journal(self._state_dir, self._host.boot_id(), inventory).entries
        return [a for a in inventory.functions if a in entries and (entries[a].managed or entries[a].transit)]

    def bind(self, selection: Selection, dry_run: bool = False) -> Report:
        """Put every function of the selected cards on vfio."""
        return self._run(lambda builder: builder.bind(selection), dry_run)

    def restore(self, selection: Selection, dry_run: bool = False, *, to_host: bool = False) -> Report:
        """Give the selected cards back what they had.

        A GPU that the journal does not know goes to its host driver. With `to_host`, so does one that began on vfio.
        """
        return self._run(lambda builder: builder.restore(selection, to_host), dry_run)

    def unbind(self, selection: Selection, dry_run: bool = False) -> Report:
        """Take just the selected functions off their drivers."""
        return self._run(lambda builder: builder.unbind(selection), dry_run)

    def lend(self, selection: Selection) -> Report:
        """Put the selected GPUs on `nvidia`, wherever they began, so that the driver can be asked about them."""
        return self._run(lambda builder: builder.lend(selection), dry_run=False)

    def converge(self, selection: Selection | None, dry_run: bool = False) -> Report:
        """Bind exactly `selection`, and give back whatever else we have moved. Touches nothing else."""
        return self._run(lambda builder: builder.release(keep=builder.bind(selection) if selection else ()), dry_run)

    def _run(self, add_jobs: Callable[[JobBuilder], object], dry_run: bool) -> Report:
        try:
            with self._exclusive(dry_run):
                # The child of a killed run may be in the middle of a healthy write, so it gets its full time.
                inventory = self._scan(grace=self._sysfs.timeout)
                journal = Journal(self._state_dir, self._host.boot_id(), inventory)
                builder = JobBuilder(self._host, inventory, journal.entries)
                add_jobs(builder)
                try:
                    return Run(self._sysfs, inventory, journal, builder, dry_run).execute()
                finally:
                    self._host.stop_worker()
        except HostError as error:
            reason = _REASON_BY_ERROR.get(type(error), Reason.HOST_UNUSABLE)
            return Report(refusals=(Notice(None, reason, f"{error} Nothing was changed."),))

    def _scan(self, grace: float) -> Inventory:
        try:
            markers = list(self._sysfs.markers.iterdir())
        except OSError:
            markers = []
        return scan(self._host, stuck={marker.name for marker in markers if self._host.is_blocked(marker, grace=grace)})

    @contextlib.contextmanager
    def _exclusive(self, dry_run: bool) -> Iterator[None]:
        """Lock the bus, which runs with other state directories share, and then the state directory."""
        if not self._host.exists(DEVICES):
            scan(self._host)  # raises, saying why
        clock = self._host.clock
        deadline = clock.monotonic() + self._sysfs.timeout
        with contextlib.ExitStack() as locks:
            for folder in (self._host.path(DEVICES), self._state_dir):
                try:
                    if not dry_run:
                        folder.mkdir(parents=True, exist_ok=True)
                    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
                except OSError as error:
                    if dry_run:
                        continue
                    raise unwritable(folder, error) from None
                locks.callback(os.close, descriptor)
                while not _try_lock(descriptor):
                    if clock.monotonic() >= deadline:
                        raise _LockedOutError("Another run of gpu-fabric is moving devices. Try again when it ends.")
                    clock.sleep(0.05)
            yield


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
