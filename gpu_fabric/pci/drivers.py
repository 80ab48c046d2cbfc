"""Which driver a function should get, and loading it."""

import fnmatch
import functools
import re
from pathlib import Path

from gpu_fabric import hardware
from gpu_fabric.host import Host, HostError
from gpu_fabric.pci.inventory import DEVICES, DRIVERS, Function, Kind

VFIO_PCI = "vfio_pci"
GRACE_GPU_IDS = tuple(pci_id for pci_id, gpu in hardware.GPUS.items() if gpu.vfio_variant == hardware.GRACE_VFIO_MODULE)

_MODULE_BY_DRIVER = {
    "NovaCore": "nova_core",
    "nvidia-gpu": "i2c_nvidia_gpu",
    "nvidia-nvswitch": "nvidia",
    "xhci_hcd": "xhci_pci",
}


def loaded_name(host: Host, name: str) -> str | None:
    """A driver's name as sysfs spells it, or None if it is not loaded."""
    spellings = (name, name.replace("_", "-"), name.replace("-", "_"))
    return next((spelling for spelling in spellings if host.exists(f"{DRIVERS}/{spelling}")), None)


def likely_name(name: str) -> str:
    """What `loaded_name` should give once the module is loaded."""
    return "vfio-pci" if name == VFIO_PCI else name


def vfio_module(host: Host, function: Function) -> str:
    """The module with the most specific vfio alias for a function."""
    variants = _variants(host)
    if not variants:
        return VFIO_PCI
    modalias = (host.read(f"{DEVICES}/{function.address}/modalias") or _modalias(function)).removeprefix("pci:")
    matches = [(pattern, module) for pattern, module in variants if fnmatch.fnmatchcase(modalias, pattern)]
    return min(matches, key=lambda match: match[0].count("*"))[1] if matches else VFIO_PCI


def host_drivers(function: Function) -> tuple[str, ...]:
    """The drivers that a GPU or NVSwitch has on a host, best first."""
    if function.kind is Kind.GPU:
        return "nvidia", "nouveau"
    if function.kind is Kind.NVSWITCH:
        return ("nvidia-nvswitch",) if function.id.startswith("10de:") else ("mlx5_core",)
    return ()


def loaded_host_driver(host: Host, function: Function) -> str | None:
    return next((driver for driver in host_drivers(function) if loaded_name(host, driver)), None)


def why_not_loadable(host: Host, name: str) -> str | None:
    """What `load` would probably return, found by reading alone."""
    module = _module_of(name)
    dependencies, aliases = (
        (host.read(f"{_modules_folder(host)}/{listing}") or "").replace("-", "_")
        for listing in ("modules.dep", "modules.alias")
    )
    if f"/{module}.ko" in f"/{dependencies}".replace("\n", "/") or module in aliases.split():
        return None
    return f"the host has no such module for Linux {host.kernel_release()}"


def load(host: Host, name: str) -> str | None:
    """Load a driver with the host's own modprobe, which honours its modprobe.d. Returns why not, on failure."""
    module = _module_of(name)
    try:
        done = host.run(["modprobe", "--", module])
    except HostError as error:
        return str(error).rstrip(".")
    if loaded_name(host, name):
        return None
    said = done.stderr.strip().rpartition("\n")[2].rstrip(".")
    return f"`modprobe {module}` failed: {said}" if done.returncode else f"`modprobe {module}` did not provide it"


def how_to_provide(name: str) -> str:
    module = _module_of(name)
    if "vfio" not in module:
        return f"Install and load {module}. If it loads only beside a free device, run `gpu-fabric unbind` first."
    return (
        f"Have the node image load {module} at boot: name it in /etc/modules-load.d/vfio.conf, in Talos's "
        "machine.kernel.modules or in Bottlerocket's settings.kernel.modules. `gpu-fabric node-image` prints this."
    )


def _module_of(name: str) -> str:
    return _MODULE_BY_DRIVER.get(name, name.replace("-", "_"))


def _modules_folder(host: Host) -> str:
    release = host.kernel_release()
    usual = f"lib/modules/{release}"
    return usual if host.exists(usual) else f"usr/{usual}"


def _modalias(function: Function) -> str:
    vendor, device = function.id.upper().split(":")
    code = function.class_code.upper()
    return f"v0000{vendor}d0000{device}sv00000000sd00000000bc{code[:2]}sc{code[2:4]}i{code[4:]}"


def _variants(host: Host) -> tuple[tuple[str, str], ...]:
    path = host.path(f"{_modules_folder(host)}/modules.alias")
    try:
        status = path.stat()
        return _read_variants(path, (status.st_mtime_ns, status.st_size))
    except OSError:
        return ()


@functools.lru_cache(maxsize=16)
def _read_variants(path: Path, version: tuple[int, int]) -> tuple[tuple[str, str], ...]:
    aliases = re.findall(rb"alias vfio_pci:(\S+)[ \t]+([\w-]+)", path.read_bytes())
    pairs = ((pattern.decode(errors="replace"), module.decode()) for pattern, module in aliases)
    return tuple((pattern, module) for pattern, module in pairs if module.replace("-", "_") != VFIO_PCI)
