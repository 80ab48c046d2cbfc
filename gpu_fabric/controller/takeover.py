"""Taking a node over from NVIDIA's GPU Operator, and handing it back, through the operator's own opt-out labels."""

import contextlib
import json
from collections.abc import Iterable, Mapping

from gpu_fabric.controller import gpu_operator
from gpu_fabric.controller.footprint import Footprint
from gpu_fabric.controller.snapshot import Snapshot, annotations_of
from gpu_fabric.kube.api import Object
from gpu_fabric.spec import names

_PREFIX = "nvidia.com/gpu.deploy."
_EVERY_OPERAND = f"{_PREFIX}operands"
_DRIVER_OPERANDS = {f"{_PREFIX}driver", f"{_PREFIX}container-toolkit"}
_GPU_CLUSTER_OPERANDS = {
    f"{_PREFIX}{x}" for x in ("driver", "dra-driver", "dra-validator", "dcgm-dra", "dcgm-exporter-dra")
}
# Watching containers' GPUs does no harm, but those daemons would keep a GPU from moving to vfio.
_MONITORING_OPERANDS = {
    f"{_PREFIX}{x}" for x in ("dcgm", "dcgm-exporter", "dcgm-dra", "dcgm-exporter-dra", "gpu-feature-discovery")
}
_OFF = ("false", "pre-installed")

Changes = dict[str, str | None]


def _kept(pool: Footprint) -> set[str]:
    kept = _DRIVER_OPERANDS if pool.keeps_operator_driver else set()
    if pool.spec.workload == "container":
        kept = kept | _MONITORING_OPERANDS | {f"{_PREFIX}container-toolkit"}
    return kept


def active_operands(labels: Mapping[str, str], pool: Footprint) -> set[str]:
    """The labels that place an operator's pod on the node which must not run beside this pool."""
    placed = {key for key, value in labels.items() if key.startswith(_PREFIX) and value not in _OFF}
    return placed - {_EVERY_OPERAND} - _kept(pool) if placed else placed


def remaining_pods(node: Object, pool: Footprint, snapshot: Snapshot) -> list[str]:
    """The operator's pods that have yet to leave. Its binder takes every GPU off vfio as it stops."""
    if not _remembered(node).keys() - {_EVERY_OPERAND}:
        return []
    return sorted(
        f"{pod['metadata']['namespace']}/{pod['metadata']['name']}"
        for pod in snapshot.every_pod_on(node["metadata"]["name"])
        if {key for key in pod["spec"].get("nodeSelector", ()) if key.startswith(_PREFIX)} - _kept(pool)
    )


def outdated_driver_pods(node: Object, snapshot: Snapshot) -> list[str]:
    """The operator's driver pods that predate Fabric Manager's settings. Their successors will unbind every GPU."""
    objects = [*snapshot.cluster_policies.values(), *snapshot.nvidia_drivers.values()]
    wanted = gpu_operator.environment_for(node["metadata"].get("labels", {}), objects)
    if wanted is None:
        return []
    return [
        f"{pod['metadata']['namespace']}/{pod['metadata']['name']}"
        for pod in snapshot.every_pod_on(node["metadata"]["name"])
        if f"{_PREFIX}driver" in pod["spec"].get("nodeSelector", ())
        and _fabric_settings(e for each in pod["spec"]["containers"] for e in each.get("env", ()))
        != _fabric_settings(wanted)
    ]


def _fabric_settings(environment: Iterable[Object]) -> dict[str, object]:
    return {entry["name"]: entry.get("value", "") for entry in environment if entry["name"].startswith("NVFM_CONFIG_")}


def opt_out(node: Object, pool: Footprint | None, snapshot: Snapshot) -> tuple[Changes, str | None]:
    """The label changes for `pool`, or for handing the node back, and the annotation that remembers how to undo them.

    Only labels that are present are switched off, since the operator removes those outside the node's set.
    """
    labels: Mapping[str, str] = node["metadata"].get("labels", {})
    before = _remembered(node)
    off: set[str] = set()
    if pool is not None:
        kept = _kept(pool)
        off = (active_operands(labels, pool) | (before.keys() & labels.keys())) - kept - {_EVERY_OPERAND}
        if not kept:
            off.add(_EVERY_OPERAND)  # also keeps away an operator that is installed later
        if snapshot.gpu_clusters:  # which does not heed that label
            off |= _GPU_CLUSTER_OPERANDS - kept
        off |= before.keys() - kept - {_EVERY_OPERAND}
    changes: Changes = {key: value for key, value in before.items() if key not in off and labels.get(key) == "false"}
    removed_by_operator = set() if snapshot.gpu_clusters else before.keys() - labels.keys() - {_EVERY_OPERAND}
    changes |= {key: "false" for key in off - removed_by_operator if labels.get(key) not in _OFF}
    remembered = {key: before[key] if key in before else labels.get(key) for key in sorted(off)}
    return changes, json.dumps(remembered) if remembered else None


def _remembered(node: Object) -> Changes:
    with contextlib.suppress(ValueError, AttributeError):
        stored = json.loads(annotations_of(node).get(names.OPERATOR_LABELS_ANNOTATION, "{}"))
        return {k: v for k, v in stored.items() if k.startswith(_PREFIX) and isinstance(v, str | None)}
    return {}
