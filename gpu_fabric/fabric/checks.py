"""What must hold on a node before its Fabric Manager can be relied on. A check that fails raises FabricError."""

from collections.abc import Iterable

from gpu_fabric import hardware
from gpu_fabric.api.reasons import Reason
from gpu_fabric.fabric import config, driver_users, paths
from gpu_fabric.fabric.driver import Daemon, Driver
from gpu_fabric.fabric.errors import FabricError
from gpu_fabric.host import Host
from gpu_fabric.pci import Holder, Inventory, Kind, holders
from gpu_fabric.spec.fabric import MODES, FabricManagerSettings, FabricMode

_MOST_NAMED = 5
# They keep GPUs open for ever, and lose nothing when Fabric Manager restarts.
_MONITORS = (
    "dcgm-exporter",
    "gpu-feature-dis",
    "gpu-kubelet-plu",
    "nv-fabricmanage",
    "nv-hostengine",
    "nvidia-device-p",
    "nvidia-gridd",
    "nvidia-persiste",
    "nvidia-smi",
    "nvidia-vgpu-mgr",
)
# The kernel's own drivers for NVIDIA's GPUs, with their modules. nova's was renamed.
_MODULE_BY_RIVAL = {"nouveau": "nouveau", "NovaCore": "nova_core", "nova-core": "nova_core"}
_H100_SWITCH_ID = "10de:22a3"
_WHERE_TO_LOOK = {
    "host": "Install NVIDIA's driver in the node image, or name a driver image in fabricManager.driver",
    "container": "Read the log of this node's gpu-fabric-driver pod",
    "gpu-operator": "Read the log of the GPU Operator's driver pod on this node",
}


def has_nvlink5(inventory: Inventory) -> bool:
    """Whether the switches sit behind ConnectX management functions."""
    return any(switch.id.startswith("15b3:") for switch in inventory.nvswitches)


def gpus_register(inventory: Inventory) -> bool:
    """Whether the GPUs train their own links and then register with Fabric Manager, as they do from H100 on."""
    return has_nvlink5(inventory) or any(switch.id == _H100_SWITCH_ID for switch in inventory.nvswitches)


def running_mode(daemon: Daemon) -> FabricMode | None:
    return {str(number): mode for number, mode in enumerate(MODES)}.get(daemon.mode)


def check_board(inventory: Inventory, settings: FabricManagerSettings) -> None:
    if settings.mode == "shared-nvswitch":
        if not inventory.nvswitches:
            message = "Shared mode needs NVSwitches, and this node has none. Put it in a pool in mode full-passthrough."
            raise FabricError(message, Reason.NO_NV_SWITCH)
        if any(switch.id == hardware.A100_SWITCH_ID for switch in inventory.nvswitches):
            message = f"Shared mode cannot work on HGX A100: {hardware.A100_REFUSAL}."
            raise FabricError(message, Reason.UNSUPPORTED_BOARD)
    taken = [switch.address for switch in inventory.nvswitches if switch.on_vfio]
    if taken and settings.mode != "full-passthrough":
        message = (
            f"Fabric Manager needs the NVSwitches on the host, but {', '.join(taken)} are on vfio. Take their ID out "
            "of vfio-pci's ids= and reboot, or run `gpu-fabric restore` for them."
        )
        raise FabricError(message, Reason.SWITCH_ON_VFIO)


def load_modules(host: Host, inventory: Inventory, settings: FabricManagerSettings) -> None:
    """Load the kernel modules that nothing else would: NVIDIA's driver container only waits for NVLink5's ib_umad."""
    if has_nvlink5(inventory) and not _load(host, "ib_umad"):
        message = "This board needs the module ib_umad, which modprobe could not load. Add it to the node image."
        raise FabricError(message, Reason.MODULE_MISSING)
    if settings.driver_source == "host":
        _load(host, "nvidia")  # nothing else may have asked for it; `check_driver` reports a failure


def _load(host: Host, module: str) -> bool:
    if not host.exists(f"sys/module/{module}"):
        Driver(host, "/").run("modprobe", "--", module)
    return host.exists(f"sys/module/{module}")


