"""Steering and observing one host's simulated NVIDIA software, for tests and for `gpu-fabric lab fault`."""

from gpu_fabric.fabric import paths
from gpu_fabric.host import HostError
from gpu_fabric.lab.hardware.host import Hold, SimulatedHost
from gpu_fabric.lab.hardware.nvidia import boards, fabric_manager, programs
from gpu_fabric.lab.hardware.nvidia.fabric_manager import FabricManager
from gpu_fabric.lab.hardware.nvidia.state import DEFAULT_VERSION, State, locked, put


class SimulatedNvidia:
    """An HGX host made with `nvidia_driver=True` has Fabric Manager installed and not running: ready for driver source
    `host`. For source `container`, make it with `nvidia_driver=False`."""

    def __init__(self, host: SimulatedHost) -> None:
        self._host = host

    def modules(self) -> dict[int, str]:
        """The true module map."""
        return {module: address for address, module in boards.module_ids(self._host.layout).items()}

    def partitions(self) -> dict[int, tuple[str, ...]]:
        """The sorted addresses of each partition, by ID."""
        modules, table = self.modules(), boards.partitions(self._host.layout)
        return {partition: tuple(sorted(modules[m] for m in members)) for partition, members in table.items()}

    def active(self) -> list[int]:
        """The partitions that the switches route, whatever Fabric Manager believes."""
        return self._read().routed

    def listed(self) -> list[int]:
        """The partitions in Fabric Manager's table."""
        with locked(self._host) as state:
            return sorted(FabricManager(self._host, state).table)

    def failing(self) -> list[str]:
        """The GPUs with which some partition cannot be activated now."""
        with locked(self._host) as state:
            return FabricManager(self._host, state).failing_gpus(len(self._host.layout.gpus))

    def disturbed(self) -> list[int]:
        """Every partition that ever lost its links while a workload had one of its GPUs open."""
        return self._read().disturbed

    def events(self) -> list[str]:
        """Such as "driver unloaded", "gpus reset" and "fabric-manager started", "stopped", "crashed" or "resumed"."""
        return self._read().events

    def reloads(self) -> int:
        """How often systemd was told to reload."""
        return self._read().reloads

    def start_monitor(self, command: str = "dcgm-exporter", pod: str | None = "gpu-operator/dcgm") -> Hold:
        """A process that keeps the driver open as DCGM does: /dev/nvidiactl, and whichever GPUs are on nvidia."""
        drivers = self._host.drivers()
        gpus = [gpu.address for gpu in self._host.layout.gpus if drivers[gpu.address] == "nvidia"]
        monitor = self._host.hold(gpus, command, pod=pod)
        self._host.path(f"proc/{monitor.pid}/fd/{3 + len(gpus)}").symlink_to(self._host.path("dev/nvidiactl"))
        with locked(self._host) as state:
            state.monitors.append(monitor.pid)
        return monitor

    def mode(self) -> int | None:
        """The FABRIC_MODE that Fabric Manager was started with, or None while it does not run."""
        with locked(self._host) as state:
            return int(state.mode) if FabricManager(self._host, state).runs else None

    def install_on_host(
        self,
        version: str = DEFAULT_VERSION,
        *,
        fabric_manager_version: str | None = None,
        library: bool = True,
        enabled: bool = False,
    ) -> None:
        """Change what the host's own packages are. `enabled` starts the unit, now and at every boot."""
        with locked(self._host) as state:
            state.host_version, state.unit_enabled = version, enabled
        fabric_manager.install(self._host, "/", fabric_manager_version or version, library=library)
        programs.show_module(self._host, version)
        if enabled:
            self._host.run(["systemctl", "start", "nvidia-fabricmanager"])

    def crash_fabric_manager(self) -> None:
        with locked(self._host) as state:
            FabricManager(self._host, state).stop(crash=True)

    def hang_fabric_manager(self, on: bool = True) -> None:
        """Fabric Manager runs and gives no answer, also after a restart, until this is turned off."""
        with locked(self._host) as state:
            state.fabric_manager_hung = on

    def deactivate_partition(self, partition: int) -> None:
        """Deactivate a partition as any other client of Fabric Manager could."""
        with locked(self._host) as state:
            daemon = FabricManager(self._host, state)
            if not daemon.runs or daemon.readiness():
                raise HostError("Fabric Manager serves no partitions now. Use a ready node in mode shared-nvswitch.")
            if daemon.deactivate(partition):
                active = ", ".join(map(str, state.active)) or "none"
                raise HostError(f"Partition {partition} is not active. The active ones are: {active}.")

    def lose_state_file(self) -> None:
        """Delete Fabric Manager's own state. Unless a partition changes first, its next start cuts every link."""
        self._host.path(paths.STATE_FILE).unlink(missing_ok=True)

    def empty_partition_record(self) -> None:
        """Empty the list of active partitions that gpu-fabric keeps beside Fabric Manager's state."""
        put(self._host.path(paths.ACTIVE_RECORD))

    def fail_activation(self, address: str, on: bool = True, *, alone: bool = True) -> None:
        """No partition with this GPU can be activated. Unless `alone`, its own can: that needs no link."""
        self._require_board_gpu(address)
        with locked(self._host) as state:
            state.untrainable.pop(address, None)
            if on:
                state.untrainable[address] = 1 if alone else 2

    def drop_from_fabric(self, address: str, on: bool = True) -> None:
        """Take a GPU's links down, or bring them up, and end Fabric Manager so that its next start finds that."""
        self._require_board_gpu(address)
        with locked(self._host) as state:
            state.unlinked = sorted({*state.unlinked, address} if on else {*state.unlinked} - {address})
            if on != (address in state.dropped):
                FabricManager(self._host, state).stop(crash=True)

    def mend_fabric(self, address: str | None = None) -> None:
        """End one GPU's NVLink faults, or all faults. Fabric Manager is ended if a start would list more GPUs."""
        with locked(self._host) as state:
            if address is None:
                state.fabric_manager_hung = state.fabric_manager_stalled = False
            state.untrainable = {a: size for a, size in state.untrainable.items() if address not in (None, a)}
            state.unlinked = [a for a in state.unlinked if address not in (None, a)]
            daemon = FabricManager(self._host, state)
            if set(state.dropped) - set(daemon.faulty_gpus()):
                daemon.stop(crash=True)

    def use_old_image(self, old: bool = True) -> None:
        """From its next start, the driver pod ignores NVFM_CONFIG_ variables, writes no status and has no libnvfm."""
        with locked(self._host) as state:
            state.old_image = old

    def stall_driver(self, stalled: bool = True) -> None:
        """A driver pod that starts gets no further than its build, until this is turned off."""
        with locked(self._host) as state:
            state.driver_stalled = stalled

    def stall_fabric_manager(self, stalled: bool = True) -> None:
        """Fabric Manager answers that it is still starting, until this is turned off."""
        with locked(self._host) as state:
            state.fabric_manager_stalled = stalled

    def misreport_modules(self, module_ids: dict[str, int]) -> None:
        """Have nvidia-smi give these IDs, by address. It shows 0 as N/A."""
        with locked(self._host) as state:
            state.module_ids = module_ids

    def _require_board_gpu(self, address: str) -> None:
        if not self._host.layout.nvswitches:
            raise HostError("This machine has no NVSwitch, so it has no Fabric Manager. Use an HGX node.")
        if address not in (gpus := sorted(boards.module_ids(self._host.layout))):
            raise HostError(f"{address} is not a GPU of this board. Choose from {', '.join(gpus)}.")

    def _read(self) -> State:
        with locked(self._host) as state:
            return state
