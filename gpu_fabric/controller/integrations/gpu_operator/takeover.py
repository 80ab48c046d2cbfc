"""Taking a node over from NVIDIA's GPU Operator, and handing it back, through the operator's own opt-out labels."""

import contextlib
import json

from gpu_fabric.api.views.base import Labels
from gpu_fabric.api.views.node import NodeView
from gpu_fabric.controller.integrations.gpu_operator import environment
from gpu_fabric.controller.resolved import ResolvedPool
from gpu_fabric.controller.snapshot import Snapshot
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


def keeps_driver(pool: ResolvedPool) -> bool:
    """Whether the operator's driver pod may stay: the GPUs start out on NVIDIA's driver, and we deploy none."""
    return pool.plan.primary.binder != "agent" and pool.driver_daemon_set is None


def _kept(pool: ResolvedPool) -> set[str]:
    """The labels of the operands that stay."""
    kept = _DRIVER_OPERANDS if keeps_driver(pool) else set()
    if pool.plan.primary.workload == "container":
        kept = kept | _MONITORING_OPERANDS | {f"{_PREFIX}container-toolkit"}
    return kept


def active_operands(labels: Labels, pool: ResolvedPool) -> set[str]:
    """The labels that place an operator's pod on the node which must not run beside this pool."""
    placed = {key for key, value in labels.items() if key.startswith(_PREFIX) and value not in _OFF}
    return placed - {_EVERY_OPERAND} - _kept(pool) if placed else placed


def remaining_pods(node: NodeView, pool: ResolvedPool, snapshot: Snapshot) -> list[str]:
    """The operator's pods that have yet to leave. Its binder takes every GPU off vfio as it stops."""
    if not _remembered(node).keys() - {_EVERY_OPERAND}:
        return []
    return sorted(
        pod.qualified_name
        for pod in snapshot.every_pod_on(node.name)
        if {key for key in pod.node_selector if key.startswith(_PREFIX)} - _kept(pool)
    )


def outdated_driver_pods(node: NodeView, snapshot: Snapshot) -> list[str]:
    """The operator's driver pods that predate Fabric Manager's settings. Their successors will unbind every GPU."""
    driver = environment.driver_for(node.labels, snapshot.operator_drivers)
    if driver is None:
        return []
    desired = _fabric_settings({entry.name: entry.value for entry in driver.environment})
    return [
        pod.qualified_name
        for pod in snapshot.every_pod_on(node.name)
        if f"{_PREFIX}driver" in pod.node_selector and _fabric_settings(pod.environment) != desired
    ]


def _fabric_settings(variables: Labels) -> Labels:
    return {name: value for name, value in variables.items() if name.startswith("NVFM_CONFIG_")}


def opt_out(node: NodeView, pool: ResolvedPool | None, snapshot: Snapshot) -> tuple[Changes, str | None]:
    """The label changes for `pool`, or for handing the node back, and the annotation that remembers how to undo them.

    Only labels that are present are switched off, since the operator removes those outside the node's set.
    """
    labels = node.labels
    before = _remembered(node)
    off: set[str] = set()
    if pool is not None:
        kept = _kept(pool)
        off = (active_operands(labels, pool) | (before.keys() & labels.keys())) - kept - {_EVERY_OPERAND}
        if not kept:
            off.add(_EVERY_OPERAND)  # also keeps away an operator that is installed later
        if snapshot.gpu_clusters:  # a GPUCluster does not heed that label
            off |= _GPU_CLUSTER_OPERANDS - kept
        off |= before.keys() - kept - {_EVERY_OPERAND}
    changes: Changes = {key: value for key, value in before.items() if key not in off and labels.get(key) == "false"}
    removed_by_operator = set() if snapshot.gpu_clusters else before.keys() - labels.keys() - {_EVERY_OPERAND}
    changes |= {key: "false" for key in off - removed_by_operator if labels.get(key) not in _OFF}
    remembered = {key: before[key] if key in before else labels.get(key) for key in sorted(off)}
    return changes, json.dumps(remembered) if remembered else None


def _remembered(node: NodeView) -> Changes:
    with contextlib.suppress(ValueError, AttributeError):
        stored = json.loads(node.annotations.get(names.OPERATOR_LABELS_ANNOTATION, "{}"))
        return {k: v for k, v in stored.items() if k.startswith(_PREFIX) and isinstance(v, str | None)}
    return {}
