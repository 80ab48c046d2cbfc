"""Packing across nodes. Left alone, the scheduler spreads VMs, and each small one spoils a board for large ones."""

from gpu_fabric.formats.plain_data import items_at, merge_patched
from gpu_fabric.manifests.common import Object
from gpu_fabric.spec import names

GPUS_LABEL = f"{names.GROUP}/gpus"

_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
# The scheduler adds up the weights of the pods on a node, so a node scores by how many of its GPUs are taken.
_WEIGHT_BY_SIZES = {12: ["1"], 25: ["2", "3"], 50: ["4", "5", "6", "7"]}


def labels(gpus: int) -> dict[str, str]:
    """For a pod that others should join."""
    return {GPUS_LABEL: str(gpus)}


def affinity(own: Object | None = None) -> Object:
    """For a pod that prefers the fullest node that can take it, whichever tenants are there. `own` terms are kept."""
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
    preferred = [*items_at(own, "podAffinity", _PREFERRED), *terms]
    return dict(merge_patched(own or {}, {"podAffinity": {_PREFERRED: preferred}}))
