"""The faults that a user can rehearse on a simulated node, by name."""

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from gpu_fabric.host import HostError
from gpu_fabric.lab.hardware import SimulatedHost
from gpu_fabric.lab.nvidia import SimulatedNvidia

_Action = Callable[[SimulatedHost, str], None]  # the address is "" if none was given


class Fault(NamedTuple):
    summary: str
    device: Literal["required", "optional", "none"]
    cause: _Action
    mend: _Action | str  # or why there is nothing to mend


def _mend_gpu(host: SimulatedHost, address: str) -> None:
    host.mend(address)
    if host.layout.nvswitches:
        SimulatedNvidia(host).mend_fabric(address)


def _bridge_error(host: SimulatedHost, address: str) -> None:
    host.count_fatal_error(host.layout.bridge_of(address) or address)


def _fabric(host: SimulatedHost, *, running: bool = True) -> SimulatedNvidia:
    nvidia = SimulatedNvidia(host)
    if not host.layout.nvswitches:
        raise HostError(f"The simulated {host.machine} has no NVSwitch, and so no Fabric Manager. Use an HGX node.")
    if running and nvidia.mode() is None:
        raise HostError("Fabric Manager does not run on this node. Deploy a pool in mode shared-nvswitch first.")
    return nvidia


def _lose_partitions(host: SimulatedHost, address: str) -> None:
    nvidia = _fabric(host)
    members = nvidia.partitions()
    lost = [partition for partition in nvidia.active() if not address or address in members[partition]]
    if not lost:
        raise HostError(f"No active partition{f' has {address}' if address else ''}. Start a VM on this node first.")
    for partition in lost:
        nvidia.deactivate_partition(partition)


_COUNTED = "The kernel never lowers that count. The GPU returns by itself once the count stays still."
FAULTS: Mapping[str, Fault] = {
    "unreachable": Fault("The GPU reads as all ones", "required", SimulatedHost.make_unreachable, _mend_gpu),
    "off-bus": Fault("The GPU leaves the PCI bus", "required", SimulatedHost.remove_from_bus, _mend_gpu),
    "fatal-error": Fault("The GPU sends a fatal PCIe error", "required", SimulatedHost.count_fatal_error, _COUNTED),
    "bridge-error": Fault("The bridge above the GPU has a fatal PCIe error", "required", _bridge_error, _COUNTED),
    "narrow-link": Fault("The GPU's link drops to 4 lanes", "required", SimulatedHost.narrow_link, _mend_gpu),
    "reserved-region": Fault(
        "The firmware reserves a one-to-one mapping for the GPU", "required", SimulatedHost.reserve_region, _mend_gpu
    ),
    "framebuffer": Fault(
        "The firmware's framebuffer lies in the GPU's memory", "required", SimulatedHost.claim_memory, _mend_gpu
    ),
    "activation-fails": Fault(
        "No partition with the GPU can be activated",
        "required",
        lambda host, address: _fabric(host).fail_activation(address),
        _mend_gpu,
    ),
    "not-in-fabric": Fault(
        "Fabric Manager restarts, and lists no partition with the GPU",
        "required",
        lambda host, address: _fabric(host).drop_from_fabric(address),
        _mend_gpu,
    ),
    "partition-lost": Fault(
        "Another client deactivates the GPU's partition, or every active one",
        "optional",
        _lose_partitions,
        "The agent activates a VM's partition again by itself.",
    ),
    "fm-crash": Fault(
        "Fabric Manager crashes",
        "none",
        lambda host, _: _fabric(host).crash_fabric_manager(),
        "The agent or the driver's pod starts Fabric Manager again by itself.",
    ),
    "fm-hang": Fault(
        "Fabric Manager stops answering",
        "none",
        lambda host, _: _fabric(host).hang_fabric_manager(),
        lambda host, _: _fabric(host, running=False).hang_fabric_manager(on=False),
    ),
}


def require_gpu(host: SimulatedHost, address: str) -> None:
    """Raises HostError unless the machine has a GPU or NVSwitch there, on the bus or not."""
    if address not in (device.address for device in (*host.layout.gpus, *host.layout.nvswitches)):
        raise HostError(f"The simulated {host.machine} has no GPU at {address}. Choose from {gpus_of(host)}.")


def gpus_of(host: SimulatedHost) -> str:
    return ", ".join(gpu.address for gpu in host.layout.gpus)
