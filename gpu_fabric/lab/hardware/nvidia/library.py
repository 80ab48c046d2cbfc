"""libnvfm for the simulated Fabric Manager. Our real ctypes layer calls it, so that no compiler is needed."""

from typing import Any

from gpu_fabric.lab.hardware.nvidia.fabric_manager import FabricManager
from gpu_fabric.lab.hardware.nvidia.state import State


class Library:
    """Its attributes are the library's functions. A `byref` argument shows its target as `_obj`."""

    def __init__(self, daemon: FabricManager, state: State) -> None:
        self._daemon, self._state = daemon, state
        vars(self).update(
            fmLibInit=lambda: 0,
            fmLibShutdown=lambda: 0,
            fmConnect=lambda parameters, handle: daemon.connect(parameters._obj.address.decode()),
            fmDisconnect=lambda handle: 0,
            fmGetSupportedFabricPartitions=self._list,
            fmActivateFabricPartition=lambda handle, partition: daemon.activate(partition.value, None),
            fmActivateFabricPartitionWithVFs=self._activate_with_vfs,
            fmDeactivateFabricPartition=lambda handle, partition: daemon.deactivate(partition.value),
            fmSetActivatedFabricPartitions=lambda handle, ids: daemon.set_activated(ids._obj.ids[: ids._obj.count]),
        )

    def _list(self, handle: object, reference: Any) -> int:
        if code := self._daemon.readiness():
            return code
        listing = reference._obj
        listing.count = len(self._daemon.table)
        for entry, (partition, modules) in zip(listing.partitions, self._daemon.table.items(), strict=False):
            entry.id, entry.active, entry.count = partition, partition in self._state.active, len(modules)
            for gpu, module in zip(entry.gpus, modules, strict=False):
                gpu.module, gpu.bus_id = module, b"00000000:00:00.0"
        return 0

    def _activate_with_vfs(self, handle: object, partition: Any, devices: Any, count: Any) -> int:
        vfs = [f"{d.domain:04x}:{d.bus:02x}:{d.device:02x}.{d.function}" for d in devices._obj[: count.value]]
        return self._daemon.activate(partition.value, vfs)
