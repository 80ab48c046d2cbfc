"""The module map: each GPU's place on the baseboard. Only NVIDIA's driver can tell it, and only for its own GPUs."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from gpu_fabric import store
from gpu_fabric.api.reasons import Reason
from gpu_fabric.fabric import files
from gpu_fabric.fabric.driver import Driver, said
from gpu_fabric.fabric.errors import FabricError
from gpu_fabric.host import Host
from gpu_fabric.pci import Function, Inventory, normalize_address
from gpu_fabric.pci.address import FULL_ADDRESS

_FILE = "module-map.json"
_MOST_MODULES = 16
_GPU_HEADING = re.compile(rf"^GPU ({FULL_ADDRESS})\s*$", re.MULTILINE | re.IGNORECASE)
_MODULE_FIELD = re.compile(r"^\s+(?:GPU )?Module Id\s*:\s*([0-9]{1,9})\s*$", re.MULTILINE | re.IGNORECASE)


@dataclass(frozen=True)
class ModuleMap:
    """The PCI address of each module ID, in `modules`, and the hardware for which that was read."""

    machine: str
    boot_id: str
    gpus: Mapping[str, str]  # PCI ID by address
    modules: Mapping[int, str] = field(default_factory=dict)

    @classmethod
    def load(cls, host: Host, inventory: Inventory, state_dir: Path, *, last: "ModuleMap | None" = None) -> Self:
        """The stored map, or the `last` one if that is missing or damaged. It is empty if the hardware has changed."""
        machine = (host.read("sys/class/dmi/id/product_uuid") or "").lower()
        empty = cls(machine, host.boot_id(), {gpu.address: gpu.id for gpu in board_gpus(inventory)})
        try:
            stored = files.load(_FORMAT, state_dir / _FILE)
        except FabricError as error:
            if error.reason != Reason.RECORD_CORRUPT:
                raise
            stored = None
        if (stored := stored or last) is None:
            return empty
        if stored.boot_id == empty.boot_id and all(stored.gpus.get(a, id_) == id_ for a, id_ in empty.gpus.items()):
            # A GPU that leaves the bus or comes back renumbers nothing, and the others may be in use.
            return cls(stored.machine, stored.boot_id, {**stored.gpus, **empty.gpus}, stored.modules)
        same_hardware = (stored.machine, stored.gpus) == (empty.machine, empty.gpus)
        return replace(empty, modules=stored.modules) if same_hardware else empty

    def save(self, state_dir: Path) -> None:
        files.save(_FORMAT, state_dir / _FILE, self)

    def unknown(self, inventory: Inventory) -> list[Function]:
        return [gpu for gpu in board_gpus(inventory) if gpu.address not in self.modules.values()]

    def with_reading(self, driver: Driver, only: Collection[str] = ()) -> Self:
        """Add what the driver says now, of all GPUs or `only` those. If that contradicts this map, it replaces it."""
        done = driver.run(*query(only))
        read = {address: module for address, module in parse_query(done.stdout).items() if address in self.gpus}
        if done.returncode and not read:
            message = f"`nvidia-smi -q` failed: {said(done)}. Look for NVRM errors in the kernel log."
            raise FabricError(message, Reason.WAITING_FOR_MODULE_MAP, transient=True)
        if not _is_valid(list(read.values())):
            listed = ", ".join(f"{address} = {module}" for address, module in read.items())
            message = f"The driver's module IDs are not those of one board ({listed}). Check the board's firmware."
            raise FabricError(message, Reason.MODULE_MAP_INVALID)
        fresh = {module: address for address, module in read.items()}
        agrees = all(fresh.get(m, a) == a and read.get(a, m) == m for m, a in self.modules.items())
        return replace(self, modules={**self.modules, **fresh} if agrees else fresh)


def _serialize(known: ModuleMap) -> store.Document:
    modules = {str(module): address for module, address in sorted(known.modules.items())}
    return {"machine": known.machine, "bootId": known.boot_id, "gpus": dict(known.gpus), "modules": modules}


def _parse(document: store.Document) -> ModuleMap:
    gpus = {normalize_address(address): str(pci_id) for address, pci_id in document["gpus"].items()}
    modules = {int(module): normalize_address(address) for module, address in document["modules"].items()}
    if not _is_valid(list(modules)) or len(set(modules.values()) & set(gpus)) != len(modules):
        raise ValueError("its modules are not those of one board")
    return ModuleMap(str(document["machine"]), str(document["bootId"]), gpus, modules)


_FORMAT = store.Format(_parse, _serialize, indent=1)


def board_gpus(inventory: Inventory) -> list[Function]:
    """The GPUs of the commonest model. A PCIe card beside the board has a module ID too, which means nothing."""
    models = Counter(gpu.id for gpu in inventory.gpus).most_common(1)
    return [gpu for gpu in inventory.gpus if gpu.id == models[0][0]]


def query(only: Collection[str] = ()) -> list[str]:
    """The command that describes the driver's GPUs. One dead GPU can fail it for all, unless `only` leaves that out."""
    return ["nvidia-smi", "-q", *(["-i", ",".join(sorted(only))] if only else [])]


def query_sections(output: str) -> dict[str, str]:
    """What that command says of each GPU, by address."""
    _, *parts = _GPU_HEADING.split(output)
    return dict(zip(map(normalize_address, parts[::2]), parts[1::2], strict=True))


def parse_query(output: str) -> dict[str, int]:
    """The module ID by address, from `nvidia-smi -q`. A GPU that shows none is left out."""
    fields = {address: _MODULE_FIELD.search(section) for address, section in query_sections(output).items()}
    return {address: int(found[1]) for address, found in fields.items() if found}


def _is_valid(modules: list[int]) -> bool:
    return len(set(modules)) == len(modules) and all(1 <= module <= _MOST_MODULES for module in modules)
