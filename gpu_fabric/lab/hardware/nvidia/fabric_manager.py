"""The simulated Fabric Manager: a pretend process that holds the switches, and the answers of its partition API."""

import json

from gpu_fabric.host import HostError
from gpu_fabric.lab.hardware.kernel_host import KernelHost
from gpu_fabric.lab.hardware.nvidia import boards
from gpu_fabric.lab.hardware.nvidia.state import State, locked, put

CONFIG = "usr/share/nvidia/nvswitch/fabricmanager.cfg"
PROGRAM = "usr/bin/nv-fabricmanager"
LIBRARY = "usr/lib/x86_64-linux-gnu/libnvfm.so.1"

BAD_PARAMETER, NOT_SUPPORTED, NOT_CONFIGURED, NOT_CONNECTED = -1, -3, -8, -9
_NVLINK_ERROR, _ALREADY_ACTIVE, _NOT_ACTIVE, _OVERLAPS = -10, -17, -18, -24
_PID_FILE = "run/nvidia-fabricmanager/nv-fabricmanager.pid"
_SHIPPED_CONFIG = """\
# A simulated Fabric Manager's configuration
LOG_LEVEL=4
LOG_FILE_NAME=/var/log/fabricmanager.log
DAEMONIZE=1

# The internal channel
UNIX_SOCKET_PATH=

# 0: bare metal or full passthrough, 1: shared NVSwitch, 2: vGPU
FABRIC_MODE=0
FABRIC_MODE_RESTART=0
STATE_FILE_NAME=/var/tmp/fabricmanager.state

# The partition API
FM_CMD_BIND_INTERFACE=127.0.0.1
FM_CMD_PORT_NUMBER=6666
FM_CMD_UNIX_SOCKET_PATH=
"""


def install(host: KernelHost, root: str, version: str, *, library: bool = True) -> None:
    folder = host.path(root)
    if not (folder / CONFIG).exists():
        put(folder / CONFIG, _SHIPPED_CONFIG)
    put(folder / PROGRAM, version)
    if library:
        put(folder / LIBRARY)
    else:
        (folder / LIBRARY).unlink(missing_ok=True)


def wait_while_hung(host: KernelHost, timeout: float) -> None:
    """Keep a client waiting for as long as Fabric Manager hangs. Raises HostError once its time is up."""
    deadline = host.clock.monotonic() + timeout
    while True:
        with locked(host) as state:
            if not (state.fabric_manager_hung and FabricManager(host, state).runs):
                return
        if host.clock.monotonic() >= deadline:
            raise HostError(f"The client of Fabric Manager did not end in {timeout:g} s.")
        host.clock.sleep(1)


