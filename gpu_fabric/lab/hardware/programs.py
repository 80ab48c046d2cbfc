"""The programs of a simulated host. Each takes the host, its arguments and the root it runs in."""

from collections.abc import Callable
from subprocess import CompletedProcess

from gpu_fabric.lab.hardware.kernel_host import KernelHost
from gpu_fabric.lab.hardware.nvidia import programs as nvidia
from gpu_fabric.lab.hardware.nvidia.programs import Result


def _modprobe(host: KernelHost, arguments: list[str], root: str) -> Result:
    module = arguments[-1].replace("-", "_")
    folder = f"lib/modules/{host.kernel_release()}"
    if module == "ib_umad":
        nvidia.load_umad(host)
        return 0, "", ""
    if f"/{module}.ko:" not in (host.read(f"{folder}/modules.dep") or ""):
        return 1, "", f"modprobe: FATAL: Module {module} not found in directory /{folder}\n"
    loads_nvidia = module == "nvidia" and not host.is_loaded(module)
    host.load_module(module)
    if loads_nvidia:
        nvidia.show_host_driver(host)
    return 0, "", ""


def _nvidia_smi(host: KernelHost, arguments: list[str], root: str) -> Result:
    if not host.is_loaded("nvidia"):
        return 9, "NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.\n", ""
    with host.holding_gpus("nvidia-smi"):  # like the real one, also with -i
        return _answer_as_nvidia_smi(host, arguments)


def _answer_as_nvidia_smi(host: KernelHost, arguments: list[str]) -> Result:
    match arguments:
        case ["-i", address, "-pm", "0" | "1" as mode]:
            if host.drivers().get(address) != "nvidia":
                return 6, "No devices were found\n", ""
            _set_persistence(host, address, mode == "1")
            return 0, "All done.\n", ""
        case ["-q", *rest]:
            return nvidia.query(host, rest)
        case ["-r"]:
            return nvidia.reset(host)
    return 2, "Invalid combination of input arguments.\n", ""


def _set_persistence(host: KernelHost, address: str, enabled: bool) -> None:
    host.close_function(nvidia.PERSISTENCE_DAEMON, address)
    if enabled:
        host.hold([address], command=nvidia.PERSISTENCE_DAEMON)


PROGRAMS: dict[str, Callable[[KernelHost, list[str], str], Result]] = {
    "modprobe": _modprobe,
    "nv-fabricmanager": nvidia.nv_fabricmanager,
    "nvfm.py": nvidia.helper,
    "nvidia-smi": _nvidia_smi,
    "systemctl": nvidia.systemctl,
}


def boot(host: KernelHost) -> None:
    """What the host's services do once its kernel is up."""
    nvidia.boot(host)


def run(host: KernelHost, argv: list[str], root: str) -> CompletedProcess[str]:
    program = PROGRAMS.get(argv[0].rpartition("/")[2])
    if program is None:
        return CompletedProcess(argv, 127, "", f"{argv[0]}: No such file or directory\n")
    return CompletedProcess(argv, *program(host, argv[1:], root))
