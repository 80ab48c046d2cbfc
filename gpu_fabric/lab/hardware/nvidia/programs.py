"""NVIDIA's programs on a simulated host, and systemd as far as Fabric Manager's unit goes."""

import json
import os
import re
import subprocess
import zlib
from collections.abc import Sequence

from gpu_fabric.fabric import nvfm
from gpu_fabric.lab.hardware import tree
from gpu_fabric.lab.hardware.kernel_host import KernelHost
from gpu_fabric.lab.hardware.nvidia import boards, fabric_manager
from gpu_fabric.lab.hardware.nvidia.fabric_manager import FabricManager
from gpu_fabric.lab.hardware.nvidia.library import Library
from gpu_fabric.lab.hardware.nvidia.state import locked, put

Result = tuple[int, str, str]  # exit status, standard output, standard error

PERSISTENCE_DAEMON = "nvidia-persistenced"

_UNIT = "nvidia-fabricmanager.service"
_LOADED_DROP_INS = "run/systemd/nvidia-fabricmanager.loaded"
_NO_DEVICES: Result = (6, "No devices were found\n", "")


def boot(host: KernelHost) -> None:
    """A host with NVIDIA's driver and NVSwitches also has Fabric Manager, whose unit is not enabled by default."""
    with locked(host) as state:
        state.routed = []
        enabled = state.unit_enabled
    if host.is_loaded("nvidia"):
        show_host_driver(host)
    if host.exists(fabric_manager.PROGRAM):
        _load_units(host)
        if enabled:
            systemctl(host, ["start", _UNIT], "/")


def show_host_driver(host: KernelHost) -> None:
    with locked(host) as state:
        version = state.host_version
    show_module(host, version)
    if host.layout.nvswitches and not host.exists(fabric_manager.PROGRAM):
        fabric_manager.install(host, "/", version)


def show_module(host: KernelHost, version: str) -> None:
    put(host.path("sys/module/nvidia/version"), f"{version}\n")
    put(host.path("sys/module/nvidia/refcnt"), "0\n")


def load_umad(host: KernelHost) -> None:
    host.path("sys/module/ib_umad").mkdir(exist_ok=True)
    for number, _ in enumerate(host.names("sys/class/infiniband")):
        put(host.path(f"dev/infiniband/umad{number}"))


def query(host: KernelHost, arguments: Sequence[str] = ()) -> Result:
    """`nvidia-smi -q [-i ADDRESS,...]`, which sees only the GPUs that are on nvidia. A dead one fails it for all."""
    with locked(host) as state:
        module_ids = boards.module_ids(host.layout) | state.module_ids
    asked = arguments[1].split(",") if arguments else _visible(host)
    if not asked or not set(asked) <= set(_visible(host)):
        return _NO_DEVICES
    if dead := [a for a in asked if host.path(f"{tree.DEVICES}/{a}/config").read_bytes() == tree.ALL_ONES]:
        return 255, f"Unable to determine the device handle for GPU{dead[0].upper()}: Unknown Error\n", ""
    sections = [
        f"GPU 0000{address.upper()}\n    Product Name                          : {host.layout.model}\n"
        f"{_identity(host, address)}"
        f"    Platform Info\n        Chassis Serial Number             : N/A\n"
        f"        Module Id                         : {module_ids[address] or 'N/A'}\n"
        f"    PCI\n        Bus Id                            : 0000{address.upper()}\n\n"
        for address in asked
    ]
    heading = f"\n==============NVSMI LOG==============\n\nAttached GPUs : {len(_visible(host))}\n"
    return 0, heading + "".join(sections), ""


def _identity(host: KernelHost, address: str) -> str:
    """The UUID that the driver shows in /proc, and a serial number that follows from it. A GeForce has none."""
    found = re.search(r"GPU-\S+", host.read(f"proc/driver/nvidia/gpus/{address}/information") or "")
    serial = f"165{zlib.crc32(found[0].encode()):010}" if found and "GeForce" not in host.layout.model else "N/A"
    return f"    {'Serial Number':38}: {serial}\n    {'GPU UUID':38}: {found[0] if found else 'N/A'}\n"


