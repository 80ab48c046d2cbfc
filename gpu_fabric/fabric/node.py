"""NVIDIA's driver and Fabric Manager on one node: set up as a plan says, read back, and given back."""

import contextlib
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from gpu_fabric.api.reasons import Reason
from gpu_fabric.fabric import checks, driver_users, files, paths
from gpu_fabric.fabric.board import Board
from gpu_fabric.fabric.driver import Daemon, Driver
from gpu_fabric.fabric.errors import FabricError
from gpu_fabric.fabric.module_map import board_gpus
from gpu_fabric.fabric.module_reader import NONE_SPARED, ModuleReader, Spared
from gpu_fabric.fabric.restarts import Restarts
from gpu_fabric.fabric.setup import Setup
from gpu_fabric.host import Host
from gpu_fabric.outcome import Fault
from gpu_fabric.pci import Binder, Inventory, holders
from gpu_fabric.plan.node_plan import GpuGroup, NodePlan
from gpu_fabric.plan.selection import selection_of
from gpu_fabric.spec.fabric import FabricManagerSettings, FabricMode, FabricStatus, ModuleStatus, PartitionStatus

_NOT_SUPPORTED = -3
# Each question costs a process. This asks on every second idle pass, and at once when one of the files has changed.
_REFRESH_SECONDS = 25


class PartitionOwner(Protocol):
    """Whoever knows which GPUs are granted, and so alone may free a partition."""

    def held(self) -> set[str]:
        """The addresses that are granted to pods, whose VMs may not have opened them yet."""

    def free_leaked(self, board: Board, in_use: Collection[str] | None) -> None:
        """Of the partitions from before a restart, free those with no GPU `in_use`. None keeps them all."""

    def free_all(self, board: Board) -> None:
        """Free every partition of a node that is idle."""


@dataclass(frozen=True)
class _Reading:
    """What was last read back. It is replaced whole, since the agent's loop looks at it from another thread."""

    driver: Driver
    board: Board
    shared: bool = False
    mode: FabricMode | None = None  # as it runs
    version: str | None = None  # Fabric Manager's


