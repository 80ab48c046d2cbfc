"""Moving whole cards to vfio and back.

A run locks the bus and the state folder, plans, refuses what cannot work, loads absent drivers, and syncs the journal.
It asks the persistence daemon to let go of one GPU at a time, because nvidia-smi opens every GPU while it runs. Cards
then move in parallel. A GPU reaches vfio first and nvidia last, so that it is never on nvidia beside audio on vfio.
Each card is read back, and undone if a step failed. Every bind and unbind is made by a child process, since a write
that blocks cannot be cancelled.
"""

import contextlib
import fcntl
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from gpu_fabric.host import Host, HostError
from gpu_fabric.pci import checks
from gpu_fabric.pci.inventory import DEVICES, Inventory, scan
from gpu_fabric.pci.jobs import JobBuilder
from gpu_fabric.pci.journal import Journal, UnreadableJournalError, UnwritableJournalError, unwritable
from gpu_fabric.pci.mover import Sysfs
from gpu_fabric.pci.report import Notice, Reason, Report
from gpu_fabric.pci.run import Run
from gpu_fabric.pci.selection import Selection, select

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
        entries = Journal(self._host, self._state_dir, inventory).entries
        return [a for a in inventory.functions if a in entries and (entries[a].managed or entries[a].transit)]

    def is_recorded(self, inventory: Inventory, addresses: Iterable[str]) -> bool:
        """Whether the journal is whole, and has these functions as ours. Takes no lock. If not, a run mends it."""
        try:
            journal = Journal(self._host, self._state_dir, inventory)
        except HostError:
            return False
        entries = (journal.entries.get(address) for address in addresses if address in inventory.functions)
        return not journal.loss and all(entry and entry.managed and not entry.transit for entry in entries)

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

    def recover(self, inventory: Inventory) -> Report | None:
        """End the moves that a killed run left half done, and nothing else. None if none has left a function bare."""
        bare = [function.address for card in inventory.cards for function in card.functions if not function.driver]
        try:
            entries = Journal(self._host, self._state_dir, inventory).entries if bare else {}
        except HostError:
            return None
        if not any(address in entries and entries[address].transit for address in bare):
            return None
        return self._run(lambda builder: None, dry_run=False)

    def release(self, selection: Selection) -> Report:
        """`converge(None)`, read back: a warning names each GPU of ours that is gone, or of `selection` on vfio."""

        def add_jobs(builder: JobBuilder) -> None:
            builder.release(keep=())
            builder.warn_of_missing(None)

        report = self._run(add_jobs, dry_run=False)
        if not report.ok:
            return report
        explained = {notice.address for notice in report.warnings if notice.reason is Reason.GPU_UNREACHABLE}
        left = [
            checks.left_on_vfio(function.address)
            for function in select(self.scan(), selection).functions
            if function.is_primary and function.on_vfio and function.address not in explained
            # With no override, it is the kernel's ids= that has put it there, and not we.
            if self._sysfs.driver_state(function.address).override
        ]
        return report._replace(warnings=(*report.warnings, *left))

    def _run(self, add_jobs: Callable[[JobBuilder], object], dry_run: bool) -> Report:
        try:
            with self._exclusive(dry_run):
                # The child of a killed run may be in the middle of a healthy write, so it gets its full time.
                inventory = self._scan(grace=self._sysfs.timeout)
                journal = Journal(self._host, self._state_dir, inventory)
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
