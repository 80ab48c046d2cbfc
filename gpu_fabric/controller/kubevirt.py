"""Our share of the KubeVirt resource.

Its lists are atomic, so the API server cannot tell whose an item is. We read, merge and write back, and note on the
object itself, in the same write, what we added.
"""

import copy
import json
from collections.abc import Iterator
from typing import Any

from gpu_fabric.manifests import kubevirt
from gpu_fabric.manifests.common import Object
from gpu_fabric.spec import names, resources, roles
from gpu_fabric.spec.pool import PoolSpec

__all__ = ["ADDED_ANNOTATION", "kubevirt_patch", "kubevirt_warnings"]

ADDED_ANNOTATION = f"{names.GROUP}/added"
_FORMAT_VERSION = 1

_Path = tuple[str, ...]
_GATES = ("spec", "configuration", "developerConfiguration", "featureGates")
_DISABLED_GATES = ("spec", "configuration", "developerConfiguration", "disabledFeatureGates")
_DEVICES = ("spec", "configuration", "permittedHostDevices", "pciHostDevices")
# Deepest first, which is the order in which emptied fields can go.
_FIELDS = (_GATES, _DEVICES, _GATES[:3], _DEVICES[:3], _GATES[:2])


def kubevirt_patch(live: Object, pools: list[PoolSpec]) -> Object | None:
    """The merge patch that brings `live` in line with `pools`, or None if there is nothing to do.

    It fails with a conflict if the object has changed since it was read. With no pools, it undoes what we added.
    """
    record = _record(live)
    if record is None:
        return None
    their_gates, their_devices = _theirs(live, record, _GATES), _theirs(live, record, _DEVICES)
    # KubeVirt refuses a gate that is in both of its lists, and the administrator's word stands.
    settled_gates = {*their_gates, *(_at(live, _DISABLED_GATES) or ())}
    settled_names = {entry.get("resourceName") for entry in their_devices}
    ours: dict[_Path, list[Any]] = {
        _GATES: [gate for gate in kubevirt.feature_gates(pools) if gate not in settled_gates],
        _DEVICES: [entry for entry in kubevirt.pci_host_devices(pools) if entry["resourceName"] not in settled_names],
    }
    wanted: Object = {"spec": copy.deepcopy(live.get("spec") or {})}
    for path, items in ours.items():
        present = _at(live, path) or []
        outdated = _without(record[path[-1]], items)
        kept = _without(present, outdated)
        merged = kept + _without(items, kept)
        if merged != present:
            _put(wanted, path, merged)
    # An empty permittedHostDevices forbids every device, where an absent one forbids none.
    created = [path for path in _FIELDS if ".".join(path) in record["created"] or _at(live, path) is None]
    for path in created:
        if _at(wanted, path) in ([], {}):
            del _at(wanted, path[:-1])[path[-1]]
    note = None
    if any(ours.values()):
        added = {path[-1]: items for path, items in ours.items()}
        fields = [".".join(path) for path in created if _at(wanted, path) is not None]
        note = json.dumps({"version": _FORMAT_VERSION, **added, "created": fields}, separators=(",", ":"))
    change = _difference(live.get("spec") or {}, wanted["spec"])
    if not change and note == _annotation(live):
        return None
    metadata = {"resourceVersion": live["metadata"]["resourceVersion"], "annotations": {ADDED_ANNOTATION: note}}
    return {"metadata": metadata, **({"spec": change} if change else {})}


def kubevirt_warnings(live: Object, pool: PoolSpec) -> list[str]:
    """What in the KubeVirt resource stands in the pool's way and is not ours to change, each with its fix."""
    where = f"KubeVirt {live['metadata'].get('namespace')}/{live['metadata'].get('name')}"
    return [f"{reason}: {where} {advice}" for reason, advice in _obstacles(live, pool)]


def _obstacles(live: Object, pool: PoolSpec) -> Iterator[tuple[str, str]]:
    if pool.workload == "kubevirt" and _record(live) is None:
        yield "KubeVirtLeftAlone", f"was last changed by a newer gpu-fabric; upgrade, or remove {ADDED_ANNOTATION}"
    for gate in kubevirt.feature_gates([pool]):
        if gate in (_at(live, _DISABLED_GATES) or ()):
            yield "GateDisabled", f"has {gate} in disabledFeatureGates, but this pool needs it; take it off that list"
    if roles.binder(pool) == "none" or roles.publisher(pool) == "none":
        return
    own_names = resources.resources(pool).all()
    for entry in _at(live, _DEVICES) or ():
        selector, name = str(entry.get("pciVendorSelector", "")).lower(), entry.get("resourceName")
        selects_ours = selector in pool.devices.ids if pool.devices.ids else selector.startswith("10de:")
        if not entry.get("externalResourceProvider") and (selects_ours or name in own_names):
            yield (
                "SecondPublisher",
                (
                    f"has its own device plugin offer {selector} as {name}, a second publisher on any of this pool's "
                    "nodes with such a device; remove that entry, or give it externalResourceProvider: true"
                ),
            )


def _annotation(live: Object) -> str | None:
    note: str | None = _at(live, ("metadata", "annotations", ADDED_ANNOTATION))
    return note


def _record(live: Object) -> Object | None:
    """What we added. A damaged note claims nothing, and one of a later format gives None."""
    try:
        note = dict(json.loads(_annotation(live) or "{}"))
    except (TypeError, ValueError):
        note = {}
    if isinstance(note.get("version"), int) and note["version"] > _FORMAT_VERSION:
        return None
    return {key: note[key] if isinstance(note.get(key), list) else [] for key in (_GATES[-1], _DEVICES[-1], "created")}


def _theirs(live: Object, record: Object, path: _Path) -> list[Any]:
    return _without(_at(live, path) or [], record[path[-1]])


def _without(items: list[Any], unwanted: list[Any]) -> list[Any]:
    """Drops one occurrence of each, so that an administrator's copy of an item of ours stays."""
    rest = items[::-1]
    for item in unwanted:
        if item in rest:
            rest.remove(item)
    return rest[::-1]


def _at(obj: Any, path: _Path) -> Any:
    for key in path:
        obj = (obj or {}).get(key)
    return obj


def _put(obj: Object, path: _Path, value: object) -> None:
    for key in path[:-1]:
        obj = obj.setdefault(key, {})
    obj[path[-1]] = value


def _difference(old: Object, new: Object) -> Object:
    """The JSON merge patch from `old` to `new`."""
    patch: Object = dict.fromkeys(old.keys() - new.keys())
    for key, value in new.items():
        if value != old.get(key):
            nested = isinstance(value, dict) and isinstance(old.get(key), dict)
            patch[key] = _difference(old[key], value) if nested else value
    return patch
