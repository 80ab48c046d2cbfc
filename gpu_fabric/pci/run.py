"""One run of the binder, from jobs to a report: check, journal, move, journal."""

import contextlib
import os
import threading
from collections.abc import Iterable

from gpu_fabric.host import BlockedError, HostError
from gpu_fabric.pci import checks, drivers
from gpu_fabric.pci.address import address_key
from gpu_fabric.pci.holders import Holder, holders
from gpu_fabric.pci.inventory import DEVICES, Function, Inventory, is_vfio
from gpu_fabric.pci.jobs import Job, JobBuilder, Purpose
from gpu_fabric.pci.journal import (
    DriverState,
    Journal,
    JournalEntry,
    Transit,
    UnwritableJournalError,
    is_worth_keeping,
    unwritable,
)
from gpu_fabric.pci.mover import Mover, MoveResult, Sysfs
from gpu_fabric.pci.persistence import end_persistence, set_persistence
from gpu_fabric.pci.report import Move, Notice, Reason, Report

_RECOVERIES = (Purpose.FINISH, Purpose.UNDO)


class Run:
    """One run of the binder, made while it has the locks."""

    def __init__(
        self, sysfs: Sysfs, inventory: Inventory, journal: Journal, builder: JobBuilder, dry_run: bool
    ) -> None:
        self._sysfs, self._host, self._inventory = sysfs, sysfs.host, inventory
        self._journal, self._builder, self._dry_run = journal, builder, dry_run
        self._refusals, self._warnings = list(builder.refusals), list(builder.warnings)
        self._warnings += [journal.loss] if journal.loss else []
        self._load_errors: dict[str, str | None] = {}
        self._states: dict[str, DriverState] = {}

    def execute(self) -> Report:
        jobs = self.prepare()
        if self._dry_run:
            after = {a: driver and drivers.likely_name(driver) for job in jobs for a, driver in job.drivers.items()}
        else:
            self.apply(jobs)
            after = {address: self._sysfs.driver(address) for job in jobs for address in job.drivers}
        for notice in self._refusals:
            if notice.reason is Reason.STUCK and notice.address:
                after.pop(notice.address, None)  # its driver link says nothing yet
        before = {address: self._inventory.functions[address].driver for address in after}
        moves = [Move(a, before[a], after[a]) for a in sorted(after, key=address_key) if before[a] != after[a]]
        self._warnings += checks.audio_beside_nvidia(self._inventory, after)
        refused = {notice.address for notice in self._refusals}
        warnings = (n for n in self._warnings if n.reason is not Reason.HOST_DRIVER_MISSING or n.address not in refused)
        return Report(tuple(moves), _ordered(self._refusals), _ordered(warnings))

    def prepare(self) -> list[Job]:
        """The jobs that pass every check, with their drivers loaded."""
        planned = self._builder.jobs
        if not self._dry_run and any(job.moving for job in planned):
            self._require_write_access(planned)
            try:
                self._host.start_children(sum(bool(job.moving) for job in planned))
            except OSError as error:
                raise HostError(f"Cannot start a child process: {error.strerror}. Check the process limits.") from None
        found = holders(self._host, self._inventory, [address for job in planned for address in job.leaving])
        jobs = []
        for job in planned:
            if refusals := self._obstacles(job, found):
                self._refusals += refusals
            else:
                jobs.append(job)
        for ways in self._builder.recoveries({address for job in jobs for address in job.drivers}):
            jobs += self._choose_recovery(ways)
        return jobs

    def apply(self, jobs: list[Job]) -> None:
        jobs = [job for job in jobs if self._record(job)]
        if any(job.purpose in (Purpose.BIND, Purpose.UNBIND) for job in jobs):
            self._record_already_on_vfio()
        self._journal.save()
        held = self._end_persistence(jobs)
        results: list[tuple[Job, MoveResult]] = []
        crashes: list[BaseException] = []

        def move(job: Job) -> None:
            try:
                results.append((job, self._move(job, held.get(job, []))))
            except BaseException as error:
                crashes.append(error)

        threads = [threading.Thread(target=move, args=[job], name="gpu-fabric-move") for job in jobs]
        try:
            for thread in threads:
                thread.start()
        finally:
            _join_all(threads)
        if crashes:
            raise crashes[0]
        for job, result in results:
            self._conclude(job, result)
        try:
            self._journal.save()
        except UnwritableJournalError as error:
            message = f"{error} The moves were made, and the next run records them."
            self._refusals.append(Notice(None, Reason.JOURNAL_UNWRITABLE, message))

    def _require_write_access(self, jobs: list[Job]) -> None:
        path = self._host.path(f"{DEVICES}/{jobs[0].functions[0].address}/driver_override")
        if path.exists() and not os.access(path, os.W_OK):
            raise HostError(f"Cannot write {path}. Run as root, with the host's /sys writable.")

    def _obstacles(self, job: Job, found: list[Holder]) -> list[Notice]:
        own = [holder for holder in found if holder.address in job.leaving]
        others = [holder for holder in own if not (holder.is_persistence_daemon and holder.through == "nvidia")]
        if others:
            return list(checks.in_use(self._inventory, others))
        job.persistent = list(dict.fromkeys(holder.address for holder in own))
        refusals: dict[str, Notice] = {}
        for function in job.moving:
            if name := job.drivers[function.address]:
                if problem := self._provide(name):
                    refusals.setdefault(name, checks.driver_missing(function.address, name, problem))
                job.drivers[function.address] = drivers.loaded_name(self._host, name) or name
        return list(refusals.values())

    def _provide(self, name: str) -> str | None:
        """Have a driver loaded, or say why it cannot be."""
        if drivers.loaded_name(self._host, name):
            return None
        if name not in self._load_errors:
            if self._dry_run:
                self._load_errors[name] = drivers.why_not_loadable(self._host, name)
            else:
                self._journal.save(even_unchanged=True)  # with a full disk, not even a module is loaded
                self._load_errors[name] = drivers.load(self._host, name)
        return self._load_errors[name]

    def _choose_recovery(self, ways: list[Job]) -> list[Job]:
        if stuck := [function.address for function in ways[0].functions if function.stuck]:
            self._refusals += map(checks.stuck, stuck)
            return [] if self._dry_run else ways[:1]
        obstacles = []
        for job in ways:
            refusals = self._obstacles(job, holders(self._host, self._inventory, job.leaving))
            if not refusals:
                verb = "finishes" if job.purpose is Purpose.FINISH else "undoes"
                message = f"An earlier run was cut short while moving this card. This run {verb} that move."
                self._warnings.append(Notice(job.functions[0].address, Reason.RECOVERED, message))
                return [job]
            obstacles.append(refusals)
        self._refusals += obstacles[0]
        return []

    def _record(self, job: Job) -> bool:
        """Put a job into the journal's entries. False if it has to be dropped."""
        for function in job.functions:
            if function.stuck:
                continue
            marker = self._sysfs.markers / function.address
            try:
                if not marker.exists():
                    self._sysfs.markers.mkdir(exist_ok=True)
                    marker.touch()
            except OSError as error:
                raise unwritable(marker, error) from None
            try:
                self._states[function.address] = self._sysfs.driver_state(function.address)
            except BlockedError:
                self._refusals.append(checks.stuck(function.address))
                return False
            except OSError as error:
                raise HostError(f"Cannot read {error.filename}: {error.strerror}. Run as root.") from None
        if job.purpose not in _RECOVERIES:
            for function in job.functions:
                self._journal.entries[function.address] = self._entry(job, function)
        for address in job.persistent:
            self._journal.entries[address] = self._journal.entries[address]._replace(persistence=True)
        return True

    def _record_already_on_vfio(self) -> None:
        """Journal the other GPUs that are on vfio already, or `restore --all` would take them for ours."""
        for function in (*self._inventory.gpus, *self._inventory.nvswitches):
            if function.on_vfio and not function.stuck and function.address not in self._journal.entries:
                with contextlib.suppress(BlockedError, OSError):
                    self._journal.entries[function.address] = JournalEntry(
                        function.id, self._sysfs.driver_state(function.address)
                    )

    def _entry(self, job: Job, function: Function) -> JournalEntry:
        now, driver = self._states[function.address], job.drivers[function.address]
        entry = self._journal.entries.get(function.address)
        interrupted = entry.transit if entry else None
        if job.purpose is Purpose.RESTORE:
            if entry is None or (is_vfio(entry.original.driver) and not is_vfio(driver)):
                entry = JournalEntry(function.id, DriverState(driver, None))
            exact = driver == entry.original.driver or entry.original.override != entry.original.driver
            goal = DriverState(driver, entry.original.override if exact else None)
        else:
            if entry is None or not (entry.managed or interrupted):
                awaits = function.is_primary and now == DriverState(None, None)
                awaits = awaits and not drivers.loaded_host_driver(self._host, function)
                entry = JournalEntry(function.id, now, awaits_driver=awaits)
            entry = entry._replace(managed=True)
            goal = now if now.driver == driver and not interrupted else DriverState(driver, driver)
        # After an interruption, the way back leads to where that move began, not to where it stopped.
        start = interrupted.start if interrupted else now
        return entry._replace(transit=Transit(start, goal, releases=job.purpose is Purpose.RESTORE))

    def _move(self, job: Job, refusals: list[Notice]) -> MoveResult:
        transits = {a: transit for a in job.drivers if (transit := self._journal.entries[a].transit)}
        now = {address: self._states[address] for address in transits if address in self._states}
        mover = Mover(self._sysfs, self._inventory, transits, now)
        if refusals:
            result = mover.retreat()
            result.refusals[:0] = refusals
            return result
        if job.purpose is Purpose.UNDO:
            return mover.retreat()
        return mover.advance(for_vm=job.purpose is Purpose.BIND and bool(job.moving))

    def _end_persistence(self, jobs: list[Job]) -> dict[Job, list[Notice]]:
        """Have the persistence daemon let go of every job's GPUs. Returns the refusals of those that are still held."""
        persistent = [address for job in jobs for address in job.persistent]
        if not persistent:
            return {}
        problems = end_persistence(self._host, self._inventory, persistent)
        for address in problems:
            self._journal.entries[address] = self._journal.entries[address]._replace(persistence=False)
        # That took time, so the other jobs are looked at again too.
        movable = [job for job in jobs if not any(function.stuck for function in job.functions)]
        found = holders(self._host, self._inventory, [address for job in movable for address in job.leaving])
        refusals = {}
        for job in movable:
            own = [problems[address] for address in job.persistent if address in problems]
            notices = checks.in_use(self._inventory, [holder for holder in found if holder.address in job.leaving])
            refusals[job] = [notice._replace(message=" ".join([notice.message, *own])) for notice in notices]
        return refusals

    def _conclude(self, job: Job, result: MoveResult) -> None:
        self._refusals += result.refusals
        if not result.reached:
            return
        for function in job.functions:
            address = function.address
            entry = self._journal.entries.pop(address)
            assert entry.transit
            if result.reached == "goal":
                managed = entry.managed and not entry.transit.releases
            else:
                managed = entry.managed and (entry.transit.start != entry.original or is_vfio(entry.original.driver))
            entry = entry._replace(managed=managed, transit=None)
            if entry.persistence and self._sysfs.driver(address) == "nvidia":
                entry = entry._replace(persistence=False)
                if problem := set_persistence(self._host, address, True):
                    self._warnings.append(Notice(address, Reason.PERSISTENCE_OFF, f"{problem} Run it by hand."))
            if is_worth_keeping(entry, function):
                self._journal.entries[address] = entry


def _join_all(threads: list[threading.Thread]) -> None:
    """Join the threads, putting off Ctrl-C: the lock must outlive every write, and each has a deadline."""
    interrupt = None
    for thread in threads:
        while thread.is_alive():
            try:
                thread.join()
            except KeyboardInterrupt as error:
                interrupt = error
    if interrupt:
        raise interrupt


def _ordered(notices: Iterable[Notice]) -> tuple[Notice, ...]:
    return tuple(sorted(dict.fromkeys(notices), key=lambda notice: address_key(notice.address or "")))
