"""A cluster's objects in parts, for tools that apply many at once and know nothing of their order."""

from collections.abc import Iterable

from gpu_fabric.manifests.cluster import LAST_STAGE, stage
from gpu_fabric.manifests.common import Object
from gpu_fabric.spec import names

PARTS = ("crds", "installation", "pools")
# Argo CD applies the waves upwards and deletes them downwards, and waits for each.
_WAVE = "argocd.argoproj.io/sync-wave"


def parts(objects: Iterable[Object]) -> dict[str, list[Object]]:
    """The objects by part. Deleting `pools` lasts until every node is released, and the other parts do that work."""
    found: dict[str, list[Object]] = {part: [] for part in PARTS}
    for obj in sorted(objects, key=stage):
        is_crd = obj["kind"] == "CustomResourceDefinition"
        is_quota = obj["metadata"]["labels"][names.COMPONENT_LABEL] == "quota"  # it needs a namespace that is not ours
        part = "crds" if is_crd else "pools" if is_quota or stage(obj) == LAST_STAGE else "installation"
        wave = {_WAVE: str(LAST_STAGE if is_quota else stage(obj))}
        metadata = obj["metadata"] | {"annotations": obj["metadata"].get("annotations", {}) | wave}
        found[part].append(obj | {"metadata": metadata})
    return found
