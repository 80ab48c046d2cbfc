"""`gpu_fabric.controller.kubevirt`, which takes the KubeVirt resource as plain data."""

from gpu_fabric.api.views.kubevirt import ADDED_ANNOTATION, KubeVirtView
from gpu_fabric.controller.integrations import kubevirt
from gpu_fabric.kube.api import Object
from gpu_fabric.spec.pool import PoolSpec

__all__ = ["ADDED_ANNOTATION", "kubevirt_patch", "kubevirt_warnings"]


def kubevirt_patch(live: Object, pools: list[PoolSpec]) -> Object | None:
    """The merge patch that brings `live` in line with `pools`, or None if there is nothing to do."""
    return kubevirt.merge_patch(KubeVirtView.of(live), pools)


def kubevirt_warnings(live: Object, pool: PoolSpec) -> list[str]:
    """What in the KubeVirt resource stands in the pool's way and is not ours to change, each with its fix."""
    return [str(each) for each in kubevirt.warnings(KubeVirtView.of(live), pool)]
