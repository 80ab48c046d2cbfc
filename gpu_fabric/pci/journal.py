"""The journal: which driver each function had before we moved it. docs/reference/formats.md describes the file.

Entries describe one boot. After a reboot they are dropped, except for GPUs that began on vfio and are there again. An
entry is also dropped if another device has its address, or someone else has given the function to a host driver. The
spare lies in /run, which lasts exactly as long as the bindings. A corrupt file is kept as journal.json.corrupt.
"""

import contextlib
import os
import re
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from gpu_fabric import store
from gpu_fabric.host import Host, HostError
from gpu_fabric.pci.address import normalize_address
from gpu_fabric.pci.inventory import Function, Inventory, is_vfio
from gpu_fabric.pci.report import Notice, Reason
from gpu_fabric.store import expect

_SPARES = "run/gpu-fabric/journals"
_SET_ASIDE = "journal.json.corrupt"


class UnreadableJournalError(HostError):
    pass


class UnwritableJournalError(HostError):
    def __init__(self, cause: store.UnwritableError) -> None:
        super().__init__(f"{str(cause).removesuffix('.')}, or choose another --state-dir.")


class DriverState(NamedTuple):
    """A function's driver and its `driver_override`."""

    driver: str | None
    override: str | None


class Transit(NamedTuple):
    """A move that was begun and is not known to have ended."""

    start: DriverState
    goal: DriverState
    releases: bool  # reaching the goal gives the function back to the host


class JournalEntry(NamedTuple):
    """What the journal knows of one function."""

    id: str
    original: DriverState
    managed: bool = False  # we moved it, and must give it back; "held" in the file
    awaits_driver: bool = False  # it had no driver only because none was loaded
    persistence: bool = False  # we turned persistence mode off
    transit: Transit | None = None


def is_worth_keeping(entry: JournalEntry, function: Function) -> bool:
    # A GPU that began on vfio is remembered after its release, so that a second `restore` leaves it there too.
    began_on_vfio = function.is_primary and is_vfio(entry.original.driver)
    return entry.managed or entry.transit is not None or began_on_vfio


class _Contents(NamedTuple):
    boot_id: str
    entries: dict[str, JournalEntry]


class Journal:
    """The journal's `entries` by address, which a run changes in place and then saves.

    A spare copy lies in the host's /run, which lasts exactly as long as the bindings do.
    """

    def __init__(self, host: Host, state_dir: Path, inventory: Inventory) -> None:
        """Read the journal, keeping the entries that still describe this boot of this machine."""
        self.path = state_dir / "journal.json"
        self.loss: Notice | None = None  # what the next `save` mends
        self._host, self._boot_id = host, host.boot_id()
        self._spare_path = _spare_path(host, state_dir)
        self._spare = self._read_spare()
        self._is_corrupt = False
        self._stored = self._read()
        self.entries = self._still_true(self._stored, inventory)
        own = self._stored.entries if self._stored.boot_id == self._boot_id else {}
        lost = self._still_true(_Contents(self._boot_id, self._spare), inventory)
        if lost := {address: entry for address, entry in lost.items() if address not in own}:
            self.entries |= lost
            message = f"The journal {self.path} had lost {', '.join(lost)}. Its spare copy in /run makes up for that."
            self.loss = Notice(None, Reason.JOURNAL_LOST, message)

    def save(self, *, even_unchanged: bool = False) -> None:
        """Replace the file atomically and durably."""
        contents = _Contents(self._boot_id, dict(self.entries))
        if self._is_corrupt:
            with contextlib.suppress(OSError):
                self.path.replace(self.path.with_name(_SET_ASIDE))
        if contents != self._stored or even_unchanged or self._is_corrupt:
            try:
                _FORMAT.save(self.path, contents)
            except store.UnwritableError as error:
                raise UnwritableJournalError(error) from None
        self._stored, self._is_corrupt = contents, False
        if contents.entries != self._spare:
            self._save_spare(contents)

    def _still_true(self, contents: _Contents, inventory: Inventory) -> dict[str, JournalEntry]:
        entries, this_boot = {}, contents.boot_id == self._boot_id
        for address, entry in contents.entries.items():
            function = inventory.functions.get(address)
            if function is None and this_boot:
                entries[address] = entry  # off the bus for now; a rescan may bring it back
            elif function is None or function.id != entry.id:
                continue
            elif not this_boot:
                if function.is_primary and function.on_vfio and is_vfio(entry.original.driver):
                    entries[address] = entry._replace(managed=False, transit=None)
            elif entry.transit or function.on_vfio or (entry.managed and function.driver is None):
                entries[address] = entry  # otherwise someone else has given it to a host driver
        return entries

    def _read(self) -> _Contents:
        empty = _Contents(self._boot_id, {})
        try:
            return _FORMAT.load(self.path) or empty
        except store.CorruptError as error:
            if not self._spare and not self._is_from_earlier_boot():
                raise UnreadableJournalError(
                    f"The journal {self.path} is corrupt ({error.detail}). Put back a good copy, reboot, or move it "
                    "away: `gpu-fabric restore` then gives each GPU to its host driver and leaves its other functions "
                    "alone."
                ) from None
            why = "its spare copy in /run is whole" if self._spare else "no binding outlasts the reboot since"
            message = f"The journal {self.path} is corrupt, and is set aside as {_SET_ASIDE}: {why}."
            self.loss, self._is_corrupt = Notice(None, Reason.JOURNAL_LOST, message), True
            return empty
        except store.StoreError as error:
            raise UnreadableJournalError(str(error)) from None

    def _is_from_earlier_boot(self) -> bool:
        """Of a corrupt file: by what is left of it, or else by its age."""
        try:
            with open(self.path, "rb") as file:
                start, written = file.read(256), os.fstat(file.fileno()).st_mtime
        except OSError:
            return False
        if match := re.search(rb'"bootId": "([-0-9a-f]{8,})', start):
            return not self._boot_id.startswith(match[1].decode())
        booted = re.search(r"^btime (\d+)", self._host.read("proc/stat") or "", re.MULTILINE)
        return booted is not None and written < int(booted[1])

    def _read_spare(self) -> dict[str, JournalEntry]:
        try:
            spare = _FORMAT.load(self._spare_path)
        except store.StoreError:
            return {}
        return spare.entries if spare and spare.boot_id == self._boot_id else {}

    def _save_spare(self, contents: _Contents) -> None:
        """A host whose /run cannot be written goes without. None is better than one that is out of date."""
        self._spare = contents.entries
        if contents.entries:
            with contextlib.suppress(store.UnwritableError):
                _FORMAT.save(self._spare_path, contents)
                return
        with contextlib.suppress(OSError):
            self._spare_path.unlink()


