"""The labels, taints and annotations that the controller keeps on a Node."""

from gpu_fabric.api.gpu_node import Intent
from gpu_fabric.api.reasons import Reason
from gpu_fabric.api.views.base import Labels
from gpu_fabric.api.views.node import NodeView, Taint
from gpu_fabric.controller.integrations.gpu_operator import operands, plugin, takeover
from gpu_fabric.controller.integrations.gpu_operator.operands import Changes
from gpu_fabric.controller.planning.node_state import PUBLISHER_COMPONENTS, NodeState
from gpu_fabric.controller.resolved import ResolvedPool
from gpu_fabric.controller.snapshot import Snapshot
from gpu_fabric.controller.writes import Write, patch
from gpu_fabric.kube.api import Object
from gpu_fabric.plan.publishers import RunBy
from gpu_fabric.spec import names
from gpu_fabric.spec.resources import NVIDIA_GPU


def update(
    state: NodeState,
    pool: ResolvedPool,
    intent: Intent,
    snapshot: Snapshot,
    *,
    ready: bool,
    opt_out_for: ResolvedPool | None,
    hand_over: bool = False,
) -> list[Write]:
    """The patch that a Node needs while its GpuNode has `pool` and `intent`.

    The GPU Operator's labels are left as they are, unless `opt_out_for` gives the pool to set them for. With
    `hand_over`, our pod of NVIDIA's device plugin makes way for the operator's.
    """
    phase = state.phase if intent == state.intent else None
    driver, publisher = state.placed_driver, state.placed_publisher
    is_here = any(pod.daemon_set == pool.publisher_daemon_set for pod in state.pods_of(*PUBLISHER_COMPONENTS))
    theirs = operands.operator_publishes(state.node, pool, snapshot)
    if publisher is None and is_here and not theirs and state.report.phase not in ("Idle", "Released"):
        publisher = pool.publisher_daemon_set  # someone else took the label off, and its workloads need it to end
    if intent == "Serve":
        driver = pool.driver_daemon_set
        alone = all(pod.daemon_set == pool.publisher_daemon_set for pod in state.pods_of(*PUBLISHER_COMPONENTS))
        if theirs:
            publisher = None if hand_over else publisher
        elif state.has_share and phase:
            offered = state.report.share is not None and state.report.share.offered
            publisher = pool.publisher_daemon_set if offered and alone else None
        elif phase == "Ready" and alone and (publisher or not _awaits_operators_plugin(state, pool, snapshot)):
            publisher = pool.publisher_daemon_set
    elif phase in ("Idle", "Released"):
        publisher = None
        driver = None if phase == "Released" else driver
    labels: Changes = {
        names.AGENT_LABEL: "true",
        names.POOL_LABEL: pool.spec.name,
        names.DRIVER_LABEL: driver,
        names.PUBLISHER_LABEL: publisher,
    }
    # Until it is ready, an agent must be able to take back the resources of the pool that it had before.
    earlier = "" if ready else state.node.annotations.get(names.RESOURCES_ANNOTATION, "")
    resources = pool.custom_resource_names.union(filter(None, earlier.split(",")))
    annotations: Changes = {names.RESOURCES_ANNOTATION: ",".join(sorted(resources)) or None}
    if opt_out_for:
        paused = _paused_operands(state, opt_out_for, intent, snapshot, hand_over=hand_over)
        changes, remembered = takeover.opt_out(state.node, opt_out_for, snapshot, paused)
        annotations[names.OPERATOR_LABELS_ANNOTATION] = remembered
        labels |= changes
    has_turn = state.changing or intent != state.intent
    # Only our own publishers stop granting when they are told to. Any other takes a taint.
    stops_granting = intent != "Observe" and all(each.publisher.run_by is RunBy.AGENT for each in pool.plan.groups)
    draining = (intent != "Serve" and has_turn and not stops_granting) or state.has_dead_driver_root
    # The operator's plugin does not tolerate the startup taint, and the node is not ready without it.
    lift_startup = ready or state.serves_in_part or (theirs and intent == "Serve" and phase == "Ready")
    return _patch(state.node, labels, annotations, draining=draining, lift_startup=lift_startup)


def _awaits_operators_plugin(state: NodeState, pool: ResolvedPool, snapshot: Snapshot) -> bool:
    return operands.deploys_nvidias_plugin(pool) and plugin.is_running(state.node, snapshot)


def _paused_operands(
    state: NodeState, pool: ResolvedPool, intent: Intent, snapshot: Snapshot, *, hand_over: bool
) -> set[str]:
    """The labels of the GPU Operator's pods that may not run just now, even if the pool keeps them."""
    node = state.node
    if intent != "Serve":
        driver_leaves = intent == "Release" and state.placed_driver is not None
        return takeover.paused_while_idle(node, pool, snapshot, driver_leaves=driver_leaves)
    paused: set[str] = set()
    # Until the kubelet has dropped our plugin's GPUs, they would pass for those of the operator's.
    has_made_way = hand_over and node.allocatable.get(NVIDIA_GPU, "0") == "0"
    if state.has_publisher or (plugin.is_withheld(node, pool, snapshot) and not has_made_way):
        paused.add(operands.PLUGIN)
    # The vGPU device manager would rearrange the devices of running VMs. A node without a driver has none.
    if state.report.reason not in (Reason.WAITING_FOR_DRIVER.value, Reason.DRIVER_TIMEOUT.value):
        paused |= operands.VGPU & operands.remembered(node).keys()
    return paused


def hold(state: NodeState) -> list[Write]:
    """The patch that keeps a node's driver, and new pods away, while it waits to be let go."""
    return _patch(state.node, {names.DRIVER_LABEL: state.placed_driver}, {}, draining=True, lift_startup=False)


def remove(node: NodeView, snapshot: Snapshot, *, released: bool) -> list[Write]:
    """The patch that leaves the Node as we found it. Resources that no agent took back stay listed for a later one."""
    changes, _ = takeover.opt_out(node, None, snapshot)
    left = None if released else ",".join(sorted(node.custom_resources)) or None
    annotations = {names.RESOURCES_ANNOTATION: left, names.OPERATOR_LABELS_ANNOTATION: None}
    return _patch(node, dict.fromkeys(names.NODE_LABELS) | changes, annotations, draining=False, lift_startup=True)


def _patch(node: NodeView, labels: Changes, annotations: Changes, *, draining: bool, lift_startup: bool) -> list[Write]:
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


def _differing(desired: Changes, present: Labels) -> Changes:
    return {key: value for key, value in desired.items() if present.get(key) != value}
