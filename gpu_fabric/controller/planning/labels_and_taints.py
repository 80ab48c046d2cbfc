"""The labels, taints and annotations that the controller keeps on a Node."""

from gpu_fabric.api.gpu_node import Intent
from gpu_fabric.api.views.base import Labels
from gpu_fabric.api.views.node import NodeView, Taint
from gpu_fabric.controller.integrations.gpu_operator import takeover
from gpu_fabric.controller.planning.node_state import PUBLISHER_COMPONENTS, NodeState
from gpu_fabric.controller.resolved import ResolvedPool
from gpu_fabric.controller.snapshot import Snapshot
from gpu_fabric.controller.writes import Write, patch
from gpu_fabric.kube.api import Object
from gpu_fabric.plan.publishers import RunBy
from gpu_fabric.spec import names


def update(
    state: NodeState,
    pool: ResolvedPool,
    intent: Intent,
    snapshot: Snapshot,
    *,
    ready: bool,
    opt_out_for: ResolvedPool | None,
) -> list[Write]:
    """The patch that a Node needs while its GpuNode has `pool` and `intent`.

    The GPU Operator's labels are left as they are, unless `opt_out_for` gives the pool to set them for.
    """
    phase = state.phase if intent == state.intent else None
    driver, publisher = state.placed_driver, state.placed_publisher
    is_here = any(pod.daemon_set == pool.publisher_daemon_set for pod in state.pods_of(*PUBLISHER_COMPONENTS))
    if publisher is None and is_here and state.report.phase not in ("Idle", "Released"):
        publisher = pool.publisher_daemon_set  # someone else took the label off, and its workloads need it to end
    if intent == "Serve":
        driver = pool.driver_daemon_set
        alone = all(pod.daemon_set == pool.publisher_daemon_set for pod in state.pods_of(*PUBLISHER_COMPONENTS))
        if phase == "Ready" and alone:
            publisher = pool.publisher_daemon_set
    elif phase in ("Idle", "Released"):
        publisher = None
        driver = None if phase == "Released" else driver
    labels: takeover.Changes = {
        names.AGENT_LABEL: "true",
        names.POOL_LABEL: pool.spec.name,
        names.DRIVER_LABEL: driver,
        names.PUBLISHER_LABEL: publisher,
    }
    # Until it is ready, an agent must be able to take back the resources of the pool that it had before.
    earlier = "" if ready else state.node.annotations.get(names.RESOURCES_ANNOTATION, "")
    resources = pool.custom_resource_names.union(filter(None, earlier.split(",")))
    annotations: takeover.Changes = {names.RESOURCES_ANNOTATION: ",".join(sorted(resources)) or None}
    if opt_out_for:
        changes, annotations[names.OPERATOR_LABELS_ANNOTATION] = takeover.opt_out(state.node, opt_out_for, snapshot)
        labels |= changes
    has_turn = state.changing or intent != state.intent
    # Only our own device plugin stops granting when it is told to. Any other publisher takes a taint.
    stops_granting = intent != "Observe" and pool.publisher.run_by is RunBy.AGENT
    draining = intent != "Serve" and has_turn and not stops_granting
    return _patch(state.node, labels, annotations, draining=draining, lift_startup=ready or state.serves_in_part)


def hold(state: NodeState) -> list[Write]:
    """The patch that keeps a node's driver, and new pods away, while it waits to be let go."""
    return _patch(state.node, {names.DRIVER_LABEL: state.placed_driver}, {}, draining=True, lift_startup=False)


def remove(node: NodeView, snapshot: Snapshot, *, released: bool) -> list[Write]:
    """The patch that leaves the Node as we found it. Resources that no agent took back stay listed for a later one."""
    changes, _ = takeover.opt_out(node, None, snapshot)
    left = None if released else ",".join(sorted(node.custom_resources)) or None
    annotations = {names.RESOURCES_ANNOTATION: left, names.OPERATOR_LABELS_ANNOTATION: None}
    return _patch(node, dict.fromkeys(names.NODE_LABELS) | changes, annotations, draining=False, lift_startup=True)


def _patch(
    node: NodeView, labels: takeover.Changes, annotations: takeover.Changes, *, draining: bool, lift_startup: bool
) -> list[Write]:
    sections = {"labels": _differing(labels, node.labels), "annotations": _differing(annotations, node.annotations)}
    metadata: Object = {section: changes for section, changes in sections.items() if changes}
    dropped = {*([] if draining else [names.DRAINING_TAINT]), *([names.STARTUP_TAINT] if lift_startup else [])}
    taints = [taint for taint in node.taints if taint.key not in dropped]
    if draining and all(taint.key != names.DRAINING_TAINT for taint in taints):
        taints.append(Taint(names.DRAINING_TAINT, "NoSchedule"))
    if tuple(taints) != node.taints:  # a list is replaced whole, so nobody may have changed it meanwhile
        metadata["resourceVersion"] = node.resource_version
        return [patch(node, {"metadata": metadata, "spec": {"taints": [each.to_data() for each in taints] or None}})]
    return [patch(node, {"metadata": metadata})] if metadata else []


def _differing(desired: takeover.Changes, present: Labels) -> takeover.Changes:
    return {key: value for key, value in desired.items() if present.get(key) != value}
