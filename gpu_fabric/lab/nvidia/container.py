"""What the entry point of NVIDIA's driver image does to a host when it starts and stops."""

import re
import shutil
from collections.abc import Callable, Mapping

from gpu_fabric.lab.hardware.host import SimulatedHost
from gpu_fabric.lab.hardware.nvidia import boards, fabric_manager, programs
from gpu_fabric.lab.hardware.nvidia.fabric_manager import FabricManager
from gpu_fabric.lab.hardware.nvidia.state import DEFAULT_VERSION, locked, put

ROOT = "/run/nvidia/driver"

_STATUS = "run/nvidia/validations/.driver-daemons-status"
_DIGEST = "run/nvidia/nvidia-driver.state"
_PREFIX = "NVFM_CONFIG_"


def run_program(host: SimulatedHost, argv: list[str]) -> int:
    """One of the image's programs, and its exit status."""
    if argv[0] == "nvidia-smi":
        return programs.reset(host)[0]
    if argv[0] == "rmmod":
        return _rmmod(host)
    if argv[0] == programs.PERSISTENCE_DAEMON:
        gpus = [address for address, driver in host.drivers().items() if driver == "nvidia"]
        for address in gpus:
            host.hold([address], command=programs.PERSISTENCE_DAEMON)
        return 0 if gpus else 1
    if argv[1:3] == ["--mode", "stop"]:
        return 0  # it would stop the subnet manager, which is not simulated
    return programs.nv_fabricmanager(host, [], ROOT)[0]


def _rmmod(host: SimulatedHost) -> int:
    try:
        host.unload_module("nvidia")
    except OSError:
        return 1
    with locked(host) as state:
        FabricManager(host, state).cut(state.routed)
        state.events.append("driver unloaded")
    return 0


class DriverContainer:
    """`run` starts a program as the entry point's shell would. The default runs it directly."""

    def __init__(
        self,
        host: SimulatedHost,
        image: str,
        environment: Mapping[str, str],
        run: Callable[[list[str]], int] | None = None,
    ) -> None:
        self._host, self._environment = host, environment
        self._run = run or (lambda argv: run_program(host, argv))
        tagged = re.search(r":(\d{3}[.\d]*\d)", image)
        self._version = tagged[1] if tagged else DEFAULT_VERSION
        self._copy_devices()

    def start(self) -> str | None:
        """One attempt. Returns why the container is not up yet."""
        host = self._host
        with locked(host) as state:
            old, stalled = state.old_image, state.driver_stalled
        if not old:
            put(host.path(_STATUS), "NotReady\n")
        if stalled:
            return "building the kernel modules"
        self._stop_daemons()  # those of a container that was killed died with it
        shutil.rmtree(host.path(ROOT), ignore_errors=True)
        digest = self._environment.get("DRIVER_CONFIG_DIGEST", "")
        unchanged = host.is_loaded("nvidia") and digest != "" and digest == host.read(_DIGEST)
        if not unchanged and (error := self._unload() or self._load()):
            return error
        if boards.has_nvlink5(host.layout) and not host.is_loaded("ib_umad"):
            return "waiting for the module ib_umad"
        if error := self._start_daemons(old, strict=unchanged):
            self.stop()
            self._copy_devices()  # the kubelet makes a new container
            return error
        if not old:
            put(host.path(_STATUS), "Ready\n")
        put(host.path(f"{ROOT}/usr/bin/nvidia-smi"))  # stands for the mount of its root, which comes last
        put(host.path(_DIGEST), f"{digest}\n")
        return None

    def stop(self) -> str | None:
        """On SIGTERM. Returns why the modules stay, if they do."""
        self._stop_daemons()
        if error := self._unload():
            return error
        shutil.rmtree(self._host.path(ROOT), ignore_errors=True)
        return None

    def _copy_devices(self) -> None:
        """A container gets the host's device nodes as it is created, and none that come later."""
        self._has_umad = self._host.exists("dev/infiniband/umad0")

    def _load(self) -> str | None:
        host = self._host
        if host.is_loaded("nvidia"):
            return "the installer found the module nvidia loaded"
        drivers = host.drivers()
        on_bus = host.layout.nvswitches and not boards.has_nvlink5(host.layout)
        if not on_bus and all(drivers[gpu.address] for gpu in host.layout.gpus):
            return "modprobe: ERROR: could not insert 'nvidia': No such device"
        host.load_module("nvidia")
        programs.show_module(host, self._version)
        with locked(host) as state:
            state.events.append(f"driver {self._version} loaded")
        return None

    def _unload(self) -> str | None:
        """The real script looks at the modules' use counts, and then ignores how rmmod ends."""
        host = self._host
        if not host.is_loaded("nvidia"):
            return None
        drivers = host.drivers()
        held = (address for _, addresses in host.processes().values() for address in addresses)
        with locked(host) as state:
            monitored = any(host.exists(f"proc/{pid}") for pid in state.monitors)
        if monitored or any(drivers[address] in ("nvidia", "nvidia-nvswitch") for address in held):
            return "could not unload the kernel modules, because the driver is in use"
        self._run(["rmmod", "nvidia"])
        return None

    def _start_daemons(self, old: bool, *, strict: bool) -> str | None:
        """The real script runs under `set -e`, which only the path that skips the reload leaves in force."""
        host = self._host
        fabric_manager.install(host, ROOT, self._version, library=not old)
        if self._run([programs.PERSISTENCE_DAEMON, "--persistence-mode"]) and strict:
            return "nvidia-persistenced found no GPU"
        if not host.layout.nvswitches:
            return None
        if boards.has_nvlink5(host.layout) and not self._has_umad:
            return "nvlsm cannot open /dev/infiniband/umad0"
        if not old:
            self._configure()
        status, _, error = programs.nv_fabricmanager(host, [], ROOT)
        if status and not old:
            return error
        resets = boards.has_nvlink5(host.layout) and not old and self._environment.get(f"{_PREFIX}FABRIC_MODE") == "1"
        return "nvidia-smi found no GPU to reset" if resets and self._run(["nvidia-smi", "-r"]) and strict else None

    def _configure(self) -> None:
        path = self._host.path(f"{ROOT}/{fabric_manager.CONFIG}")
        wanted = {k.removeprefix(_PREFIX): v for k, v in self._environment.items() if k.startswith(_PREFIX)}
        kept = [line for line in path.read_text().splitlines() if line.partition("=")[0] not in wanted]
        put(path, "\n".join([*kept, *(f"{key}={value}" for key, value in wanted.items())]) + "\n")

    def _stop_daemons(self) -> None:
        for pid, (command, _) in self._host.processes().items():
            if command == programs.PERSISTENCE_DAEMON:
                self._host.end_process(pid)
        with locked(self._host) as state:
            if state.root == ROOT:
                FabricManager(self._host, state).stop()
