"""Noticing that NVIDIA's DRA driver still sees the files of a driver container that has ended.

Its bind mount does not follow the host's mount point. The old root stays, without its /dev, and no claim is prepared.
"""

import contextlib
import os

from gpu_fabric import pci
from gpu_fabric.api.reasons import Reason
from gpu_fabric.fabric.paths import CONTAINER_DRIVER_ROOT
from gpu_fabric.host import Host
from gpu_fabric.outcome import Outcome
from gpu_fabric.pci.holders import pod_uid
from gpu_fabric.text import listing

_COMM = "gpu-kubelet-plu"  # the kernel keeps 15 characters
_MOUNT = "driver-root"


def check(host: Host, inventory: pci.Inventory) -> Outcome | None:
    """What to report if the DRA driver is on a dead root. The controller replaces the pod whose UID is named."""
    uid = _stale_pod(host)
    if uid is None:
        return None
    cause = "The driver container has restarted, and the DRA driver still sees its old files, so new claims fail."
    # Not the pods with claims: those that this very fault keeps from starting would be waited for.
    on_vfio = [address for address, function in inventory.functions.items() if function.on_vfio]
    if vms := sorted({holder.pod or str(holder) for holder in pci.holders(host, inventory, on_vfio)}):
        return Reason.DRIVER_ROOT_STALE.outcome(f"{cause} Stop or move {listing(vms)}, and its pod is replaced.")
    return Reason.DRA_RESTARTING.outcome(f"{cause} Its pod, with the UID {uid}, is to be replaced.")


def _stale_pod(host: Host) -> str | None:
    """The old mount keeps its file system alive, so the new one cannot have the same device and inode."""
    for pid in filter(str.isdecimal, host.names("proc")):
        if host.read(f"proc/{pid}/comm") == _COMM:
            with contextlib.suppress(OSError):  # it has just ended
                if not os.path.samefile(host.path(f"proc/{pid}/root/{_MOUNT}"), host.path(CONTAINER_DRIVER_ROOT)):
                    return pod_uid(host, int(pid))
    return None
