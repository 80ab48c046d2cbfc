"""The node's record of its GPUs and NVSwitches, which the agent keeps. docs/reference/formats.md describes the file."""

from collections.abc import Mapping
from pathlib import Path
from types import NoneType
from typing import Any, NamedTuple

from gpu_fabric import store
from gpu_fabric.pci.address import normalize_address
from gpu_fabric.pci.inventory import Kind

FILE = "gpus.json"


class Symptoms(NamedTuple):
    """What the readings of one GPU have shown in one boot. Times are seconds of that boot's monotonic clock."""

    answered: bool = False  # at least once since it came onto the bus
    silent_since: float | None = None
    widest: int = 0  # lanes
    narrow_since: float | None = None
    fatal_errors: Mapping[str, int] = {}  # of the function and its bridges, by address
    fatal_at: float | None = None  # when a count last rose
    reason: str | None = None  # of the fault that stands
    message: str = ""
    sound_since: float | None = None  # while that fault waits to be lifted
    lifted_at: float | None = None
    relapses: int = 0


class KnownGpu(NamedTuple):
    """A GPU or NVSwitch that the node has shown. It has no `state` if the pool does not take it, or can spare it."""

    id: str
    kind: Kind
    group: int | None = None
    siblings: Mapping[str, str] = {}  # the PCI IDs of its card's other functions, by address
    boot_id: str = ""  # when the agent last looked for it
    on_bus: bool = True
    served_by: str | None = None  # the binder under which it was last in service
    state: str | None = None
    reason: str | None = None
    message: str | None = None
    since: str | None = None
    uuid: str | None = None
    serial: str | None = None
    symptoms: Symptoms = Symptoms()


def load(state_dir: Path) -> dict[str, KnownGpu] | None:
    """The record by address, or None if there is none. Raises store.StoreError."""
    return _FORMAT.load(state_dir / FILE)


def save(state_dir: Path, gpus: Mapping[str, KnownGpu]) -> None:
    """Write the record, unless the file holds it already. Raises store.StoreError."""
    _FORMAT.save_if_changed(state_dir / FILE, dict(gpus))


_TEXT, _TIME = (str, NoneType), (int, float, NoneType)
# Each field's key in the file, and the types that it may have there.
_Keys = Mapping[str, tuple[str, tuple[type, ...]]]
_GPU_KEYS: _Keys = {
    "id": ("id", (str,)),
    "group": ("iommuGroup", (int, NoneType)),
    "boot_id": ("bootId", (str,)),
    "on_bus": ("onBus", (bool,)),
    "served_by": ("servedBy", _TEXT),
    **{name: (name, _TEXT) for name in ("state", "reason", "message", "since", "uuid", "serial")},
}
_SYMPTOM_KEYS: _Keys = {
    "answered": ("answered", (bool,)),
    "silent_since": ("silentSince", _TIME),
    "widest": ("widest", (int,)),
    "narrow_since": ("narrowSince", _TIME),
    "fatal_errors": ("fatalErrors", (dict,)),
    "fatal_at": ("fatalAt", _TIME),
    "reason": ("reason", _TEXT),
    "message": ("message", (str,)),
    "sound_since": ("soundSince", _TIME),
    "lifted_at": ("liftedAt", _TIME),
    "relapses": ("relapses", (int,)),
}


def _serialize(gpus: dict[str, KnownGpu]) -> store.Document:
    def written(value: object, keys: _Keys) -> store.Document:
        return {key: getattr(value, name) for name, (key, _) in keys.items()}

    return {
        "gpus": {
            address: written(gpu, _GPU_KEYS)
            | {"kind": gpu.kind, "siblings": dict(gpu.siblings), "symptoms": written(gpu.symptoms, _SYMPTOM_KEYS)}
            for address, gpu in sorted(gpus.items())
        }
    }


def _parse(document: store.Document) -> dict[str, KnownGpu]:
    def read(entry: store.Document, keys: _Keys) -> dict[str, Any]:
        for key, types in keys.values():
            if not isinstance(entry[key], types):
                raise TypeError(f"{key} cannot be {type(entry[key]).__name__}")
        return {name: entry[key] for name, (key, _) in keys.items()}

    def symptoms(entry: store.Document) -> Symptoms:
        counts = {address: store.expect(count, int) for address, count in entry["fatalErrors"].items()}
        return Symptoms(**read(entry, _SYMPTOM_KEYS))._replace(fatal_errors=counts)

    return {
        normalize_address(address): KnownGpu(
            kind=Kind(entry["kind"]),
            siblings={normalize_address(a): store.expect(pci_id, str) for a, pci_id in entry["siblings"].items()},
            symptoms=symptoms(entry["symptoms"]),
            **read(entry, _GPU_KEYS),
        )
        for address, entry in document["gpus"].items()
    }


_FORMAT = store.Format(_parse, _serialize)