class FabricManager:
    """The caller holds the lock on `state`.

    Like NVIDIA's it is no health monitor: it looks for faulty GPUs only as it starts, and when it trains links.
    """

    def __init__(self, host: KernelHost, state: State) -> None:
        self._host, self._state = host, state
        self._board = boards.partitions(host.layout)
        self._module_ids = boards.module_ids(host.layout)

    @property
    def table(self) -> boards.Table:
        """The partitions that it lists."""
        dropped = {self._module_ids[address] for address in self._state.dropped}
        return {partition: modules for partition, modules in self._board.items() if dropped.isdisjoint(modules)}

    def faulty_gpus(self) -> list[str]:
        """The GPUs that a start would leave out."""
        return [a for a in self._module_ids if a in self._state.unlinked or not self._host.answers(a)]

    def failing_gpus(self, size: int) -> list[str]:
        """The GPUs whose links cannot be trained in a partition of that size."""
        untrainable = [address for address, smallest in self._state.untrainable.items() if size >= smallest]
        return sorted({*self.faulty_gpus(), *untrainable})

    @property
    def runs(self) -> bool:
        return bool(self._state.pid) and self._host.exists(f"proc/{self._state.pid}")

    def start(self, root: str) -> str | None:
        """Returns the error that it logs, on failure."""
        host, state = self._host, self._state
        lines = (host.read(f"{root}/{CONFIG}") or "").splitlines()
        config = dict(line.strip().split("=", 1) for line in lines if "=" in line and not line.startswith("#"))
        mode, state_file = config.get("FABRIC_MODE", "0"), config.get("STATE_FILE_NAME", "")
        # A container shares only /run/nvidia-fabricmanager and its like with the host.
        state_file = state_file if state_file.startswith("/run/") else f"{root}/{state_file}"
        resuming = mode != "0" and config.get("FABRIC_MODE_RESTART") == "1"
        if error := self._why_not(root, state_file if resuming else None):
            with open(host.path("var/log/fabricmanager.log"), "a") as log:
                log.write(f"[Jan 01 2026 00:00:00] [ERROR] [tid 1] {error}\n")
            return error
        if not resuming:
            self.cut(state.routed)
        socket = config.get("FM_CMD_UNIX_SOCKET_PATH")
        state.address = str(host.path(socket)) if socket else f"127.0.0.1:{config.get('FM_CMD_PORT_NUMBER')}"
        state.root, state.mode, state.state_file, state.awaits_list, state.active = root, mode, state_file, resuming, []
        state.dropped = self.faulty_gpus()
        state.pid = host.hold([switch.address for switch in host.layout.nvswitches], command="nv-fabricmanager").pid
        put(host.path(f"proc/{state.pid}/cmdline"), f"nv-fabricmanager\0-c\0/{CONFIG}\0")
        put(host.path(_PID_FILE), f"{state.pid}\n")
        if socket:
            put(host.path(socket))
        self._save()
        state.events.append("fabric-manager resumed" if resuming else "fabric-manager started")
        return None

    def stop(self, *, crash: bool = False) -> None:
        """The switches keep routing. A crash leaves the PID file behind."""
        if self.runs:
            self._host.end_process(self._state.pid)
            self._state.events.append("fabric-manager crashed" if crash else "fabric-manager stopped")
        if not crash:
            self._host.path(_PID_FILE).unlink(missing_ok=True)

    def cut(self, partitions: list[int]) -> None:
        """Stop routing some partitions, noting those that a workload was using."""
        held = {
            self._module_ids.get(address)
            for command, addresses in self._host.processes().values()
            for address in addresses
            if command != "nvidia-persistenced"
        }
        self._state.disturbed += [partition for partition in partitions if held & set(self._board[partition])]
        self._state.routed = [partition for partition in self._state.routed if partition not in partitions]

    def connect(self, address: str) -> int:
        return 0 if self.runs and address == self._state.address else NOT_CONNECTED

    def readiness(self) -> int:
        if self._state.mode == "0":
            return NOT_SUPPORTED
        return NOT_CONFIGURED if self._state.awaits_list or self._state.fabric_manager_stalled else 0

    def activate(self, partition: int, vfs: list[str] | None) -> int:
        state = self._state
        if code := self.readiness() or (NOT_SUPPORTED if (vfs is None) == (state.mode == "2") else 0):
            return code
        if partition not in self.table or (vfs is not None and self._modules_of(vfs) != self.table[partition]):
            return BAD_PARAMETER
        if partition in state.active:
            return _ALREADY_ACTIVE
        if any(set(self.table[partition]) & set(self.table[other]) for other in state.active):
            return _OVERLAPS
        modules = self.table[partition]
        if any(self._module_ids[address] in modules for address in self.failing_gpus(len(modules))):
            return _NVLINK_ERROR
        state.active = sorted([*state.active, partition])
        state.routed = sorted({*state.routed, partition})
        self._save()
        return 0

    def deactivate(self, partition: int) -> int:
        if code := self.readiness() or (0 if partition in self.table else BAD_PARAMETER):
            return code
        if partition not in self._state.active:
            return _NOT_ACTIVE
        self._state.active.remove(partition)
        self.cut([partition])
        self._save()
        return 0

    def set_activated(self, partitions: list[int]) -> int:
        if self._state.fabric_manager_stalled:
            return NOT_CONFIGURED
        if not self._state.awaits_list:
            return NOT_SUPPORTED
        if not set(partitions) <= set(self.table):
            return BAD_PARAMETER
        self._state.awaits_list, self._state.active = False, sorted(partitions)
        self.cut([partition for partition in self._state.routed if partition not in partitions])
        self._save()
        return 0

    def _why_not(self, root: str, state_file: str | None) -> str | None:
        host, switches = self._host, self._host.layout.nvswitches
        ours, loaded = host.read(f"{root}/{PROGRAM}"), host.read("sys/module/nvidia/version")
        drivers = host.drivers()
        if self.runs:
            return "another instance is already running"
        if not host.is_loaded("nvidia"):
            return "failed to open a handle to the NVIDIA driver"
        if ours != loaded:
            return f"driver interface version {ours} don't match with driver version {loaded}"
        on_host = switches and all(drivers[s.address] in ("nvidia-nvswitch", "mlx5_core") for s in switches)
        if not on_host or (boards.has_nvlink5(host.layout) and not host.is_loaded("ib_umad")):
            return "request to query NVSwitch device information failed with NV_WARN_NOTHING_TO_DO"
        if state_file and not host.exists(state_file):
            return "failed to load the state file for a restart"
        return None

    def _modules_of(self, vfs: list[str]) -> tuple[int | None, ...]:
        parents = {device.address: device.physfn for device in self._host.layout.devices}
        return tuple(self._module_ids.get(parents.get(vf) or "") for vf in vfs)

    def _save(self) -> None:
        if self._state.mode != "0":
            put(self._host.path(self._state.state_file), json.dumps(self._state.routed))
