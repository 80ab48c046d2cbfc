"""Fabric Manager's settings as the environment of the GPU Operator's driver pods."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from gpu_fabric.api.reasons import Reason
from gpu_fabric.api.status import Note
from gpu_fabric.api.views.base import Labels, selects
from gpu_fabric.api.views.gpu_operator import EDITS_ANNOTATION, EnvEntry, EnvironmentEdits, OperatorDriverView
from gpu_fabric.fabric import config
from gpu_fabric.kube.api import Object
from gpu_fabric.spec import names
from gpu_fabric.spec.pool import PoolSpec

_OWNER_LABEL = "nvidia.com/gpu-operator.driver.owner"
_DEPLOY_LABEL = "nvidia.com/gpu.deploy.driver"
_DEFAULT_MODE = (f"NVFM_CONFIG_{config.MODE}", "0")
_OWN_DRIVER = "give the pool an NVIDIADriver of its own, with the pool's nodeSelector"


@dataclass(frozen=True)
class EnvironmentPatch:
    """A JSON merge patch, guarded by the object's resourceVersion.

    The operator then replaces the driver pods of `nodes`, and each new pod takes every GPU off vfio. So send it only
    while none of those nodes offers a GPU or runs a GPU workload. `pools` wait for it, departed ones included.
    """

    target: OperatorDriverView
    body: Object
    nodes: tuple[str, ...]
    pools: tuple[str, ...]


@dataclass(frozen=True)
class EnvironmentPlan:
    patches: list[EnvironmentPatch] = field(default_factory=list)
    errors: dict[str, Note] = field(default_factory=dict)  # by pool


def uses_operator(pool: PoolSpec) -> bool:
    return pool.fabric_manager is not None and pool.fabric_manager.driver_source == "gpu-operator"


def plan(
    drivers: Sequence[OperatorDriverView], pools: Iterable[PoolSpec], nodes: Mapping[str, Labels]
) -> EnvironmentPlan:
    """What to change in the operator's objects, given every node's labels by name.

    A pool that is being deleted is left out of `pools`; its entries are then taken back.
    """
    result = EnvironmentPlan()
    source_of = {name: _title_for(labels, drivers) for name, labels in nodes.items()}
    users: dict[str, list[PoolSpec]] = {each.title: [] for each in drivers}
    for pool in filter(uses_operator, pools):
        titles = {source_of[name] for name, labels in nodes.items() if selects(pool.node_selector, labels)}
        for title in titles or {_title_for(pool.node_selector, drivers)}:
            if title is not None:
                users[title].append(pool)
                continue
            message = "no ClusterPolicy or NVIDIADriver deploys a driver to its nodes; add one, or change driver.source"
            result.errors[pool.name] = Note(Reason.OPERATOR_DRIVER_NOT_FOUND, message)
    for each in drivers:
        served = {
            name: labels
            for name, labels in nodes.items()
            if source_of[name] == each.title and labels.get(_DEPLOY_LABEL) == "true"
        }
        planned = _patch(each, users[each.title], served)
        if isinstance(planned, Note):
            result.errors.update({pool.name: planned for pool in users[each.title]})
        elif planned:
            result.patches.append(planned)
    return result


def driver_for(labels: Labels, drivers: Sequence[OperatorDriverView]) -> OperatorDriverView | None:
    """The object whose driver pod runs on a node with these labels."""
    for each in drivers:
        if each.kind == "ClusterPolicy" and not each.defers_to_nvidia_drivers:
            return each if each.enabled else None
    candidates = [each for each in drivers if each.kind == "NVIDIADriver"]
    owners = [each for each in candidates if each.name == labels.get(_OWNER_LABEL)]
    matching = [each for each in candidates if selects(each.node_selector, labels)]
    matching.sort(key=lambda each: not each.node_selector)  # one with no selector is the fallback
    return next(iter(owners + matching), None)


def _title_for(labels: Labels, drivers: Sequence[OperatorDriverView]) -> str | None:
    driver = driver_for(labels, drivers)
    return driver.title if driver else None


def _patch(
    target: OperatorDriverView, pools: list[PoolSpec], served: Mapping[str, Labels]
) -> EnvironmentPatch | Note | None:
    """The patch that one object needs, if any, or why it cannot serve these pools."""
    edits = target.edits()
    if edits is None:
        message = f"{target.title} has an annotation {EDITS_ANNOTATION} that we cannot read; remove it"
        return Note(Reason.OPERATOR_RECORD_UNREADABLE, message)
    configs = [pool.fabric_manager.config for pool in pools if pool.fabric_manager]
    pool_names = sorted(pool.name for pool in pools)
    if any(each != configs[0] for each in configs):
        message = f"{target.title} serves pools that differ ({', '.join(pool_names)}); {_OWN_DRIVER}"
        return Note(Reason.OPERATOR_DRIVER_SHARED, message)

    live = list(target.environment)
    theirs = {entry.name: entry for entry in _replace(live, edits.replaced)}
    ours = {
        entry.name: entry
        for entry in map(EnvEntry.of, config.as_environment(configs[0]) if configs else ())
        # Restating the default is not worth a restart.
        if (entry.name, entry.value) != _DEFAULT_MODE or entry.name in theirs
    }
    desired = _replace(live, {**edits.replaced, **ours})
    new_edits = EnvironmentEdits(pool_names if ours else [], {name: theirs.get(name) for name in ours})
    if desired == live and new_edits == edits:
        return None
    outsiders = [name for name, labels in served.items() if not any(selects(p.node_selector, labels) for p in pools)]
    if ours and desired != live and outsiders:
        message = f"{target.title} also serves nodes outside the pool, such as {min(outsiders)}; {_OWN_DRIVER}"
        return Note(Reason.OPERATOR_DRIVER_SHARED, message)

    if not ours and any(names.POOL_LABEL not in labels for labels in served.values()):
        desired = live  # nobody drains those nodes, so their drivers must not restart: only our annotation goes

    annotations = {EDITS_ANNOTATION: new_edits.to_text() if ours else None}
    env = {"env": [entry.data for entry in desired] or None}
    body = {
        "metadata": {"resourceVersion": target.resource_version or None, "annotations": annotations},
        "spec": {"driver": env} if target.kind == "ClusterPolicy" else env,
    }
    restarted = tuple(sorted(served)) if desired != live else ()
    return EnvironmentPatch(target, body, restarted, tuple(sorted({*pool_names, *edits.pools})))


def _replace(env: list[EnvEntry], entries: Mapping[str, EnvEntry | None]) -> list[EnvEntry]:
    """`env` with each named entry changed in place, appended, or for None removed."""
    present = {entry.name for entry in env}
    changed = [entries.get(entry.name, entry) for entry in env]
    changed += [entry for name, entry in entries.items() if name not in present]
    return [entry for entry in changed if entry is not None]
