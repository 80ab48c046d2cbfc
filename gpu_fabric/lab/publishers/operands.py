"""The GPU Operator's pods on a simulated host, as far as they wait for each other through files."""

from gpu_fabric.host import Host
from gpu_fabric.kube.api import Object
from gpu_fabric.lab.hardware.nvidia.state import put

_PREFIX = "nvidia.com/gpu.deploy."
_VALIDATIONS = "run/nvidia/validations"
_DRIVER_READY, _TOOLKIT_READY = f"{_VALIDATIONS}/driver-ready", f"{_VALIDATIONS}/toolkit-ready"
_TOOLKIT_PID = "run/nvidia/toolkit/toolkit.pid"
_AFTER_TOOLKIT = ("device-plugin", "dcgm", "dcgm-exporter", "gpu-feature-discovery")


def operand_of(pod: Object) -> str | None:
    """Which of the operator's pods this is, by the label that places it."""
    selector = pod["spec"].get("nodeSelector") or {}
    return next((key.removeprefix(_PREFIX) for key in selector if key.startswith(_PREFIX)), None)


def has_toolkit(host: Host) -> bool:
    """Whether the operator's toolkit runs. With its defaults, a container then gets a GPU only through CDI."""
    return host.exists(_TOOLKIT_PID)


def start_pod(operand: str | None, host: Host) -> str | None:
    """Its init containers, and then its container. Returns what it still waits for."""
    if operand in ("container-toolkit", "operator-validator"):
        if not host.exists("sys/module/nvidia"):
            return "the driver"
        put(host.path(_DRIVER_READY))
    if operand == "operator-validator":
        if not has_toolkit(host):
            return "the toolkit"
        put(host.path(_TOOLKIT_READY))
    if operand in _AFTER_TOOLKIT and not host.exists(_TOOLKIT_READY):
        return _TOOLKIT_READY
    return start_container(operand, host)


def start_container(operand: str | None, host: Host) -> str | None:
    """Its entry point, which alone runs again when the kubelet restarts the container."""
    if operand in ("container-toolkit", "device-plugin") and not host.exists(_DRIVER_READY):
        return _DRIVER_READY
    if operand == "container-toolkit":
        put(host.path(_TOOLKIT_PID))
    return None


def stop_pod(operand: str | None, host: Host) -> None:
    if operand == "operator-validator":
        for path in (_DRIVER_READY, _TOOLKIT_READY):
            host.path(path).unlink(missing_ok=True)
    if operand == "container-toolkit":
        host.path(_TOOLKIT_PID).unlink(missing_ok=True)