class NodeFabric:
    """A node's driver and Fabric Manager.

    `prepare`, `validate` and `release` may take minutes, must not overlap, and raise FabricError. They alone keep the
    board's table fresh. The other methods may be called meanwhile.
    """

    def __init__(self, host: Host, state_dir: Path, binder: Binder, owner: PartitionOwner) -> None:
        self._host, self._binder, self._owner = host, binder, owner
        self._restarts = Restarts(host, state_dir)
        self._setup = Setup(host, state_dir, self._require_idle)
        self._module_reader = ModuleReader(host, state_dir, binder, self._users)
        self._reading: _Reading | None = None
        self._listed_at: object = None
        self._faults: dict[str, Fault] = {}

    def prepare(
        self, plan: NodePlan, *, whole_board: bool | None = None, spared: Spared = NONE_SPARED
    ) -> tuple[str, ...]:
        """Bring the driver and Fabric Manager to the plan, and store the module map. Returns warnings.

        `whole_board` says whether the switches go to VMs. Unset, that follows from the GPUs that are on the bus.
        """
        inventory, group = self._binder.scan(), plan.primary
        settings = plan.fabric.settings if plan.fabric else None
        if whole_board is None:
            whole_board = selection_of(group, inventory).nvswitches
        try:
            differs = self._setup.differs_from(settings, whole_board=whole_board)
        except FabricError:
            if settings and settings.mode == "shared-nvswitch":
                self._keep_watch(settings.driver_source, inventory)
            raise
        if differs:
            # A GpuNode that was made again has the pool's newest settings, while its VMs run under the earlier ones.
            if (source := self._setup.shared_source()) and self._users(inventory):
                self._keep_watch(source, inventory)
            self._undo()
        if settings is None:
            if whole_board and not all(switch.on_vfio for switch in inventory.nvswitches):
                self._setup.stop_for_passthrough()
            return ()

        checks.check_board(inventory, settings)
        self._setup.begin(settings)
        reading = self._update_reading(settings, shared=settings.mode == "shared-nvswitch")
        partitioned = settings.mode != "full-passthrough" and bool(inventory.nvswitches)
        if partitioned:
            self._module_reader.load(inventory)
        self._bring_up(settings, reading.driver, inventory, agent_binds=group.binder == "agent")
        self._read_back(settings, reading, inventory)
        if partitioned:
            if group.binder == "agent":
                self._module_reader.complete(reading.driver, inventory, spared)
            else:
                self._module_reader.record(reading.driver, inventory, spared)  # the binder is not ours: no GPU is lent
            self._free_leaked(group, reading.board, inventory)
            self._faults = self._outside_fabric(reading, inventory, map_is_whole=group.binder == "agent")
        daemon = reading.driver.daemon() if not partitioned and checks.gpus_register(inventory) else None
        restarted = self._restarts.warnings(daemon, settings.driver_source) if daemon else ()
        return (*self._setup.warnings.values(), *restarted, *self._interruptions(reading.board, inventory))

    def validate(self, settings: FabricManagerSettings) -> None:
        """Check that the driver and Fabric Manager still run as declared."""
        inventory, reading = self._binder.scan(), self._open(settings.driver_source)
        checks.check_driver(reading.driver, inventory, settings)
        self._read_back(settings, reading, inventory)

    def release(self) -> tuple[str, ...]:
        """Free the partitions, and leave the host's Fabric Manager as it was found. Returns warnings.

        Our driver pod is stopped next, so this also waits until that pod can unload its modules.
        """
        if self._setup.source() == "container":
            driver_users.require_none(self._host)
        self._undo()
        return tuple(self._setup.warnings.values())

    def faults(self) -> dict[str, Fault]:
        """The board's GPUs that were in no partition when `prepare` last succeeded, by address."""
        return dict(self._faults)

    def vgpu_workloads(self) -> list[str]:
        """The active partitions, as a stand-in for the vGPU VMs, whose use of their virtual functions we cannot see."""
        source = self._setup.partitioned_source()
        if not source:
            return []
        board = self._open(source).board
        try:
            active = [partition.id for partition in board.table() if partition.active]
        except FabricError:
            active = [activation.id for activation in board.activations()]
        return [f"vGPU partition {id_}" for id_ in sorted(active)]

    def board(self) -> Board | None:
        """The board, in shared mode and once there is a module map. It stays while Fabric Manager is down."""
        reading = self._reading
        return reading.board if reading and reading.shared and self._module_reader.modules else None

    def status(self) -> FabricStatus | None:
        """What was last read back. None where the node runs no driver for the pool."""
        if (reading := self._reading) is None:
            return None
        partitions = reading.board.last_table() if reading.mode in ("shared-nvswitch", "vgpu") else []
        return FabricStatus.model_construct(
            mode=reading.mode,
            driver_version=reading.driver.version(),
            fabric_manager_version=reading.version,
            modules=tuple(
                ModuleStatus.model_construct(id=i, address=a) for i, a in sorted(self._module_reader.modules.items())
            ),
            partitions=tuple(
                PartitionStatus.model_construct(id=p.id, modules=p.modules, addresses=p.addresses, active=p.active)
                for p in partitions
            ),
        )

    def _keep_watch(self, source: str, inventory: Inventory) -> None:
        """While the set-up cannot be read or changed, still see a partition go down under its VM."""
        with contextlib.suppress(FabricError):
            self._module_reader.load(inventory)
            reading = self._open(source)
            daemon = reading.driver.daemon()
            self._reading = replace(reading, shared=True, mode=checks.running_mode(daemon) if daemon else None)
            if daemon:
                self._refresh(reading.board, daemon, inventory)

    def _refresh(self, board: Board, daemon: Daemon, inventory: Inventory) -> None:
        unchanged = self._listed_at == self._change_token(daemon, inventory)
        board.refresh(_REFRESH_SECONDS if unchanged else 0)
        self._listed_at = self._change_token(daemon, inventory)

    def _undo(self) -> None:
        if source := self._setup.partitioned_source():
            self._require_idle()
            self._owner.free_all(self._open(source).board)
            files.remove(self._host.path(paths.ACTIVE_RECORD))
        self._setup.undo()
        self._restarts.forget()
        self._module_reader.forget()
        self._reading, self._listed_at, self._faults = None, None, {}

    def _open(self, source: str) -> _Reading:
        reading = self._reading
        if reading is None or reading.driver.root != paths.driver_root(source):
            driver = Driver(self._host, paths.driver_root(source))
            reading = _Reading(driver, Board(driver, lambda: self._module_reader.modules))
        return reading

    def _update_reading(self, settings: FabricManagerSettings, **read: Any) -> _Reading:
        reading = self._reading = replace(self._open(settings.driver_source), **read)
        return reading

    def _bring_up(
        self, settings: FabricManagerSettings, driver: Driver, inventory: Inventory, *, agent_binds: bool
    ) -> None:
        nvlink5, on_host = checks.has_nvlink5(inventory), settings.driver_source == "host"
        checks.load_modules(self._host, inventory, settings)
        if driver.why_not_ready():
            self._update_reading(settings, mode=None)
            if not on_host and driver.daemon() and self._setup.host_unit_is_active():
                message = (
                    "The host's own Fabric Manager holds its driver, so the driver container cannot load another. "
                    "Use driver source host, or a node image without NVIDIA's driver."
                )
                raise FabricError(message, Reason.HOST_DRIVER_IN_THE_WAY)
            if nvlink5 and agent_binds and not driver.version() and all(gpu.on_vfio for gpu in inventory.gpus):
                self._give_back_if_idle(inventory)
        checks.check_driver(driver, inventory, settings)
        if inventory.nvswitches:
            self._update_reading(settings, version=driver.fabric_manager_version())
            if not driver.daemon():
                self._update_reading(settings, mode=None)
            if on_host:
                self._setup.run_on_host(settings, nvlink5=nvlink5)

    def _give_back_if_idle(self, inventory: Inventory) -> None:
        """Take idle GPUs off vfio: with no NVSwitch on the PCI bus, nvidia loads only if it finds a free GPU."""
        if not self._users(inventory):
            self._binder.converge(None)

    def _read_back(self, settings: FabricManagerSettings, reading: _Reading, inventory: Inventory) -> None:
        if not inventory.nvswitches:
            return
        daemon = reading.driver.daemon()
        self._update_reading(settings, mode=checks.running_mode(daemon) if daemon else None)
        daemon = checks.check_daemon(daemon, settings)
        if settings.mode == "full-passthrough":
            return
        try:
            self._refresh(reading.board, daemon, inventory)
        except FabricError as error:
            if error.code != _NOT_SUPPORTED:
                raise
            self._update_reading(settings, mode="full-passthrough")
            message = f"Fabric Manager runs in mode full-passthrough, not {settings.mode} as its file says."
            raise FabricError(f"{message} {reading.driver.how_to_restart()}.", Reason.SETTINGS_IGNORED) from None

    def _change_token(self, daemon: Daemon, inventory: Inventory) -> object:
        """A value that changes whenever a partition does, whoever changed it."""
        stamps = [files.stamp(self._host.path(path)) for path in (paths.STATE_FILE, paths.ACTIVE_RECORD)]
        return daemon.instance, stamps, [gpu.driver for gpu in inventory.gpus]

    def _free_leaked(self, group: GpuGroup, board: Board, inventory: Inventory) -> None:
        if not any(activation.inherited for activation in board.activations()):
            return
        if group.binder == "none":
            self._owner.free_leaked(board, None)  # a claim or a vGPU may have it with nothing open
            return
        claimed = [gpu.address for gpu in inventory.gpus if gpu.on_vfio and group.binder == "publisher"]
        self._owner.free_leaked(board, {*self._users(inventory), *claimed})

    def _outside_fabric(self, reading: _Reading, inventory: Inventory, *, map_is_whole: bool) -> dict[str, Fault]:
        listed = {address for partition in reading.board.last_table() for address in partition.addresses}
        mapped, faults = set(self._module_reader.modules.values()), {}
        for address in (gpu.address for gpu in board_gpus(inventory) if gpu.address not in listed):
            if address in mapped:
                message = f"{address} is in none of Fabric Manager's partitions. Read /var/log/fabricmanager.log."
                message = f"{message} It looks again only as it starts. {reading.driver.how_to_restart()}."
                faults[address] = Fault(Reason.NOT_IN_FABRIC, message)
            elif map_is_whole:
                message = f"{address} has not told its module ID, so its partitions are unknown."
                faults[address] = Fault(Reason.NOT_IN_FABRIC, f"{message} Look for NVRM errors in the kernel log.")
        return faults

    def _interruptions(self, board: Board, inventory: Inventory) -> list[str]:
        """The partitions that a restart took down. Those of a grant are the publisher's to report."""
        interrupted = {activation.id: activation.vfs for activation in board.activations() if activation.interrupted}
        granted, warnings = self._owner.held(), []
        for partition in board.last_table() if interrupted else ():
            if partition.id in interrupted and granted.isdisjoint(partition.addresses):
                found = holders(self._host, inventory, interrupted[partition.id] or partition.addresses)
                users = sorted({each.pod or str(each) for each in found if not each.is_persistence_daemon})
                warnings += [
                    f"{Reason.NVLINK_LOST}: {user} lost NVLink when Fabric Manager restarted without resuming "
                    f"partition {partition.id}. That is active again; restart the VM to get its links back."
                    for user in users or (["its vGPU VM"] if interrupted[partition.id] else [])
                ]
        return warnings

    def _users(self, inventory: Inventory) -> dict[str, str]:
        return checks.users(self._host, inventory, self._owner.held())

    def _require_idle(self) -> None:
        if busy := self._users(self._binder.scan()):
            message = f"Fabric Manager cannot be changed while GPUs are in use: {checks.describe(busy)}."
            raise FabricError(f"{message} Stop those, or wait for them.", Reason.WAITING_FOR_WORKLOADS)
