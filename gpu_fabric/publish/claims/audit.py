"""Compares who holds GPUs with Fabric Manager's table, and words what differs. It changes nothing."""

from collections.abc import Collection, Sequence

from gpu_fabric.api.reasons import Reason
from gpu_fabric.fabric import Board, Partition, checks
from gpu_fabric.host import Host
from gpu_fabric.outcome import Fault
from gpu_fabric.pci import Holder, Inventory
from gpu_fabric.publish.claims.devices import VfioUsers
from gpu_fabric.publish.claims.record import CONTAINERS, Grant

_READ_THE_LOG = "Read /var/log/fabricmanager.log; the agent keeps testing it while its GPUs are idle"


def partition_of(table: Sequence[Partition], addresses: Collection[str]) -> Partition | None:
    """The partition of exactly these GPUs, also if the module map has lost one of them."""
    fitting = (p for p in table if len(p.modules) == len(addresses) and p.addresses)
    return next((partition for partition in fitting if set(addresses).issuperset(partition.addresses)), None)


def is_cut(board: Board, addresses: Collection[str]) -> bool:
    """Whether the partition of these GPUs is known not to be routed now."""
    if not board.is_driver_loaded():
        return True
    partition = partition_of(board.last_table(), addresses)
    return board.failure is None and not (partition and partition.active)


def link_lost(holder: str, grant: Grant, board: Board | None) -> str:
    """The warning for a grant whose VM has lost its links."""
    listed = ", ".join(grant.addresses)
    if grant.owner == CONTAINERS:
        advice = "Stop the containers that have these GPUs, and start them again"
    elif board is not None and is_cut(board, grant.addresses):
        advice = "It is still down. Stop the VM, and start it again once the node is ready"
    else:
        advice = "Restart the VM to get its links back"
    return f"{Reason.NVLINK_LOST}: {holder} lost NVLink when the partition of {listed} went down under it. {advice}."


def activation_fault(address: str) -> Fault:
    message = f"Fabric Manager cannot activate any partition with {address}. {_READ_THE_LOG}."
    return Fault(Reason.ACTIVATION_FAILED, message)


def activation_warning(gpus: Sequence[str]) -> str:
    """For a partition that fails though each of its parts works."""
    return (
        f"{Reason.ACTIVATION_FAILED}: Fabric Manager cannot activate the partition of {', '.join(gpus)}, so only "
        f"smaller ones of these GPUs are offered. {_READ_THE_LOG}."
    )


def unclaimed(partition: Partition) -> str:
    return (
        f"{Reason.PARTITION_UNCLAIMED}: partition {partition.id} ({', '.join(partition.addresses)}) is active, and "
        f"nothing holds its GPUs. Unless a pod is starting on it, run `gpu-fabric fabric deactivate {partition.id}` "
        "on the node."
    )


def of_grants(board: Board, users: VfioUsers, accounted: Collection[str]) -> list[str]:
    """Warnings about active partitions that have none of the `accounted` GPUs, and that no VM has open."""
    active = [p for p in board.last_table() if p.active and len(p.addresses) == len(p.modules)]
    idle = [p for p in active if set(p.addresses).isdisjoint(accounted) and not users.of_open(p.addresses)]
    return [] if board.failure else [unclaimed(partition) for partition in idle]


def stranded(board: Board, users: VfioUsers) -> list[Holder]:
    """The VMs that have a GPU open which is known to be in no routed partition."""
    is_loaded, table = board.is_driver_loaded(), board.last_table()
    if is_loaded and board.failure:
        return []
    routed = {address for partition in table if partition.active and is_loaded for address in partition.addresses}
    return users.of_open(sorted({address for partition in table for address in partition.addresses} - routed))


def stranded_warnings(holders: Sequence[Holder]) -> list[str]:
    by_name: dict[str, list[str]] = {}
    for holder in holders:
        by_name.setdefault(holder.pod or str(holder), []).append(holder.address)
    return [
        f"{Reason.NVLINK_LOST}: {name} has {', '.join(addresses)} open, in no active partition. Restart the VM."
        for name, addresses in sorted(by_name.items())
    ]


def of_dra_claims(host: Host, inventory: Inventory, board: Board, claimed: int) -> list[str]:
    """Warnings about partitions that NVIDIA's DRA driver has left active, while pods have `claimed` GPUs."""
    active = [partition for partition in board.last_table() if partition.active]
    # The kubelet names a claim's devices in the driver's own terms, so only their number can be compared.
    surplus = 0 if board.failure else sum(len(partition.modules) for partition in active) - claimed
    if surplus <= 0:
        return []
    busy = checks.users(host, inventory, ())
    idle = [p for p in active if len(p.addresses) == len(p.modules) <= surplus and busy.keys().isdisjoint(p.addresses)]
    if sum(len(partition.modules) for partition in idle) > surplus:  # some are claimed: first of all, those on vfio
        on_vfio = {gpu.address for gpu in inventory.gpus if gpu.on_vfio}
        idle = [partition for partition in idle if on_vfio.isdisjoint(partition.addresses)] or idle
    if sum(len(partition.modules) for partition in idle) <= surplus:
        return list(map(unclaimed, idle))
    return [
        f"{Reason.PARTITION_UNCLAIMED}: partitions {', '.join(str(partition.id) for partition in idle)} are active and "
        "idle, and the claims of this node's pods account for only some. Compare them with the ResourceClaims, and "
        "run `gpu-fabric fabric deactivate` on the node for the others.",
    ]