def reset(host: KernelHost) -> Result:
    """`nvidia-smi -r`, which resets nothing while anyone but the persistence daemon has a GPU open."""
    gpus = _visible(host)
    if not gpus:
        return _NO_DEVICES
    for command, addresses in host.processes().values():
        if command not in (PERSISTENCE_DAEMON, "nvidia-smi") and (busy := sorted(set(addresses) & set(gpus))):
            return 255, f"GPU 0000{busy[0].upper()} is currently in use by another process.\n", ""
    with locked(host) as state:
        state.events.append("gpus reset")
    return 0, "All done.\n", ""


def nv_fabricmanager(host: KernelHost, arguments: list[str], root: str) -> Result:
    version = host.read(f"{root}/{fabric_manager.PROGRAM}")
    if version is None:
        return 127, "", "nv-fabricmanager: No such file or directory\n"
    if arguments == ["--version"]:
        return 0, f"Fabric Manager version is : {version}\n", ""
    with locked(host) as state:
        error = FabricManager(host, state).start(root)
    return (1, "", f"{error}\n") if error else (0, "", "")


def helper(host: KernelHost, arguments: list[str], root: str) -> Result:
    """Our own nvfm.py, with the simulated library."""
    with locked(host) as state:
        return 0, json.dumps(nvfm.answer(lambda path: Library(FabricManager(host, state), state), arguments)), ""


def systemctl(host: KernelHost, arguments: list[str], root: str) -> Result:
    verb, *units = (argument for argument in arguments if not argument.startswith("-"))
    if verb == "daemon-reload":
        _load_units(host)
        with locked(host) as state:
            state.reloads += 1
        return 0, "", ""
    if units not in ([_UNIT], [_UNIT.removesuffix(".service")]) or not host.exists(fabric_manager.PROGRAM):
        return 5, "", f"Failed to {verb} {' '.join(units)}: Unit not found.\n"
    if verb == "show":
        # As an older systemd, it notices a changed or removed drop-in, and no new one.
        loaded = _loaded_drop_ins(host)
        changed = not loaded.items() <= _drop_ins(host).items()
        return 0, f"DropInPaths={' '.join(loaded)}\nNeedDaemonReload={'yes' if changed else 'no'}\n", ""
    with locked(host) as state:
        daemon = FabricManager(host, state)
        active = daemon.runs and state.root == "/"
        if verb == "is-active":
            return (0, "active\n", "") if active else (3, "inactive\n", "")
        if verb in ("stop", "restart") and active:
            daemon.stop()
        starts = verb == "restart" or (verb == "start" and not active)
        if starts and (not _run_start_hooks(host) or daemon.start("/")):
            return 1, "", f"Job for {_UNIT} failed because the control process exited with error code.\n"
    return 0, "", ""


def _drop_ins(host: KernelHost) -> dict[str, str]:
    folder = f"/etc/systemd/system/{_UNIT}.d"
    return {f"{folder}/{path.name}": path.read_text() for path in sorted(host.path(folder).glob("*.conf"))}


def _load_units(host: KernelHost) -> None:
    put(host.path(_LOADED_DROP_INS), json.dumps(_drop_ins(host)))


def _loaded_drop_ins(host: KernelHost) -> dict[str, str]:
    return dict(json.loads(host.read(_LOADED_DROP_INS) or "{}"))


def _run_start_hooks(host: KernelHost) -> bool:
    for line in "".join(_loaded_drop_ins(host).values()).splitlines():
        if line.startswith("ExecStartPre="):
            shell, script = line.partition("=")[2].split()
            environment = {"PATH": os.defpath, "GPU_FABRIC_ROOT": str(host.root)}
            if subprocess.run([shell, host.path(script)], env=environment, check=False).returncode:
                return False
    return True


def _visible(host: KernelHost) -> list[str]:
    drivers = host.drivers()
    return [gpu.address for gpu in host.layout.gpus if drivers[gpu.address] == "nvidia"]
