"""Packing across nodes. Left alone, the scheduler spreads VMs, and each small one spoils a board for large ones."""

from gpu_fabric.manifests.common import Object
from gpu_fabric.spec import names

GPUS_LABEL = f"{names.GROUP}/gpus"

# The scheduler adds up the weights of the pods on a node, so a node scores by how many of its GPUs are taken.
_WEIGHT_BY_SIZES = {12: ["1"], 25: ["2", "3"], 50: ["4", "5", "6", "7"]}


def labels(gpus: int) -> dict[str, str]:
    """For a pod that others should join."""
    return {GPUS_LABEL: str(gpus)}


def affinity() -> Object:
    """For a pod that prefers the fullest node that can take it, whichever tenants are there."""
    terms = [
        {
            "weight": weight,
            "podAffinityTerm": {
                "topologyKey": "kubernetes.io/hostname",
                "namespaceSelector": {},
                "labelSelector": {"matchExpressions": [{"key": GPUS_LABEL, "operator": "In", "values": sizes}]},
            },
        }
        for weight, sizes in _WEIGHT_BY_SIZES.items()
    ]
    return {"podAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": terms}}
