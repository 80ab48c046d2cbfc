"""What KubeVirt's configuration must hold before a VM can have a pool's GPUs.

It follows from declarations alone. A node's status is no source, since a compromised agent could forge it.
"""

from collections.abc import Iterable

from gpu_fabric import hardware
from gpu_fabric.manifests.common import Object
from gpu_fabric.plan.node_plan import GpuGroup
from gpu_fabric.plan.publishers import OWN_DRA, Interface
from gpu_fabric.plan.resolve import resolve
from gpu_fabric.spec.pool import PoolSpec

__all__ = ["feature_gates", "pci_host_devices"]

# KubeVirt demands a selector. For a resource that someone else provides it reads that only to tell a Grace GPU.
_ANY_DEVICE = "10DE:FFFF"  # no device has it

# These are the administrator's to set: IOMMUFD stops every VM on a node or launcher image that is not ready for it.
GRACE_GATES = ("CPUManager", "GraceIOVirtualization", "IOMMUFD", "PCINUMAAwareTopology")


def feature_gates(pools: Iterable[PoolSpec]) -> list[str]:
    gates = set()
    for group in _kubevirt_groups(pools):
        offered = group.resources
        if offered.nvswitches or offered.audio:
            gates.add("HostDevices")
        if group.publisher.interface is Interface.DRA:
            gates.add("GPUsWithDRA")
        if group.publisher is OWN_DRA:  # for switches, audio functions and NICs
            gates.update(("HostDevices", "HostDevicesWithDRA"))
    return sorted(gates)


def pci_host_devices(pools: Iterable[PoolSpec]) -> list[Object]:
    """The entries of `permittedHostDevices.pciHostDevices`. GPUs that come by DRA need none."""
    entries: set[tuple[str, str]] = set()
    for group in _kubevirt_groups(pools):
        offered = group.resources
        # Of a resource's selectors KubeVirt's admission reads only the last, so no other may follow a Grace one.
        selectors = [pci_id.upper() for pci_id in grace_ids(group) or group.devices.ids or ()] or [_ANY_DEVICE]
        for name in filter(None, (offered.gpus, *offered.partitions.values())):
            entries.update((name, selector) for selector in selectors)
        entries.update((name, _ANY_DEVICE) for name in (offered.nvswitches, offered.audio) if name)
    return [
        {"pciVendorSelector": selector, "resourceName": name, "externalResourceProvider": True}
        for name, selector in sorted(entries)
    ]


def grace_ids(group: GpuGroup) -> list[str]:
    """The IDs by which KubeVirt is to know the group's GPUs as Grace's. It looks at no GPU that comes by DRA."""
    ids = group.devices.ids or ()
    applies = group.workload == "kubevirt" and group.resources.all() and hardware.all_on_grace(ids)
    return [pci_id for pci_id in ids if applies and pci_id in hardware.KUBEVIRT_GRACE_IDS]


def _kubevirt_groups(pools: Iterable[PoolSpec]) -> list[GpuGroup]:
    return [group for pool in pools for group in resolve(pool).groups if group.workload == "kubevirt"]
