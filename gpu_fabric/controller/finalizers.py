"""Finalizers: they keep a destroy from pulling a driver, or the controller itself, from under a node."""

from collections.abc import Mapping

from gpu_fabric.controller.node_state import PUBLISHERS, NodeState, daemon_set_of
from gpu_fabric.controller.pools import Pool, applies
from gpu_fabric.controller.snapshot import Snapshot, Write, annotations_of, delete, is_deleting, patch, write
from gpu_fabric.kube import events
from gpu_fabric.kube.api import Object
from gpu_fabric.spec import names
from gpu_fabric.text import listing


def for_wanted(obj: Object, pools: Mapping[str, Pool], states: list[NodeState], *, tidy: bool) -> list[Write]:
    """`tidy` says that nothing of ours is left to take out of other people's objects."""
    keep = not is_deleting(obj) or not tidy or _in_use(obj, pools, states)
    return _set(obj, [names.FINALIZER] if keep else [])


def for_installation(installation: Object, snapshot: Snapshot, *, tidy: bool) -> list[Write]:
    """One finalizer for each pool, so that even a destroy that times out names the pools that it waited for."""
    companions = (*snapshot.policies.values(), *snapshot.dra_drivers.values())
    pools = sorted({*snapshot.pools, *(obj["spec"]["pool"] for obj in companions)})
    needed = not is_deleting(installation) or pools or snapshot.gpu_nodes or not tidy
    wanted = [names.FINALIZER, *(names.POOL_FINALIZER_PREFIX + pool for pool in pools)] if needed else []
    writes = _set(installation, wanted)
    if is_deleting(installation) and pools:
        message = f"waiting for pools that other stacks declare: {listing(pools, 20)}; destroy those stacks first"
        told = f"{names.GROUP}/waits-for"
        if installation["metadata"].get("annotations", {}).get(told) != message:
            event = events.event(installation, "PoolsRemain", message, names.CONTROLLER)
            writes += [write("create", event), patch(installation, {"metadata": {"annotations": {told: message}}})]
    return writes


def for_daemon_sets(snapshot: Snapshot, states: list[NodeState]) -> list[list[Write]]:
    """An update can drop a driver or publisher while a node still waits for its VMs, so each outlives its last pod.

    Kubernetes no longer tends a DaemonSet that is being deleted, so its pods are deleted here as their labels go.
    """
    used, writes = set(), []
    for state in states:
        placed = {state.labels.get(names.DRIVER_LABEL), state.labels.get(names.PUBLISHER_LABEL)}
        used |= placed
        for pod in state.pods_of("driver", *PUBLISHERS) if state.reachable else ():
            name = daemon_set_of(pod)
            used.add(name)
            if name not in placed and not is_deleting(pod) and is_deleting(snapshot.daemon_sets.get(name, pod)):
                writes.append([delete(pod)])
    return writes + [_set(obj, [names.FINALIZER] * (name in used)) for name, obj in snapshot.daemon_sets.items()]


def _in_use(obj: Object, pools: Mapping[str, Pool], states: list[NodeState]) -> bool:
    if obj["kind"] == "GpuPool":
        name = obj["metadata"]["name"]
        return any(name in (state.pool_name, state.labels.get(names.POOL_LABEL)) for state in states)
    name = obj["spec"]["pool"]
    pool = pools.get(name)
    if pool and any(each["kind"] == obj["kind"] and applies(each, pool.obj) for each in pool.companions):
        return False  # the other half of a double declaration takes over
    if pool and not pool.deleting:
        # Its nodes have their settings, and its DaemonSet has a finalizer of its own, so an update need not wait.
        dropped_inline = obj["kind"] == "FabricManagerPolicy" and names.INLINE_ANNOTATION in annotations_of(obj)
        if dropped_inline or pool.mismatch:  # a mismatch is mended only by an update after this deletion
            return False
    key = "fabricManager" if obj["kind"] == "FabricManagerPolicy" else "dra"
    return any(state.gpu_node and state.pool_name == name and key in state.gpu_node["spec"]["pool"] for state in states)


def _set(obj: Object, wanted: list[str]) -> list[Write]:
    before = obj["metadata"].get("finalizers", [])
    ours = (names.FINALIZER, names.POOL_FINALIZER_PREFIX)
    after = [name for name in before if not name.startswith(ours) or name in wanted]
    if not is_deleting(obj):  # none can be added after that
        after += [name for name in wanted if name not in before]
    if after == before:
        return []
    return [patch(obj, {"metadata": {"finalizers": after, "resourceVersion": obj["metadata"]["resourceVersion"]}})]
