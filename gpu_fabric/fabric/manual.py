"""A board as the command line works on it: no partition is taken from under a VM, and no module map is stored."""

from collections.abc import Sequence
from pathlib import Path

from gpu_fabric.fabric.board import Board, Partition
from gpu_fabric.fabric.driver import Driver
from gpu_fabric.fabric.errors import FabricError
from gpu_fabric.fabric.module_map import ModuleMap
from gpu_fabric.host import Host
from gpu_fabric.pci import Kind, holders, scan


class ManualBoard:
    """The board of `gpu-fabric fabric`.

    `modules` gives the address of each module ID, and `unknown` the GPUs whose ID cannot be read.
    """

    def __init__(self, host: Host, state_dir: Path) -> None:
        self._host, self._inventory = host, scan(host)
        if not self._inventory.nvswitches:
            raise FabricError("This host has no NVSwitch, so it has no partitions. Run this on an HGX node, as root.")
        driver = Driver.find(host)
        known = ModuleMap.load(host, self._inventory, state_dir)
        if any(gpu.driver == "nvidia" for gpu in known.unknown(self._inventory)):
            known = known.with_reading(driver)
        self.modules, self.unknown = known.modules, [gpu.address for gpu in known.unknown(self._inventory)]
        self._board = Board(driver, lambda: self.modules)

    def table(self) -> list[Partition]:
        return self._board.table()

    def gpus_of(self, partition: Partition) -> list[str]:
        return [self.modules.get(module, f"module {module}") for module in partition.modules]

    def activate(self, id_: int, vfs: Sequence[str]) -> Partition:
        """Activate a partition. `vfs` may come in any order."""
        partition = self._partition(id_) if vfs else None
        self._board.activate(id_, self._in_module_order(partition, vfs) if partition else vfs)
        return self._as_read_back(id_)

    def deactivate(self, id_: int, *, force: bool) -> Partition:
        partition = self._partition(id_)
        if partition and partition.active and not force:
            self._refuse_if_used(partition)
        self._board.deactivate(id_)
        return self._as_read_back(id_)

    def _partition(self, id_: int) -> Partition | None:
        return next((partition for partition in self.table() if partition.id == id_), None)

    def _as_read_back(self, id_: int) -> Partition:
        return next(each for each in self._board.last_table() if each.id == id_)

    def _in_module_order(self, partition: Partition, vfs: Sequence[str]) -> list[str]:
        by_gpu = {}
        for address in vfs:
            function = self._inventory.functions.get(address)
            if function is None or function.kind is not Kind.VF:
                raise FabricError(f"{address} is not a virtual function on this host. See `gpu-fabric inventory`.")
            by_gpu[self._host.link(f"sys/bus/pci/devices/{address}/physfn")] = address
        gpus = self.gpus_of(partition)
        if len(vfs) != len(gpus) or by_gpu.keys() != set(gpus):
            raise FabricError(f"Partition {partition.id} needs one virtual function of each of {', '.join(gpus)}.")
        return [by_gpu[gpu] for gpu in gpus]

    def _refuse_if_used(self, partition: Partition) -> None:
        vfs = [vf for each in self._board.activations() if each.id == partition.id for vf in each.vfs]
        unmapped = self.unknown if len(partition.addresses) < len(partition.modules) else []
        found = holders(self._host, self._inventory, vfs or [*partition.addresses, *unmapped])
        if users := dict.fromkeys(str(holder) for holder in found if not holder.is_persistence_daemon):
            raise FabricError(f"Partition {partition.id} is in use by {', '.join(users)}. Stop that, or add --force.")
