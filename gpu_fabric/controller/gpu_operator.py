"""Fabric Manager's settings as the GPU Operator's driver environment. Pure: the caller applies the patches."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from gpu_fabric.fabric import config
from gpu_fabric.manifests.common import Object
from gpu_fabric.outcome import Outcome
from gpu_fabric.spec import names
from gpu_fabric.spec.pool import PoolSpec

__all__ = ["ANNOTATION", "Patch", "Plan", "plan"]

# On the operator's object: the pools that we edit it for, and the entries that ours replaced.
ANNOTATION = f"{names.GROUP}/driver-environment"
_FORMAT_VERSION = 1
_OWNER_LABEL = "nvidia.com/gpu-operator.driver.owner"
_DEPLOY_LABEL = "nvidia.com/gpu.deploy.driver"
_DEFAULT_MODE = {"name": f"NVFM_CONFIG_{config.MODE}", "value": "0"}
_OWN_DRIVER = "give the pool an NVIDIADriver of its own, with the pool's nodeSelector"

_Labels = Mapping[str, str]


@dataclass(frozen=True)
class Patch:
    """A JSON merge patch, guarded by the object's resourceVersion.

    The operator then replaces the driver pods of `nodes`, and each new pod takes every GPU off vfio. So send it only
    while none of those nodes offers a GPU or runs a GPU workload. `pools` wait for it, departed ones included.
    """

    api_version: str
    kind: str
    name: str
    body: Object
    nodes: tuple[str, ...]
    pools: tuple[str, ...]


@dataclass(frozen=True)
class Plan:
    patches: list[Patch] = field(default_factory=list)
    problems: dict[str, Outcome] = field(default_factory=dict)


def plan(objects: Sequence[Object], pools: Iterable[PoolSpec], nodes: Mapping[str, _Labels]) -> Plan:
    """What to change in the live ClusterPolicy and NVIDIADriver `objects`, given every node's labels by name.

    A pool that is being deleted is left out of `pools`; its entries are then taken back.
    """
    result = Plan()
    source_of = {name: _driver_for(labels, objects) for name, labels in nodes.items()}
    users: dict[str, list[PoolSpec]] = {_title(each): [] for each in objects}
    for pool in pools:
        if pool.fabric_manager is None or pool.fabric_manager.driver_source != "gpu-operator":
            continue
        titles = {source_of[name] for name, labels in nodes.items() if _selects(pool.node_selector, labels)}
        for title in titles or {_driver_for(pool.node_selector, objects)}:
            if title is not None:
                users[title].append(pool)
                continue
            message = "no ClusterPolicy or NVIDIADriver deploys a driver to its nodes; add one, or change driver.source"
            result.problems[pool.name] = Outcome("failed", "OperatorDriverNotFound", message)
    for each in objects:
        title = _title(each)
        served = {name: labels for name, labels in nodes.items() if source_of[name] == title and _has_pod(labels)}
        _plan_object(each, users[title], served, result)
    return result


def _plan_object(target: Object, pools: list[PoolSpec], served: Mapping[str, _Labels], result: Plan) -> None:
    def refuse(reason: str, message: str) -> None:
        result.problems.update({pool.name: Outcome("failed", reason, f"{_title(target)} {message}") for pool in pools})

    record = _record(target)
    if record is None:
        return refuse("OperatorRecordUnreadable", f"has an annotation {ANNOTATION} that we cannot read; remove it")
    configs = [pool.fabric_manager.config for pool in pools if pool.fabric_manager]
    pool_names = sorted(pool.name for pool in pools)
    if any(each != configs[0] for each in configs):
        return refuse("OperatorDriverShared", f"serves pools that differ ({', '.join(pool_names)}); {_OWN_DRIVER}")

    live: list[Object] = _driver_spec(target).get("env") or []
    theirs = _replace(live, record["replaced"])
    by_name = {entry["name"]: entry for entry in theirs}
    ours: dict[str, Object | None] = {
        entry["name"]: entry
        for entry in (config.as_environment(configs[0]) if configs else ())
        if entry != _DEFAULT_MODE or entry["name"] in by_name  # restating the default is not worth a restart
    }
    wanted = _replace(live, record["replaced"] | ours)
    replaced = {name: by_name.get(name) for name in ours}
    new_record = {"version": _FORMAT_VERSION, "pools": pool_names if ours else [], "replaced": replaced}
    if wanted == live and new_record == record:
        return None
    outsiders = [name for name, labels in served.items() if not any(_selects(p.node_selector, labels) for p in pools)]
    if ours and wanted != live and outsiders:
        return refuse(
            "OperatorDriverShared", f"also serves nodes outside the pool, such as {min(outsiders)}; {_OWN_DRIVER}"
        )

    if not ours and any(names.POOL_LABEL not in labels for labels in served.values()):
        wanted = live  # nobody drains those nodes, so their drivers must not restart: only our claim goes

    metadata = {
        "resourceVersion": target["metadata"].get("resourceVersion"),
        "annotations": {ANNOTATION: json.dumps(new_record, sort_keys=True) if ours else None},
    }
    env = {"env": wanted or None}
    body = {"metadata": metadata, "spec": {"driver": env} if target["kind"] == "ClusterPolicy" else env}
    restarted = tuple(sorted(served)) if wanted != live else ()
    waiting = tuple(sorted({*pool_names, *record["pools"]}))
    result.patches.append(
        Patch(target["apiVersion"], target["kind"], target["metadata"]["name"], body, restarted, waiting)
    )
    return None


def _replace(env: list[Object], entries: Mapping[str, Object | None]) -> list[Object]:
    """`env` with each named entry changed in place, appended, or for None removed."""
    present = {entry["name"] for entry in env}
    changed = [entries.get(entry["name"], entry) for entry in env]
    changed += [entry for name, entry in entries.items() if name not in present]
    return [entry for entry in changed if entry is not None]


def _record(target: Object) -> Object | None:
    text = (target["metadata"].get("annotations") or {}).get(ANNOTATION)
    if text is None:
        return {"version": _FORMAT_VERSION, "pools": [], "replaced": {}}
    try:
        record: Object = json.loads(text)
        well_formed = all(entry is None or entry["name"] == name for name, entry in record["replaced"].items())
        well_formed = well_formed and all(isinstance(name, str) for name in record["pools"])
        return record if record["version"] == _FORMAT_VERSION and well_formed else None
    except (ValueError, KeyError, TypeError, AttributeError):
        return None


def _driver_for(labels: _Labels, objects: Sequence[Object]) -> str | None:
    """The object whose driver pod runs on a node with these labels."""
    for each in objects:
        spec = _driver_spec(each)
        if each["kind"] == "ClusterPolicy" and not spec.get("useNvidiaDriverCRD"):
            return _title(each) if spec.get("enabled", True) else None
    drivers = [each for each in objects if each["kind"] == "NVIDIADriver"]
    owners = [each for each in drivers if each["metadata"]["name"] == labels.get(_OWNER_LABEL)]
    matching = [each for each in drivers if _selects(_driver_spec(each).get("nodeSelector") or {}, labels)]
    matching.sort(key=lambda each: not _driver_spec(each).get("nodeSelector"))  # one with no selector is the fallback
    return next(map(_title, owners + matching), None)


def _driver_spec(target: Object) -> Object:
    spec: Object = target.get("spec") or {}
    return spec.get("driver") or {} if target["kind"] == "ClusterPolicy" else spec


def _has_pod(labels: _Labels) -> bool:
    return labels.get(_DEPLOY_LABEL) == "true"


def _selects(selector: _Labels, labels: _Labels) -> bool:
    return selector.items() <= labels.items()


def _title(target: Object) -> str:
    return f"{target['kind']} {target['metadata']['name']}"


def environment_for(labels: _Labels, objects: Sequence[Object]) -> list[Object] | None:
    """The environment that the operator's driver pod gets on a node with these labels. None where it has no pod."""
    title = _driver_for(labels, objects)
    return next((_driver_spec(each).get("env") or [] for each in objects if _title(each) == title), None)
