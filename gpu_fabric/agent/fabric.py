"""The agent's steps for NVIDIA's driver and Fabric Manager, around the binding of the GPUs."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path

from gpu_fabric import hardware
from gpu_fabric.agent import binding
from gpu_fabric.agent.fabric_pacing import OneAtATime, Wait
from gpu_fabric.fabric import Board, Daemon, Driver, FabricError, checks, files, paths
from gpu_fabric.fabric.module_reader import ModuleMapKeeper
from gpu_fabric.fabric.setup import Setup
from gpu_fabric.host import Host, HostError
from gpu_fabric.outcome import Outcome
from gpu_fabric.pci import Binder, Inventory, select, usable_groups
from gpu_fabric.spec import PoolSpec, roles
from gpu_fabric.spec.fabric import FabricManagerSettings, FabricMode, FabricStatus
from gpu_fabric.spec.rules import fabric as fabric_rules

__all__ = ["FabricSteps"]

_BLOCKING_REASONS = ("WaitingForWorkloads", "ModuleMapIncomplete")
_NOT_NEEDED = Outcome("done", "FabricManagerNotNeeded")
_NOT_SUPPORTED = -3
_REFRESH_SECONDS = 300


class FabricSteps:
    """Each step is idempotent, and starts no process while nothing changes.

    `held` gives the addresses that are granted to pods, whose VMs may not have opened them yet.
    """

    def __init__(self, host: Host, state_dir: Path, binder: Binder, held: Callable[[], set[str]]) -> None:
        self._host, self._binder, self._held = host, binder, held
        self._setup = Setup(host, state_dir, self._require_idle)
        self._map = ModuleMapKeeper(host, state_dir, binder, self._users)
        self._worker = OneAtATime()
        self._driver_wait, self._vfio_wait = Wait("driverTimeoutSeconds"), Wait("vfioTimeoutSeconds")
        self._fabric: tuple[Driver, Board] | None = None
        self._mode: FabricMode | None = None  # as it runs
        self._fabric_manager_version: str | None = None
        self._shared = False
        self._listed: tuple[object, float] = (None, 0)

    def prepare(self, pool: PoolSpec) -> Outcome:
        """Nothing may be bound or unbound until this is done."""
        return self._worker.run(("prepare", pool), lambda: self._judge(pool, self._prepare))

    def validate(self, pool: PoolSpec) -> Outcome:
        """After binding: the driver and Fabric Manager first, then vfio."""
        return self._worker.run(("validate", pool), lambda: self._judge(pool, self._validate))

    def release(self) -> Outcome:
        """After the drivers are restored: free the partitions, and leave the host's Fabric Manager as it was found."""
        return self._worker.run("release", self._judge_release)

    def workloads(self, pool: PoolSpec) -> list[str]:
        """In vGPU mode a VM holds a virtual function that is not ours to see, so an active partition stands for it."""
        source = self._setup.partitioned_source()
        if roles.fabric_mode(pool) != "vgpu" or not source:
            return []
        _, board = self._open(source)
        try:
            active = [partition.id for partition in board.table() if partition.active]
        except FabricError:
            active = [activation.id for activation in board.activations()]
        return [f"vGPU partition {id_}" for id_ in sorted(active)]

    def board(self) -> Board | None:
        """In shared mode, once there is a module map. It stays while Fabric Manager is down."""
        fabric = self._fabric
        return fabric[1] if fabric and self._shared and self._map.modules else None

    def status(self) -> FabricStatus | None:
        """As last read back. None where the node runs no driver for the pool."""
        if (fabric := self._fabric) is None:
            return None
        driver, board = fabric
        partitions = board.last_table() if self._mode in ("shared-nvswitch", "vgpu") else []
        return FabricStatus.parse(
            {
                "mode": self._mode,
                "driverVersion": driver.version(),
                "fabricManagerVersion": self._fabric_manager_version,
                "modules": [{"id": id_, "address": address} for id_, address in sorted(self._map.modules.items())],
                "partitions": [vars(partition) for partition in partitions],
            }
        )

    def _judge(self, pool: PoolSpec, step: Callable[[PoolSpec, Inventory], Outcome]) -> Outcome:
        try:
            return step(pool, self._binder.scan())
        except FabricError as error:
            if not error.transient:
                return _stopped(error)
            logged = Driver(self._host, "/").last_logged_error() if error.reason == "WaitingForFabricManager" else ""
            seconds = (pool.fabric_manager or FabricManagerSettings()).driver_timeout_seconds
            return self._driver_wait.outcome(error, seconds, logged and f" Its last logged error: {logged}.")
        except HostError as error:
            return Outcome("failed", "HostUnusable", str(error))

    def _judge_release(self) -> Outcome:
        try:
            self._release()
        except FabricError as error:
            return _stopped(error)
        except HostError as error:
            return Outcome("failed", "HostUnusable", str(error))
        return Outcome("done", "Released", warnings=tuple(self._setup.warnings.values()))

    def _prepare(self, pool: PoolSpec, inventory: Inventory) -> Outcome:
        settings, ours = fabric_rules.host_settings(pool), roles.binder(pool) == "agent"
        has_board = ours and settings is None and bool(inventory.nvswitches)
        whole_board = binding.selection_of(pool, inventory).nvswitches
        if self._setup.differs_from(settings, whole_board=whole_board):
            self._release()
        if settings is None:
            if whole_board and not all(switch.on_vfio for switch in inventory.nvswitches):
                self._setup.stop_for_passthrough()
            self._driver_wait.end()
            warning = f"Mode full-passthrough: {hardware.PART_OF_BOARD_WARNING}."
            return Outcome("done", "FullPassthrough", warnings=(warning,)) if has_board else _NOT_NEEDED

        checks.check_board(inventory, settings)
        self._setup.begin(settings)
        driver, board = self._open(settings.driver_source)
        self._shared = settings.mode == "shared-nvswitch"
        partitioned = settings.mode != "full-passthrough" and bool(inventory.nvswitches)
        if partitioned:
            self._map.load(inventory)
        self._bring_up(settings, driver, inventory, ours)
        self._read_back(settings, driver, board, inventory)
        if partitioned:
            if ours:
                self._map.complete(driver, inventory)
            else:
                self._map.record(driver, inventory)  # the GPUs are another's to move
            self._free_leaked(pool, board, inventory)
        self._driver_wait.end()
        return Outcome("done", "FabricManagerReady" if self._mode else "DriverReady", warnings=self._warnings(board))

    def _validate(self, pool: PoolSpec, inventory: Inventory) -> Outcome:
        settings = fabric_rules.host_settings(pool)
        if settings is None:
            return _NOT_NEEDED
        driver, board = self._open(settings.driver_source)
        checks.check_driver(driver, inventory, settings)
        self._read_back(settings, driver, board, inventory)
        if roles.binder(pool) == "agent":
            wanted = select(inventory, binding.selection_of(pool, inventory)).addresses
            usable = {f.address for group in usable_groups(self._host, inventory, wanted) for f in group.functions}
            if missing := [address for address in wanted if address not in usable]:
                message = f"Not usable through vfio: {', '.join(missing)}. Run `gpu-fabric doctor` on the node."
                error = FabricError(message, "WaitingForVfio")
                return self._vfio_wait.outcome(error, settings.vfio_timeout_seconds)
        self._vfio_wait.end()
        return Outcome("done", "Validated")

    def _release(self) -> None:
        if source := self._setup.partitioned_source():
            self._require_idle()
            _, board = self._open(source)
            with contextlib.suppress(FabricError):  # one that is down starts cold, once the record is gone
                for partition in board.table():
                    if partition.active:
                        board.deactivate(partition.id)
            files.remove(self._host.path(paths.ACTIVE_RECORD))
        self._setup.undo()
        self._fabric = self._mode = self._fabric_manager_version = None
        self._map.modules, self._listed = {}, (None, 0)
        self._driver_wait.end()
        self._vfio_wait.end()

    def _open(self, source: str) -> tuple[Driver, Board]:
        if self._fabric is None or self._fabric[0].root != paths.driver_root(source):
            driver = Driver(self._host, paths.driver_root(source))
            self._fabric = driver, Board(driver, lambda: self._map.modules)
        return self._fabric

    def _bring_up(self, settings: FabricManagerSettings, driver: Driver, inventory: Inventory, ours: bool) -> None:
        nvlink5, on_host = checks.has_nvlink5(inventory), settings.driver_source == "host"
        checks.load_modules(self._host, inventory, settings)
        if driver.why_not_ready():
            self._mode = None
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
            self._fabric_manager_version = driver.fabric_manager_version()
            self._mode = self._mode if driver.daemon() else None
            if on_host:
                self._setup.run_on_host(settings, nvlink5=nvlink5)

    def _give_back_if_idle(self, inventory: Inventory) -> None:
        """With no NVSwitch on the PCI bus, the nvidia module loads only if it finds a free GPU."""
        if not self._users(inventory):
            self._binder.converge(None)

    def _read_back(self, settings: FabricManagerSettings, driver: Driver, board: Board, inventory: Inventory) -> None:
        if not inventory.nvswitches:
            return
        daemon = driver.daemon()
        self._mode = checks.running_mode(daemon) if daemon else None
        daemon = checks.check_daemon(daemon, settings)
        if settings.mode == "full-passthrough":
            return
        if self._listed[0] == self._signs(daemon, inventory) and time.monotonic() < self._listed[1]:
            return
        try:
            board.table()
        except FabricError as error:
            if error.code != _NOT_SUPPORTED:
                raise
            self._mode = "full-passthrough"
            message = f"Fabric Manager runs in mode {self._mode}, not {settings.mode} as its file says. Restart it."
            raise FabricError(message, "SettingsIgnored") from None
        self._listed = self._signs(daemon, inventory), time.monotonic() + _REFRESH_SECONDS

    def _signs(self, daemon: Daemon, inventory: Inventory) -> object:
        """What changes when a partition does, whoever changes it."""
        stamps = [files.stamp(self._host.path(path)) for path in (paths.STATE_FILE, paths.ACTIVE_RECORD)]
        return daemon.instance, stamps, [gpu.driver for gpu in inventory.gpus]

    def _free_leaked(self, pool: PoolSpec, board: Board, inventory: Inventory) -> None:
        if not any(activation.inherited for activation in board.activations()):
            return
        binder = roles.binder(pool)
        if binder == "agent":
            board.free_leaked(self._users(inventory))
        elif binder == "dra":
            board.free_leaked({*self._users(inventory), *(gpu.address for gpu in inventory.gpus if gpu.on_vfio)})
        else:
            board.free_leaked(None)  # a claim or a vGPU may have it with nothing open

    def _warnings(self, board: Board) -> tuple[str, ...]:
        interrupted = [
            f"Fabric Manager restarted without resuming partition {activation.id}. It is active again, but its VM "
            "may need a restart to get NVLink back."
            for activation in board.activations()
            if activation.interrupted
        ]
        return (*self._setup.warnings.values(), *interrupted)

    def _users(self, inventory: Inventory) -> dict[str, str]:
        return checks.users(self._host, inventory, self._held())

    def _require_idle(self) -> None:
        if busy := self._users(self._binder.scan()):
            message = f"Fabric Manager cannot be changed while GPUs are in use: {checks.describe(busy)}."
            raise FabricError(f"{message} Stop those, or wait for them.", "WaitingForWorkloads")


def _stopped(error: FabricError) -> Outcome:
    return Outcome("blocked" if error.reason in _BLOCKING_REASONS else "failed", error.reason, str(error))
