"""Who keeps NVIDIA's driver container from unloading its modules: anything outside its pod that has the driver open.

That pod stops Fabric Manager first, and only then finds the modules in use. So it must not be stopped beside them.
"""

from gpu_fabric.api.reasons import Reason
from gpu_fabric.fabric import paths
from gpu_fabric.fabric.errors import FabricError
from gpu_fabric.host import Host
from gpu_fabric.pci.holders import Holder, nvidia_holders, pod_uid
from gpu_fabric.text import listing

# What the entry point starts and stops, as /proc/PID/comm shows them.
_ITS_DAEMONS = ("nv-fabricmanage", "nvidia-gridd", "nvidia-persiste", "nvidia-topology", "nvlsm")
_WAY_OUT = "Stop them until the node has changed; the controller does that only for the GPU Operator's"


def describe(host: Host) -> str | None:
    """Who they are and how to stop them, as sentences without the last full stop. None if there are none."""
    if not host.exists("sys/module/nvidia"):
        return None
    uid = _driver_pod_uid(host)
    others = [str(holder) for holder in nvidia_holders(host) if not _is_inside(holder, uid)]
    return f"The driver cannot be unloaded while it is open in {listing(others)}. {_WAY_OUT}" if others else None


def require_none(host: Host) -> None:
    if users := describe(host):
        raise FabricError(f"The driver's pod must stop. {users}.", Reason.WAITING_FOR_WORKLOADS)


def _driver_pod_uid(host: Host) -> str | None:
    pid = host.read(paths.ENTRY_POINT_PID) or ""
    runs = pid.isdecimal() and host.read(f"proc/{pid}/comm") == "nvidia-driver"
    return pod_uid(host, int(pid)) if runs else None


def _is_inside(holder: Holder, uid: str | None) -> bool:
    """Where the driver's pod is not known, its daemons are told by name, or it would wait for itself."""
    return holder.pod_uid == uid if uid else holder.command.startswith(_ITS_DAEMONS)
