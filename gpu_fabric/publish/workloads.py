"""Who uses a node's GPUs, through whichever publisher or none."""

from collections.abc import Collection, Iterable

from gpu_fabric.pci import Inventory
from gpu_fabric.publish.claims.ledger import holder_of
from gpu_fabric.publish.errors import KubeletError
from gpu_fabric.publish.kubelet import rivals
from gpu_fabric.publish.publisher import NodePublisher, Services


def find_workloads(
    services: Services, publishers: Iterable[NodePublisher], inventory: Inventory, addresses: Collection[str]
) -> list[str] | None:
    """The pods and processes that use these GPUs, or hold a grant. None while the kubelet cannot say.

    `publishers` are needed only if there are grants, to release those whose pods have ended.
    """
    services.users.update(inventory)
    try:
        pods = services.kubelet.pods()
    except KubeletError:
        return None
    for publisher in publishers if services.claims.grants() else ():
        publisher.follow(pods)
    if not pods.settled:
        return None
    found = {listed.pod for listed in pods.pods if rivals.uses(services.host, listed, addresses)}
    # Read after the pod list, so that a grant in flight is in one or the other.
    grants = services.claims.grants()
    found.update(map(holder_of, grants))
    granted = {address for grant in grants for address in grant.addresses}
    for holder in services.users.of(addresses):
        if not any(function.address in granted for function in inventory.group_of(holder.address)):
            found.add(holder.pod or str(holder))
    if not found:
        services.partitions.deactivate_released()  # an idle node has no active partition
    return sorted(found)
