"""The step that holds a node to its rows of the support table. It changes nothing, and stops no other step."""

import re
from collections.abc import Callable
from typing import assert_never

from gpu_fabric import hardware
from gpu_fabric.agent.step import NodeFacts, Step, StepResult
from gpu_fabric.agent.system import system_of
from gpu_fabric.api.reasons import Reason
from gpu_fabric.host import Host
from gpu_fabric.plan.node_plan import NodePlan
from gpu_fabric.publish.node import Publishing
from gpu_fabric.spec.support.row import Check
from gpu_fabric.text import listing

_DRA_KUBELET = (1, 34, 2)
# Where `chroot` looks, with the PATH of the DRA driver's image.
_PROGRAM_FOLDERS = ("usr/local/sbin", "usr/local/bin", "usr/sbin", "usr/bin", "sbin", "bin")


class CheckSupport(Step):
    """What is lacking is a warning. Only what keeps every VM from starting fails the node."""

    condition = "HostReady"

    def __init__(self, publishing: Publishing, kubelet_version: Callable[[], str]) -> None:
        self._publishing, self._kubelet_version = publishing, kubelet_version

    def apply(self, plan: NodePlan, node: NodeFacts) -> StepResult:
        gpus, warnings, failure = node.selected.gpus, [], None
        for check, row, problem in plan.support.checks(system_of(node.host), [gpu.id for gpu in gpus]) if gpus else ():
            if not (found := self._lacking(check, node)):
                continue
            message = f"{found}. {problem}"
            # A GPU that is on vfio already goes to a VM without fuser.
            if check is Check.FUSER and plan.support.has_known_dra_driver and not any(gpu.on_vfio for gpu in gpus):
                failure = message
            else:
                warnings.append(f"{Reason.UNSUPPORTED if row.verdict == 'cannot' else Reason.NEED_NOT_MET}: {message}")
        reason = Reason.FUSER_MISSING if failure else Reason.HOST_READY
        return StepResult(reason.outcome(failure or "", tuple(warnings)), goes_on=True)

    def _lacking(self, check: Check, node: NodeFacts) -> str | None:
        """What the node shows that fails the check. None if it passes, or cannot tell."""
        host = node.host
        match check:
            case Check.SHOWN:
                return _described(node)
            case Check.FUSER:
                return None if _has_program(host, "fuser") else "The host has no fuser"
            case Check.VFIO_MODULE:
                return _missing_module(host, "vfio_pci")
            case Check.GRACE_MODULE:
                return _missing_module(host, hardware.GRACE_VFIO_MODULE)
            case Check.CDEVS:
                return _without_cdevs(node)
            case Check.POD_RESOURCES_GET:
                return "The kubelet refuses the call Get" if self._publishing.kubelet_refuses_get() else None
            case Check.DRA_KUBELET:
                version = self._kubelet_version()
                numbers = tuple(map(int, re.findall(r"\d+", version)[:3]))
                return f"The kubelet is {version}" if len(numbers) == 3 and numbers < _DRA_KUBELET else None
            case Check.GPUS_ON_NVIDIA:
                return _unclaimed_on_vfio(node, self._publishing.claimed())
            case Check.ENTITLEMENT:
                entitled = any(name.endswith(".pem") for name in host.names("etc/pki/entitlement"))
                return (
                    None if entitled or host.exists("sys/module/nvidia") else "/etc/pki/entitlement has no certificate"
                )
            case Check.SELINUX:
                return "SELinux is enforcing" if host.read("sys/fs/selinux/enforce") == "1" else None
            case _:
                assert_never(check)


def _described(node: NodeFacts) -> str:
    system = system_of(node.host)
    runs = f" and runs {' '.join(filter(None, (system.os, system.version)))}" if system else ""
    return f"This node has {listing(sorted({gpu.id for gpu in node.selected.gpus}))}{runs}"


def _has_program(host: Host, name: str) -> bool:
    # A link counts unfollowed: an absolute one leads somewhere only inside the host's root.
    return any(host.exists(f"{folder}/{name}") or host.link(f"{folder}/{name}") for folder in _PROGRAM_FOLDERS)


def _missing_module(host: Host, module: str) -> str | None:
    if host.exists(f"sys/module/{module}"):
        return None
    folder = f"lib/modules/{host.kernel_release()}"
    listed = "".join(host.read(f"{folder}/{name}") or "" for name in ("modules.dep", "modules.builtin"))
    return f"The kernel has no module {module}" if listed and f"/{module}.ko" not in listed.replace("-", "_") else None


def _without_cdevs(node: NodeFacts) -> str | None:
    if node.usable and not node.host.exists("dev/iommu"):
        return "The host has no /dev/iommu"
    bare = [group.functions[0].address for group in node.usable if len(group.cdevs) < len(group.functions)]
    return f"/dev/vfio/devices has no node for {listing(bare)}" if bare else None


def _unclaimed_on_vfio(node: NodeFacts, claimed: int | None) -> str | None:
    """The kubelet names a claim's devices as the driver does, not by address, so only their number tells."""
    on_vfio = [gpu.address for gpu in node.selected.gpus if gpu.on_vfio]
    if claimed is None or len(on_vfio) <= claimed:
        return None
    return f"{len(on_vfio)} GPU(s) are on vfio ({listing(on_vfio)}), and claims account for {claimed}"
