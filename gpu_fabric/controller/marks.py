"""The labels, taints and annotations that the controller keeps on a Node."""

from gpu_fabric.controller import takeover
from gpu_fabric.controller.footprint import Footprint
from gpu_fabric.controller.node_state import PUBLISHERS, NodeState, daemon_set_of
from gpu_fabric.controller.snapshot import Snapshot, Write, annotations_of, patch
from gpu_fabric.kube.api import Object
from gpu_fabric.spec import names

_OUR_OWN_OR_NONE = ("device-plugin", "none")


def mark(
    state: NodeState, pool: Footprint, intent: str, snapshot: Snapshot, *, ready: bool, opt_out_for: Footprint | None
) -> list[Write]:
    """The Node's marks while its GpuNode has `pool` and `intent`. Only `opt_out_for` changes the operator's."""
    phase = state.phase if intent == state.intent else None
    driver, publisher = state.labels.get(names.DRIVER_LABEL), state.labels.get(names.PUBLISHER_LABEL)
    if intent == "Serve":
        driver = pool.driver_daemon_set
        alone = all(daemon_set_of(pod) == pool.publisher_daemon_set for pod in state.pods_of(*PUBLISHERS))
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
    # An agent must still be able to take back the resources of the pool that it had before.
    resources = set(filter(None, pool.resources.split(",")))
    if not ready:
        resources |= set(filter(None, annotations_of(state.node).get(names.RESOURCES_ANNOTATION, "").split(",")))
    foreign = sorted(name for name in resources if not name.startswith(f"{names.GROUP}/"))
    annotations: takeover.Changes = {names.RESOURCES_ANNOTATION: ",".join(foreign) or None}
    if opt_out_for:
        changes, annotations[names.OPERATOR_LABELS_ANNOTATION] = takeover.opt_out(state.node, opt_out_for, snapshot)
        labels |= changes
    admitted = state.changing or intent != state.intent
    draining = intent != "Serve" and admitted and (intent == "Observe" or pool.publisher not in _OUR_OWN_OR_NONE)
    return _patch(state.node, labels, annotations, draining=draining, lift_startup=ready)


def unmark(node: Object, snapshot: Snapshot) -> list[Write]:
    """Leave the Node as we found it."""
    changes, _ = takeover.opt_out(node, None, snapshot)
    annotations = dict.fromkeys((names.RESOURCES_ANNOTATION, names.OPERATOR_LABELS_ANNOTATION))
    return _patch(node, dict.fromkeys(names.NODE_LABELS) | changes, annotations, draining=False, lift_startup=True)


def _patch(
    node: Object, labels: takeover.Changes, annotations: takeover.Changes, *, draining: bool, lift_startup: bool
) -> list[Write]:
    metadata: Object = {}
    for section, wanted in (("labels", labels), ("annotations", annotations)):
        present = node["metadata"].get(section, {})
        if differing := {key: value for key, value in wanted.items() if present.get(key) != value}:
            metadata[section] = differing
    before = node["spec"].get("taints", [])
    dropped = {*([] if draining else [names.DRAINING_TAINT]), *([names.STARTUP_TAINT] if lift_startup else [])}
    taints = [taint for taint in before if taint["key"] not in dropped]
    if draining and all(taint["key"] != names.DRAINING_TAINT for taint in taints):
        taints.append({"key": names.DRAINING_TAINT, "effect": "NoSchedule"})
    if taints != before:  # a list is replaced whole, so nobody may have changed it meanwhile
        metadata["resourceVersion"] = node["metadata"]["resourceVersion"]
        return [patch(node, {"metadata": metadata, "spec": {"taints": taints or None}})]
    return [patch(node, {"metadata": metadata})] if metadata else []
