"""Taking a node over from NVIDIA's GPU Operator, and handing it back, through the operator's own opt-out labels."""

import json
from collections.abc import Set

from gpu_fabric.api.views.base import Labels
from gpu_fabric.api.views.node import NodeView
from gpu_fabric.controller.integrations.gpu_operator import environment, operands
from gpu_fabric.controller.integrations.gpu_operator.operands import EVERY, OFF, PREFIX, Changes
from gpu_fabric.controller.resolved import ResolvedPool
from gpu_fabric.controller.snapshot import Snapshot


def active_operands(node: NodeView, pool: ResolvedPool, snapshot: Snapshot) -> set[str]:
    """The labels that place an operator's pod on the node which must not run beside this pool."""
    placed = _placed(node)
    return placed - operands.kept(node, pool, snapshot) if placed else placed


def _placed(node: NodeView) -> set[str]:
    return {key for key, value in node.labels.items() if key.startswith(PREFIX) and value not in OFF} - {EVERY}


def remaining_pods(node: NodeView, pool: ResolvedPool, snapshot: Snapshot) -> list[str]:
    """The operator's pods that have yet to leave. Its binder takes every GPU off vfio as it stops."""
    switched_off = operands.remembered(node).keys() - {EVERY}
    if not switched_off:
        return []
    staying = operands.kept(node, pool, snapshot) - switched_off
    return sorted(
        pod.qualified_name
        for pod in snapshot.every_pod_on(node.name)
        if {key for key in pod.node_selector if key.startswith(PREFIX)} - staying
    )


def paused_while_idle(node: NodeView, pool: ResolvedPool, snapshot: Snapshot, *, driver_leaves: bool) -> set[str]:
    """The labels that stay off until an idle node serves again, even if the pool keeps their operands.

    Those operands must start anew after a driver, which they hold, or the validator, whose files they need.
    """
    leaving = active_operands(node, pool, snapshot)
    restart = driver_leaves or not leaving.isdisjoint((operands.DRIVER, operands.VALIDATOR))
    return {*operands.remembered(node), *(_placed(node) - {operands.DRIVER} if restart else ())}


def outdated_driver_pods(node: NodeView, snapshot: Snapshot) -> list[str]:
    """The operator's driver pods that predate Fabric Manager's settings. Their successors will unbind every GPU."""
    driver = environment.driver_for(node.labels, snapshot.operator_drivers)
    if driver is None:
        return []
    desired = _fabric_settings({entry.name: entry.value for entry in driver.environment})
    return [
        pod.qualified_name
        for pod in snapshot.every_pod_on(node.name)
        if operands.DRIVER in pod.node_selector and _fabric_settings(pod.environment) != desired
    ]


def _fabric_settings(variables: Labels) -> Labels:
    return {name: value for name, value in variables.items() if name.startswith("NVFM_CONFIG_")}


def opt_out(
    node: NodeView, pool: ResolvedPool | None, snapshot: Snapshot, paused: Set[str] = frozenset()
) -> tuple[Changes, str | None]:
    """The label changes for `pool`, or for handing the node back, and the annotation that remembers how to undo them.

    Only labels that are present are switched off, since the operator removes those outside the node's set.
    """
    labels = node.labels
    before = operands.remembered(node)
    off: set[str] = set()
    if pool is not None:
        kept = operands.kept(node, pool, snapshot)
        present = _placed(node) | before.keys()
        off = (present - kept - {EVERY}) | (present & paused)
        if not kept:
            off.add(EVERY)  # also keeps away an operator that is installed later
        if snapshot.gpu_clusters:  # a GPUCluster does not heed that label
            off |= operands.OF_GPU_CLUSTER - kept
    changes: Changes = {key: value for key, value in before.items() if key not in off and labels.get(key) == "false"}
    removed_by_operator = set() if snapshot.gpu_clusters else before.keys() - labels.keys() - {EVERY}
    changes |= {key: "false" for key in off - removed_by_operator if labels.get(key) not in OFF}
    remembered = {key: before[key] if key in before else labels.get(key) for key in sorted(off)}
    return changes, json.dumps(remembered) if remembered else None
