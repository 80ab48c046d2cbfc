"""The durable record of what each function had before we moved it. docs/binder.md describes the file."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from gpu_fabric.host import HostError
from gpu_fabric.pci.address import normalize_address
from gpu_fabric.pci.inventory import Function, Inventory, is_vfio
from gpu_fabric.store import replace_file

VERSION = 1

_MAX_BYTES = 4 << 20
_T = TypeVar("_T")


class UnreadableJournalError(HostError):
    pass


class UnwritableJournalError(HostError):
    pass


class Binding(NamedTuple):
    driver: str | None
    override: str | None


class Transit(NamedTuple):
    """A move that was begun and is not known to have ended."""

    start: Binding
    goal: Binding
    releases: bool  # reaching the goal gives the function back to the host


class Entry(NamedTuple):
    id: str
    original: Binding
    held: bool = False  # ours to give back
    awaits_driver: bool = False  # it had no driver only because none was loaded
    persistence: bool = False  # we turned persistence mode off
    transit: Transit | None = None


def is_worth_keeping(entry: Entry, function: Function) -> bool:
    # A GPU that began on vfio is remembered after its release, so that a second `restore` leaves it there too.
    began_on_vfio = function.is_primary and is_vfio(entry.original.driver)
    return entry.held or entry.transit is not None or began_on_vfio


class Journal:
    def __init__(self, state_dir: Path, boot_id: str, inventory: Inventory) -> None:
        """Read the journal, keeping the entries that still describe this boot of this machine."""
        self.path = state_dir / "journal.json"
        self._boot_id = boot_id
        written_in, self._stored = self._read()
        self.entries: dict[str, Entry] = {}
        for address, entry in self._stored.items():
            function = inventory.functions.get(address)
            if function is None and written_in == boot_id:
                self.entries[address] = entry  # off the bus for now; a rescan may bring it back
            elif function is None or function.id != entry.id:
                continue
            elif written_in != boot_id:
                if function.is_primary and function.on_vfio and is_vfio(entry.original.driver):
                    self.entries[address] = entry._replace(held=False, transit=None)
            elif entry.transit or function.on_vfio or (entry.held and function.driver is None):
                self.entries[address] = entry  # otherwise someone else has given it to a host driver
        self._stored_in = written_in

    def save(self, *, even_unchanged: bool = False) -> None:
        """Replace the file atomically and durably."""
        if (self._boot_id, self.entries) == (self._stored_in, self._stored) and not even_unchanged:
            return
        functions = {address: _entry_to_json(entry) for address, entry in sorted(self.entries.items())}
        text = json.dumps({"version": VERSION, "bootId": self._boot_id, "functions": functions}) + "\n"
        try:
            replace_file(self.path, text.encode())
        except OSError as error:
            raise unwritable(self.path, error) from None
        self._stored_in, self._stored = self._boot_id, dict(self.entries)

    def _read(self) -> tuple[str, dict[str, Entry]]:
        try:
            with open(self.path, "rb") as file:
                data = file.read(_MAX_BYTES + 1)
        except (FileNotFoundError, NotADirectoryError):
            return self._boot_id, {}
        except OSError as error:
            raise UnreadableJournalError(f"Cannot read {self.path}: {error.strerror}. Run as root.") from None
        try:
            if len(data) > _MAX_BYTES:
                raise ValueError("it is over 4 MiB")
            document = _typed(json.loads(data), dict)
            if (version := _typed(document["version"], int)) != VERSION:
                raise UnreadableJournalError(
                    f"{self.path} has format version {version}, and this gpu-fabric reads version {VERSION}. "
                    "Use the release that wrote it."
                )
            entries = {
                normalize_address(address): _entry_from_json(entry)
                for address, entry in _typed(document["functions"], dict).items()
            }
            return _typed(document["bootId"], str), entries
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            detail = f"{error} is missing" if isinstance(error, KeyError) else error
            raise UnreadableJournalError(
                f"The journal {self.path} is corrupt ({detail}). Put back a good copy, or move it away: "
                "`gpu-fabric restore` then gives each GPU to its host driver and leaves its other functions alone."
            ) from None


def unwritable(path: Path, error: OSError) -> UnwritableJournalError:
    fix = "Run as root" if isinstance(error, PermissionError) else "Make room there, or make it writable"
    return UnwritableJournalError(f"Cannot write {path}: {error.strerror}. {fix}, or choose another --state-dir.")


def _entry_to_json(entry: Entry) -> dict[str, Any]:
    transit = entry.transit
    return {
        "id": entry.id,
        "original": entry.original._asdict(),
        "held": entry.held,
        "awaitsDriver": entry.awaits_driver,
        "persistence": entry.persistence,
        "transit": transit and _transit_to_json(transit),
    }


def _transit_to_json(transit: Transit) -> dict[str, Any]:
    return {"start": transit.start._asdict(), "goal": transit.goal._asdict(), "releases": transit.releases}


def _entry_from_json(entry: dict[str, Any]) -> Entry:
    transit = None
    if (raw := entry["transit"]) is not None:
        transit = Transit(_binding(raw["start"]), _binding(raw["goal"]), _typed(raw["releases"], bool))
    return Entry(
        id=_typed(entry["id"], str),
        original=_binding(entry["original"]),
        held=_typed(entry["held"], bool),
        awaits_driver=_typed(entry["awaitsDriver"], bool),
        persistence=_typed(entry["persistence"], bool),
        transit=transit,
    )


def _binding(binding: dict[str, Any]) -> Binding:
    driver, override = binding["driver"], binding["override"]
    if driver is not None and not re.fullmatch(r"\w[\w .+-]*", _typed(driver, str)):
        raise ValueError(f"{driver[:40]!r} is not a driver's name")
    return Binding(driver, override if override is None else _typed(override, str))


def _typed(value: object, kind: type[_T]) -> _T:
    if not isinstance(value, kind):
        raise TypeError(f"expected {kind.__name__}, found {type(value).__name__}")
    return value
