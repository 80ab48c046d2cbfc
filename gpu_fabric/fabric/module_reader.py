"""Getting a node's module map onto its disk before any GPU leaves NVIDIA's driver."""

from collections.abc import Callable, Mapping
from pathlib import Path

from gpu_fabric.api.reasons import Reason
from gpu_fabric.fabric import checks
from gpu_fabric.fabric.driver import Driver
from gpu_fabric.fabric.errors import FabricError
from gpu_fabric.fabric.module_map import ModuleMap
from gpu_fabric.host import Host
from gpu_fabric.pci import Binder, Inventory, Selection


class ModuleReader:
    """The reader of module IDs from the driver into the stored map. `users` tells who has each busy GPU."""

    def __init__(
        self, host: Host, state_dir: Path, binder: Binder, users: Callable[[Inventory], dict[str, str]]
    ) -> None:
        self._host, self._state_dir, self._binder, self._users = host, state_dir, binder, users
        self._asked: set[tuple[str, str]] = set()  # boot and GPU, so that the driver is asked once about each
        self.modules: Mapping[int, str] = {}

    def load(self, inventory: Inventory) -> ModuleMap:
        known = ModuleMap.load(self._host, inventory, self._state_dir)
        self.modules = known.modules
        return known

    def record(self, driver: Driver, inventory: Inventory) -> ModuleMap:
        """Check the stored map against the GPUs that are on nvidia, and add to it."""
        known = self.load(inventory)
        visible = {(known.boot_id, gpu.address) for gpu in inventory.gpus if gpu.driver == "nvidia"}
        forgotten = any(gpu.driver == "nvidia" for gpu in known.unknown(inventory))
        if forgotten or not visible <= self._asked:
            known = known.with_reading(driver)
            self._asked |= visible
        known.save(self._state_dir)
        self.modules = known.modules
        return known

    def complete(self, driver: Driver, inventory: Inventory) -> None:
        """As `record`, giving idle GPUs back to the driver if they are missing from the map."""
        known = self.record(driver, inventory)
        missing = known.unknown(inventory)
        if not missing:
            return
        busy = self._users(inventory)
        away = [gpu.address for gpu in missing if gpu.driver != "nvidia"]
        idle = [address for address in away if busy.keys().isdisjoint(f.address for f in inventory.group_of(address))]
        if idle:
            report = self._binder.lend(Selection(addresses=idle))
            inventory = self._binder.scan()
            missing = self.record(driver, inventory).unknown(inventory)
            for failure in report.failures:
                message = f"Cannot give {failure.address or 'the GPUs'} to nvidia, to read the module ID."
                raise FabricError(f"{message} {failure.message}", Reason(failure.reason))
        if silent := [gpu.address for gpu in missing if gpu.driver == "nvidia"]:
            message = f"`nvidia-smi -q` shows no module ID for {', '.join(silent)}. Use a newer driver."
            raise FabricError(message, Reason.WAITING_FOR_MODULE_MAP, transient=True)
        if missing:
            who = checks.describe(self._users(inventory)) or "something has them open"
            message = (
                f"The module map lacks {', '.join(gpu.address for gpu in missing)}, and a GPU that is in use cannot "
                f"be asked: {who}. Stop those VMs, or wait for them."
            )
            raise FabricError(message, Reason.MODULE_MAP_INCOMPLETE)