def _spare_path(host: Host, state_dir: Path) -> Path:
    """Each state directory has its own, under the same name on the host as in a container."""
    on_host = state_dir.relative_to(host.root) if state_dir.is_relative_to(host.root) else state_dir
    return host.path(f"{_SPARES}/{zlib.crc32(os.fsencode(on_host).lstrip(b'/')):08x}.json")


def unwritable(path: Path, error: OSError) -> UnwritableJournalError:
    """The error for any other file of the state directory."""
    return UnwritableJournalError(store.UnwritableError(path, error))


def _serialize(contents: _Contents) -> store.Document:
    functions = {address: _entry_to_json(entry) for address, entry in sorted(contents.entries.items())}
    return {"bootId": contents.boot_id, "functions": functions}


def _parse(document: store.Document) -> _Contents:
    functions = expect(document["functions"], dict)
    entries = {normalize_address(address): _entry_from_json(entry) for address, entry in functions.items()}
    return _Contents(expect(document["bootId"], str), entries)


_FORMAT = store.Format(_parse, _serialize)


def _entry_to_json(entry: JournalEntry) -> dict[str, Any]:
    transit = entry.transit
    return {
        "id": entry.id,
        "original": entry.original._asdict(),
        "held": entry.managed,
        "awaitsDriver": entry.awaits_driver,
        "persistence": entry.persistence,
        "transit": transit and _transit_to_json(transit),
    }


def _transit_to_json(transit: Transit) -> dict[str, Any]:
    return {"start": transit.start._asdict(), "goal": transit.goal._asdict(), "releases": transit.releases}


def _entry_from_json(entry: dict[str, Any]) -> JournalEntry:
    transit = None
    if (raw := entry["transit"]) is not None:
        transit = Transit(_driver_state(raw["start"]), _driver_state(raw["goal"]), expect(raw["releases"], bool))
    return JournalEntry(
        id=expect(entry["id"], str),
        original=_driver_state(entry["original"]),
        managed=expect(entry["held"], bool),
        awaits_driver=expect(entry["awaitsDriver"], bool),
        persistence=expect(entry["persistence"], bool),
        transit=transit,
    )


def _driver_state(state: dict[str, Any]) -> DriverState:
    driver, override = state["driver"], state["override"]
    if driver is not None and not re.fullmatch(r"\w[\w .+-]*", expect(driver, str)):
        raise ValueError(f"{driver[:40]!r} is not a driver's name")
    return DriverState(driver, override if override is None else expect(override, str))
