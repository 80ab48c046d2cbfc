"""Getting a node's module map onto its disk before any GPU leaves NVIDIA's driver."""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from gpu_fabric.api.reasons import Reason
from gpu_fabric.fabric import checks
from gpu_fabric.fabric.driver import Driver
from gpu_fabric.fabric.errors import FabricError
from gpu_fabric.fabric.module_map import ModuleMap
from gpu_fabric.host import Host
from gpu_fabric.pci import Binder, Function, Inventory, Selection
from gpu_fabric.pci import Reason as PciReason

_RETRY_SECONDS = 300  # asking again costs a process, and perhaps a reset


class Spared(NamedTuple):
    """The GPUs that the map need not wait for, by address."""

    unfit: Collection[str] = ()  # neither asked nor moved
    excused: Collection[str] = ()  # asked, and left out if they fail while others answer


NONE_SPARED = Spared()


class ModuleReader:
    """The reader of module IDs from the driver into the stored map. `users` tells who has each busy GPU."""

    def __init__(
        self, host: Host, state_dir: Path, binder: Binder, users: Callable[[Inventory], dict[str, str]]
    ) -> None:
        self._host, self._state_dir, self._binder, self._users = host, state_dir, binder, users
        self._asked: set[tuple[str, str]] = set()  # boot and GPU, so that the driver is asked once about each
        self._left_out_until: dict[str, float] = {}
        self._last: ModuleMap | None = None  # GPUs that VMs have cannot be asked again, should the file be lost

    @property
    def modules(self) -> Mapping[int, str]:
        return self._last.modules if self._last else {}

    def forget(self) -> None:
        self._last = None

    def load(self, inventory: Inventory) -> ModuleMap:
        known = self._last = ModuleMap.load(self._host, inventory, self._state_dir, last=self._last)
        return known

    def record(self, driver: Driver, inventory: Inventory, spared: Spared = NONE_SPARED) -> ModuleMap:
        """Check the stored map against the GPUs that are on nvidia, and add to it."""
        known, skipped = self.load(inventory), self._skipped(spared)
        on_nvidia = {gpu.address for gpu in inventory.gpus if gpu.driver == "nvidia"}
        visible = {(known.boot_id, address) for address in on_nvidia - skipped}
        forgotten = any(gpu.driver == "nvidia" for gpu in self._missing(known, inventory, spared))
        if forgotten or not visible <= self._asked:
            known = known.with_reading(driver, on_nvidia - skipped if on_nvidia & skipped else ())
            self._asked |= visible
        known.save(self._state_dir)
        self._last = known
        return known

    def complete(self, driver: Driver, inventory: Inventory, spared: Spared = NONE_SPARED) -> None:
        """As `record`, giving idle GPUs back to the driver if they are missing from the map."""
        missing = self._missing(self.record(driver, inventory, spared), inventory, spared)
        if not missing:
            return
        busy = self._users(inventory)
        away = [gpu.address for gpu in missing if gpu.driver != "nvidia"]
        idle = [address for address in away if busy.keys().isdisjoint(f.address for f in inventory.group_of(address))]
        if idle:
            report = self._binder.lend(Selection(addresses=idle))
            inventory = self._binder.scan()
            self.record(driver, inventory, spared)
            for failure in report.failures:
                card = inventory.card_of(failure.address or "")
                its_own = card and failure.reason in (PciReason.MOVE_FAILED, PciReason.STUCK)
                if not (card and its_own and self._leave_out(card.address, spared)):
                    message = f"Cannot give {failure.address or 'the GPUs'} to nvidia, to read the module ID."
                    raise FabricError(f"{message} {failure.message}", Reason(failure.reason))
        missing = self._missing(self.load(inventory), inventory, spared)
        on_nvidia = [gpu.address for gpu in missing if gpu.driver == "nvidia"]
        if silent := [address for address in on_nvidia if not self._leave_out(address, spared)]:
            message = f"`nvidia-smi -q` shows no module ID for {', '.join(silent)}. Use a newer driver."
            raise FabricError(message, Reason.WAITING_FOR_MODULE_MAP, transient=True)
        if in_use := [gpu.address for gpu in missing if gpu.driver != "nvidia"]:
            who = checks.describe(self._users(inventory)) or "something has them open"
            message = (
                f"The module map lacks {', '.join(in_use)}, and a GPU that is in use cannot "
                f"be asked: {who}. Stop those VMs, or wait for them."
            )
            raise FabricError(message, Reason.MODULE_MAP_INCOMPLETE)

    def _missing(self, known: ModuleMap, inventory: Inventory, spared: Spared) -> list[Function]:
        skipped = self._skipped(spared)
        return [gpu for gpu in known.unknown(inventory) if gpu.address not in skipped]

    def _skipped(self, spared: Spared) -> set[str]:
        now = self._host.clock.monotonic()
        return {*spared.unfit, *(address for address, until in self._left_out_until.items() if now < until)}

    def _leave_out(self, address: str, spared: Spared) -> bool:
        """Do without this GPU for a while, if that is allowed. With no answer at all, the driver is at fault."""
        if address not in spared.excused or not self.modules:
            return False
        self._left_out_until[address] = self._host.clock.monotonic() + _RETRY_SECONDS
        return True