def check_driver(driver: Driver, inventory: Inventory, settings: FabricManagerSettings) -> None:
    waiting = driver.why_not_ready()
    loaded, wanted = driver.version(), settings.driver.version
    if not waiting and loaded and wanted and loaded != wanted:
        waiting = f"version {loaded} is loaded, not {wanted}"
    if waiting:
        fix = _how_to_get_driver(driver.host, inventory, settings.driver_source)
        raise FabricError(f"NVIDIA's driver is not ready: {waiting}. {fix}.", Reason.WAITING_FOR_DRIVER, transient=True)
    installed = driver.fabric_manager_version() if inventory.nvswitches else None
    if loaded and installed and installed != loaded:
        message = (
            f"Fabric Manager is version {installed} and the driver is version {loaded}. They must be the same: "
            f"install Fabric Manager {loaded}, or reboot if the driver was upgraded."
        )
        raise FabricError(message, Reason.VERSION_MISMATCH)


def _how_to_get_driver(host: Host, inventory: Inventory, source: str) -> str:
    for gpu in inventory.gpus:
        if module := _MODULE_BY_RIVAL.get(gpu.driver or ""):
            return f"{gpu.driver} has {gpu.address}: boot with modprobe.blacklist={module} (nodeImage.kernelArguments)"
    if source == "container" and (users := driver_users.describe(host)):
        return f"{_WHERE_TO_LOOK[source]}, to see whether it is replacing the driver. {users}"
    return _WHERE_TO_LOOK[source]


def check_daemon(daemon: Daemon | None, settings: FabricManagerSettings) -> Daemon:
    source = settings.driver_source
    if daemon is None:
        fix = "See `journalctl -u nvidia-fabricmanager`" if source == "host" else _WHERE_TO_LOOK[source]
        raise FabricError(f"Fabric Manager is not running. {fix}.", Reason.WAITING_FOR_FABRIC_MANAGER, transient=True)
    found = {config.MODE: "0"} | dict(daemon.config)
    ignored = [key for key, value in config.with_partition_keys(settings.config).items() if found.get(key) != value]
    if not ignored:
        return daemon
    fix = {
        "host": f"It reads {daemon.config_path}; have its unit read {paths.CONFIG}",
        "container": "This driver image ignores NVFM_CONFIG_ variables; use a newer one that is not precompiled",
        "gpu-operator": "If the operator's driver pod is outdated, delete it once no VM runs; else use a newer image",
    }[source]
    what = f"in mode {running_mode(daemon)}, not {settings.mode}" if config.MODE in ignored else f"without {ignored[0]}"
    # The operator replaces its pod in its own time.
    raise FabricError(
        f"Fabric Manager runs {what}. {fix}.", Reason.SETTINGS_IGNORED, transient=source == "gpu-operator"
    )


def is_monitor(holder: Holder) -> bool:
    return holder.command.startswith(_MONITORS)


def users(host: Host, inventory: Inventory, granted: Iterable[str]) -> dict[str, str]:
    """Who uses each busy GPU, virtual function or passed-through switch, by address."""
    addresses = [
        function.address
        for function in inventory.functions.values()
        if function.kind is Kind.GPU
        or (function.kind is Kind.VF and function.id.startswith("10de:"))
        or (function.kind is Kind.NVSWITCH and function.on_vfio)
    ]
    found = holders(host, inventory, addresses)
    opened = {each.address: str(each) for each in found if not is_monitor(each)}
    return dict.fromkeys(sorted(granted), "a pod") | opened


def describe(busy: dict[str, str]) -> str:
    by_user: dict[str, list[str]] = {}
    for address, user in sorted(busy.items()):
        by_user.setdefault(user, []).append(address)
    named = [f"{user} has {', '.join(addresses)}" for user, addresses in by_user.items()]
    return "; ".join(named[:_MOST_NAMED]) + (f"; and {len(named) - _MOST_NAMED} more" if named[_MOST_NAMED:] else "")
