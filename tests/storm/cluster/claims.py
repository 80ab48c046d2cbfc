"""What the scheduler makes of our DRA driver's slices: first fit, and no device in two claims."""

import collections

from gpu_fabric.kube import kinds
from gpu_fabric.spec import own_dra


def listed(server, node):
    """The attributes of each GPU in the node's slices, by address and in their order."""
    slices = (each["spec"] for each in server.all(kinds.RESOURCE_SLICE) if each["spec"]["nodeName"] == node)
    return {
        own_dra.address_of(device["name"]): device["attributes"]
        for spec in slices
        for device in spec["devices"]
        if device["attributes"][own_dra.TYPE]["string"] == "gpu"
    }


def first_fit(gpus, size, taken, *, partitioned):
    free = [address for address in gpus if address not in taken]
    if not partitioned:
        return free[:size] if len(free) >= size else None
    by_partition = collections.defaultdict(list)
    for address in free:
        if number := gpus[address].get(own_dra.partition(size)):
            by_partition[number["int"]].append(address)
    return next((members for members in by_partition.values() if len(members) == size), None)


def allocate(server, pod, node, addresses):
    """Make the pod's claim, and return it."""
    metadata = {"name": pod["metadata"]["name"], "namespace": pod["metadata"]["namespace"]}
    claim = server.create({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": metadata})
    results = [
        {"request": f"gpu{index}", "driver": own_dra.DRIVER, "pool": node, "device": own_dra.device_name(address)}
        for index, address in enumerate(addresses)
    ]
    pod["spec"]["resourceClaims"] = [{"name": "gpus", "resourceClaimName": metadata["name"]}]
    pod["spec"]["containers"][0]["resources"] = {"limits": {}, "claims": [{"name": "gpus"}]}
    status = {"allocation": {"devices": {"results": results}}, "reservedFor": [{"name": metadata["name"]}]}
    return server.replace(claim | {"status": status}, "status")
