"""Finalizers: they keep a destroy from pulling a driver, or the controller itself, from under a node."""

from collections.abc import Mapping

from gpu_fabric.api.reasons import Reason
from gpu_fabric.api.views.base import View
from gpu_fabric.api.views.pool import ATTACHMENT_KEYS, DeclarationView, GpuPoolView
from gpu_fabric.controller.planning.node_state import NodeState
from gpu_fabric.controller.planning.pools import Pool, applies
from gpu_fabric.controller.snapshot import Snapshot
from gpu_fabric.controller.writes import Write, event, patch
from gpu_fabric.spec import names
from gpu_fabric.text import listing

_WAITS_FOR_ANNOTATION = f"{names.GROUP}/waits-for"


def for_declaration(
    declaration: DeclarationView, pools: Mapping[str, Pool], states: list[NodeState], *, tidy: bool
) -> list[Write]:
    """The finalizer of a pool or attachment. `tidy` says that nothing of ours is left in other projects' objects."""
    keep = not declaration.deleting or not tidy or _in_use(declaration, pools, states)
    return set_finalizers(declaration, [names.FINALIZER] if keep else [])


def for_installation(installation: View, snapshot: Snapshot, *, tidy: bool) -> list[Write]:
    """One finalizer for each pool, so that even a destroy that times out names the pools that it waited for."""
    pools = sorted({*snapshot.pools, *(attachment.pool_name for attachment in snapshot.attachments)})
    needed = not installation.deleting or pools or snapshot.gpu_nodes or not tidy
    desired = [names.FINALIZER, *(names.POOL_FINALIZER_PREFIX + pool for pool in pools)] if needed else []
    writes = set_finalizers(installation, desired)
    if installation.deleting and pools:
        message = f"waiting for pools that other stacks declare: {listing(pools, 20)}; destroy those stacks first"
        if installation.annotations.get(_WAITS_FOR_ANNOTATION) != message:
            writes.append(event(installation, Reason.POOLS_REMAIN, message, snapshot.now))
            writes.append(patch(installation, {"metadata": {"annotations": {_WAITS_FOR_ANNOTATION: message}}}))
    return writes


def _in_use(declaration: DeclarationView, pools: Mapping[str, Pool], states: list[NodeState]) -> bool:
    name = declaration.pool_name
    if isinstance(declaration, GpuPoolView):
        return any(name in (state.pool_name, state.node.labels.get(names.POOL_LABEL)) for state in states)
    pool = pools.get(name)
    if pool and any(each.kind == declaration.kind and applies(each, pool.view) for each in pool.attachments):
        return False  # it was declared twice, and the other object takes over
    if pool and not pool.deleting:
        if any((each.kind, each.name) == (declaration.kind, declaration.name) for each in pool.view.expects):
            return False  # it is still declared, and the pool is frozen until it can be made again
        # Its nodes have their settings, and its DaemonSet has a finalizer of its own, so an update need not wait.
        dropped_inline = declaration.kind == "FabricManagerPolicy" and declaration.inline
        # A mismatch freezes the nodes until the next update, which cannot start before this deletion has ended.
        if dropped_inline or pool.mismatch:
            return False
    key = ATTACHMENT_KEYS[declaration.kind]
    return any(state.gpu_node and state.pool_name == name and key in state.gpu_node.pool for state in states)


def set_finalizers(target: View, desired: list[str]) -> list[Write]:
    ours = (names.FINALIZER, names.POOL_FINALIZER_PREFIX)
    after = [name for name in target.finalizers if not name.startswith(ours) or name in desired]
    if not target.deleting:  # none can be added after that
        after += [name for name in desired if name not in target.finalizers]
    if tuple(after) == target.finalizers:
        return []
    return [patch(target, {"metadata": {"finalizers": after, "resourceVersion": target.resource_version}})]
