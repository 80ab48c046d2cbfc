"""The journal: which driver each function had before we moved it. docs/binder.md describes the file."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from gpu_fabric import store
from gpu_fabric.host import HostError
from gpu_fabric.pci.address import normalize_address
from gpu_fabric.pci.inventory import Function, Inventory, is_vfio
from gpu_fabric.store import expect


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
    """The journal's `entries` by address, which a run changes in place and then saves."""

    def __init__(self, state_dir: Path, boot_id: str, inventory: Inventory) -> None:
        """Read the journal, keeping the entries that still describe this boot of this machine."""
        self.path = state_dir / "journal.json"
        self._boot_id = boot_id
        self._stored = self._read()
        written_in = self._stored.boot_id
        self.entries: dict[str, JournalEntry] = {}
        for address, entry in self._stored.entries.items():
            function = inventory.functions.get(address)
            if function is None and written_in == boot_id:
                self.entries[address] = entry  # off the bus for now; a rescan may bring it back
            elif function is None or function.id != entry.id:
                continue
            elif written_in != boot_id:
                if function.is_primary and function.on_vfio and is_vfio(entry.original.driver):
                    self.entries[address] = entry._replace(managed=False, transit=None)
            elif entry.transit or function.on_vfio or (entry.managed and function.driver is None):
                self.entries[address] = entry  # otherwise someone else has given it to a host driver

    def save(self, *, even_unchanged: bool = False) -> None:
        """Replace the file atomically and durably."""
        contents = _Contents(self._boot_id, dict(self.entries))
        if contents == self._stored and not even_unchanged:
            return
        try:
            _FORMAT.save(self.path, contents)
        except store.UnwritableError as error:
            raise UnwritableJournalError(error) from None
        self._stored = contents

    def _read(self) -> _Contents:
        try:
            return _FORMAT.load(self.path) or _Contents(self._boot_id, {})
        except store.CorruptError as error:
            raise UnreadableJournalError(
                f"The journal {self.path} is corrupt ({error.detail}). Put back a good copy, or move it away: "
                "`gpu-fabric restore` then gives each GPU to its host driver and leaves its other functions alone."
            ) from None
        except store.StoreError as error:
            raise UnreadableJournalError(str(error)) from None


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
