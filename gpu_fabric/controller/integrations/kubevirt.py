"""Our share of the KubeVirt resource.

Its lists are atomic, so the API server cannot tell whose an item is. We read, merge and write back, and note on the
object itself, in the same write, what we added.
"""

import copy
from collections.abc import Iterator
from typing import Any

from gpu_fabric.api.reasons import Reason
from gpu_fabric.api.status import Note
from gpu_fabric.api.views.base import at, list_at
from gpu_fabric.api.views.kubevirt import (
    ADDED_ANNOTATION,
    FEATURE_GATES,
    PCI_HOST_DEVICES,
    Additions,
    HostDevice,
    KubeVirtView,
)
from gpu_fabric.kube.api import Object
from gpu_fabric.manifests import kubevirt
from gpu_fabric.plan.publishers import RunBy
from gpu_fabric.plan.resolve import resolve
from gpu_fabric.spec.pool import PoolSpec

# The fields that we may have to create. Deepest first, which is the order in which emptied ones can go.
_FIELDS = (FEATURE_GATES, PCI_HOST_DEVICES, FEATURE_GATES[:3], PCI_HOST_DEVICES[:3], FEATURE_GATES[:2])


def merge_patch(live: KubeVirtView, pools: list[PoolSpec]) -> Object | None:
    """The merge patch that brings `live` in line with `pools`, or None if there is nothing to do.

    It fails with a conflict if the object has changed since it was read. With no pools, it undoes what we added.
    """
    added = live.additions()
    if added is None:
        return None
    before = {"spec": live.spec}
    # KubeVirt refuses a feature gate that is in both of its lists, and the administrator's word stands.
    their_gates = {*_without(list_at(before, *FEATURE_GATES), added.feature_gates), *live.disabled_feature_gates}
    their_devices = _without(list_at(before, *PCI_HOST_DEVICES), added.pci_host_devices)
    their_names = {HostDevice.of(entry).resource_name for entry in their_devices}
    gates = [gate for gate in kubevirt.feature_gates(pools) if gate not in their_gates]
    devices = [
        each for each in kubevirt.pci_host_devices(pools) if HostDevice.of(each).resource_name not in their_names
    ]

    after = copy.deepcopy(before)
    _merge(after, FEATURE_GATES, added.feature_gates, gates)
    _merge(after, PCI_HOST_DEVICES, added.pci_host_devices, devices)
    # An empty permittedHostDevices forbids every device, where an absent one forbids none.
    created = [path for path in _FIELDS if ".".join(path) in added.created or at(before, *path) is None]
    for path in created:
        if at(after, *path) in ([], {}):
            del at(after, *path[:-1])[path[-1]]
    remaining = [".".join(path) for path in created if at(after, *path) is not None]
    annotation = Additions(gates, devices, remaining).to_text() if gates or devices else None
    change = _difference(before, after)
    if not change and annotation == live.annotations.get(ADDED_ANNOTATION):
        return None
    metadata = {"resourceVersion": live.resource_version, "annotations": {ADDED_ANNOTATION: annotation}}
    return {"metadata": metadata, **change}


def warnings(live: KubeVirtView, pool: PoolSpec) -> list[Note]:
    """What in the KubeVirt resource stands in the pool's way and is not ours to change, each with its fix."""
    return [Note(reason, f"KubeVirt {live.qualified_name} {advice}") for reason, advice in _obstacles(live, pool)]


def _obstacles(live: KubeVirtView, pool: PoolSpec) -> Iterator[tuple[Reason, str]]:
    if pool.workload == "kubevirt" and live.additions() is None:
        advice = f"was last changed by a newer gpu-fabric; upgrade, or remove {ADDED_ANNOTATION}"
        yield Reason.KUBE_VIRT_LEFT_ALONE, advice
    for gate in kubevirt.feature_gates([pool]):
        if gate in live.disabled_feature_gates:
            advice = f"has {gate} in disabledFeatureGates, but this pool needs it; take it off that list"
            yield Reason.GATE_DISABLED, advice
    group = resolve(pool).primary
    gates = list_at({"spec": live.spec}, *FEATURE_GATES)
    if kubevirt.grace_ids(group) and (missing := [gate for gate in kubevirt.GRACE_GATES if gate not in gates]):
        advice = (
            f"lacks the feature gates {', '.join(missing)}, which VMs on Grace GPUs need, with KubeVirt 1.9 or later; "
            "add them, but IOMMUFD only if every VM's node has /dev/iommu and the launcher has libvirt 12.2"
        )
        yield Reason.GRACE_GATES_MISSING, advice
    if "IOMMUFD" in gates and group.workload == "kubevirt" and group.dra:
        advice = (
            "has the feature gate IOMMUFD, and this pool's claims grant IOMMU groups but no iommufd devices; "
            "turn it off, or publish with the device plugin"
        )
        yield Reason.IOMMUFD_WITH_DRA, advice
    if group.binder == "none" or group.publisher.run_by is RunBy.USER:
        return
    for name, selector, external in live.pci_host_devices:
        selects_ours = selector in group.devices.ids if group.devices.ids else selector.startswith("10de:")
        if not external and (selects_ours or name in group.resources.all()):
            advice = (
                f"has its own device plugin offer {selector} as {name}, a second publisher on any of this pool's "
                "nodes with such a device; remove that entry, or give it externalResourceProvider: true"
            )
            yield Reason.SECOND_PUBLISHER, advice


def _merge(obj: Object, path: tuple[str, ...], added: list[Any], desired: list[Any]) -> None:
    """Replace the items that we `added` to the list at `path` with the `desired` ones, and keep its order."""
    present = list_at(obj, *path)
    kept = _without(present, _without(added, desired))
    merged = kept + _without(desired, kept)
    if merged != present:
        for key in path[:-1]:
            obj = obj.setdefault(key, {})
        obj[path[-1]] = merged


def _without(items: list[Any], dropped: list[Any]) -> list[Any]:
    """`items` less one occurrence of each, so that an administrator's copy of an item of ours stays."""
    rest = items[::-1]
    for item in dropped:
        if item in rest:
            rest.remove(item)
    return rest[::-1]


def _difference(old: Object, new: Object) -> Object:
    """The JSON merge patch from `old` to `new`."""
    patch: Object = dict.fromkeys(old.keys() - new.keys())
    for key, value in new.items():
        if value != old.get(key):
            nested = isinstance(value, dict) and isinstance(old.get(key), dict)
            patch[key] = _difference(old[key], value) if nested else value
    return patch
