"""NVIDIA's driver and Fabric Manager on one node: set up as a plan says, read back, and given back."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from gpu_fabric.fabric import checks, files, paths
from gpu_fabric.fabric.board import Board
from gpu_fabric.fabric.driver import Daemon, Driver
from gpu_fabric.fabric.errors import FabricError
from gpu_fabric.fabric.module_reader import ModuleReader
from gpu_fabric.fabric.setup import Setup
from gpu_fabric.host import Host
from gpu_fabric.pci import Binder, Inventory
from gpu_fabric.plan.node_plan import GpuGroup, NodePlan
from gpu_fabric.plan.selection import selection_of
from gpu_fabric.spec.fabric import FabricManagerSettings, FabricMode, FabricStatus, ModuleStatus, PartitionStatus

_NOT_SUPPORTED = -3
_REFRESH_SECONDS = 300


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

    `prepare`, `validate` and `release` may take minutes, must not overlap, and raise FabricError. They start no process
    while nothing changes. The other methods may be called meanwhile.
    """

    def __init__(self, host: Host, state_dir: Path, binder: Binder, owner: PartitionOwner) -> None:
        self._host, self._binder, self._owner = host, binder, owner
        self._setup = Setup(host, state_dir, self._require_idle)
        self._map = ModuleReader(host, state_dir, binder, self._users)
        self._reading: _Reading | None = None
        self._listed: tuple[object, float] = (None, 0)

    def prepare(self, plan: NodePlan) -> tuple[str, ...]:
        """Bring both to the plan, with the module map on disk. Returns warnings."""
        inventory, group = self._binder.scan(), plan.primary
        settings = plan.fabric.settings if plan.fabric else None
        whole_board = selection_of(group, inventory).nvswitches
        if self._setup.differs_from(settings, whole_board=whole_board):
            self.release()
        if settings is None:
            if whole_board and not all(switch.on_vfio for switch in inventory.nvswitches):
                self._setup.stop_for_passthrough()
            return ()

        checks.check_board(inventory, settings)
        self._setup.begin(settings)
        found = self._note(settings, shared=settings.mode == "shared-nvswitch")
        partitioned = settings.mode != "full-passthrough" and bool(inventory.nvswitches)
        if partitioned:
            self._map.load(inventory)
        self._bring_up(settings, found.driver, inventory, ours=group.binder == "agent")
        self._read_back(settings, found, inventory)
        if partitioned:
            if group.binder == "agent":
                self._map.complete(found.driver, inventory)
            else:
                self._map.record(found.driver, inventory)  # the GPUs are another's to move
            self._free_leaked(group, found.board, inventory)
        return self._warnings(found.board)

    def validate(self, settings: FabricManagerSettings) -> None:
        """Check that both still run as declared."""
        inventory, found = self._binder.scan(), self._open(settings.driver_source)
        checks.check_driver(found.driver, inventory, settings)
        self._read_back(settings, found, inventory)

    def release(self) -> tuple[str, ...]:
        """Free the partitions, and leave the host's Fabric Manager as it was found. Returns warnings."""
        if source := self._setup.partitioned_source():
            self._require_idle()
            self._owner.free_all(self._open(source).board)
            files.remove(self._host.path(paths.ACTIVE_RECORD))
        self._setup.undo()
        self._reading, self._map.modules, self._listed = None, {}, (None, 0)
        return tuple(self._setup.warnings.values())

    def vgpu_workloads(self) -> list[str]:
        """The active partitions. Each stands for a VM, whose virtual functions are not ours to see."""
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
        found = self._reading
        return found.board if found and found.shared and self._map.modules else None

    def status(self) -> FabricStatus | None:
        """What was last read back. None where the node runs no driver for the pool."""
        if (found := self._reading) is None:
            return None
        partitions = found.board.last_table() if found.mode in ("shared-nvswitch", "vgpu") else []
        return FabricStatus.model_construct(
            mode=found.mode,
            driver_version=found.driver.version(),
            fabric_manager_version=found.version,
            modules=tuple(ModuleStatus.model_construct(id=i, address=a) for i, a in sorted(self._map.modules.items())),
            partitions=tuple(
                PartitionStatus.model_construct(id=p.id, modules=p.modules, addresses=p.addresses, active=p.active)
                for p in partitions
            ),
        )

    def _open(self, source: str) -> _Reading:
        found = self._reading
        if found is None or found.driver.root != paths.driver_root(source):
            driver = Driver(self._host, paths.driver_root(source))
            found = _Reading(driver, Board(driver, lambda: self._map.modules))
        return found

    def _note(self, settings: FabricManagerSettings, **read: Any) -> _Reading:
        found = self._reading = replace(self._open(settings.driver_source), **read)
        return found

    def _bring_up(self, settings: FabricManagerSettings, driver: Driver, inventory: Inventory, *, ours: bool) -> None:
        nvlink5, on_host = checks.has_nvlink5(inventory), settings.driver_source == "host"
        checks.load_modules(self._host, inventory, settings)
        if driver.why_not_ready():
            self._note(settings, mode=None)
            if not on_host and driver.daemon() and self._setup.host_unit_is_active():
                message = (
                    "The host's own Fabric Manager holds its driver, so the driver container cannot load another. "
                    "Use driver source host, or a node image without NVIDIA's driver."
                )
                raise FabricError(message, "HostDriverInTheWay")
            if nvlink5 and ours and not driver.version() and all(gpu.on_vfio for gpu in inventory.gpus):
                self._give_back_if_idle(inventory)
        checks.check_driver(driver, inventory, settings)
        if inventory.nvswitches:
            self._note(settings, version=driver.fabric_manager_version())
            if not driver.daemon():
                self._note(settings, mode=None)
            if on_host:
                self._setup.run_on_host(settings, nvlink5=nvlink5)

    def _give_back_if_idle(self, inventory: Inventory) -> None:
        """With no NVSwitch on the PCI bus, the nvidia module loads only if it finds a free GPU."""
        if not self._users(inventory):
            self._binder.converge(None)

    def _read_back(self, settings: FabricManagerSettings, found: _Reading, inventory: Inventory) -> None:
        if not inventory.nvswitches:
            return
        daemon = found.driver.daemon()
        self._note(settings, mode=checks.running_mode(daemon) if daemon else None)
        daemon = checks.check_daemon(daemon, settings)
        if settings.mode == "full-passthrough":
            return
        if self._listed[0] == self._signs(daemon, inventory) and self._host.clock.monotonic() < self._listed[1]:
            return
        try:
            found.board.table()
        except FabricError as error:
            if error.code != _NOT_SUPPORTED:
                raise
            self._note(settings, mode="full-passthrough")
            message = f"Fabric Manager runs in mode full-passthrough, not {settings.mode} as its file says."
            raise FabricError(f"{message} Restart it.", "SettingsIgnored") from None
        self._listed = self._signs(daemon, inventory), self._host.clock.monotonic() + _REFRESH_SECONDS

    def _signs(self, daemon: Daemon, inventory: Inventory) -> object:
        """What changes when a partition does, whoever changes it."""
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

    def _warnings(self, board: Board) -> tuple[str, ...]:
        interrupted = [
            f"Fabric Manager restarted without resuming partition {activation.id}. It is active again, but its VM "
            "may need a restart to get NVLink back."
            for activation in board.activations()
            if activation.interrupted
        ]
        return (*self._setup.warnings.values(), *interrupted)

    def _users(self, inventory: Inventory) -> dict[str, str]:
        return checks.users(self._host, inventory, self._owner.held())

    def _require_idle(self) -> None:
        if busy := self._users(self._binder.scan()):
            message = f"Fabric Manager cannot be changed while GPUs are in use: {checks.describe(busy)}."
            raise FabricError(f"{message} Stop those, or wait for them.", "WaitingForWorkloads")
