"""Steering and observing one host's simulated NVIDIA software, for tests."""

from gpu_fabric.lab.hardware.host import SimulatedHost
from gpu_fabric.lab.hardware.nvidia import boards, fabric_manager, programs
from gpu_fabric.lab.hardware.nvidia.fabric_manager import FabricManager
from gpu_fabric.lab.hardware.nvidia.state import DEFAULT_VERSION, State, locked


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

    def disturbed(self) -> list[int]:
        """Every partition that ever lost its links while a workload had one of its GPUs open."""
        return self._read().disturbed

    def events(self) -> list[str]:
        """Such as "driver unloaded", "gpus reset" and "fabric-manager started", "stopped", "crashed" or "resumed"."""
        return self._read().events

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

    def _read(self) -> State:
        with locked(self._host) as state:
            return state
