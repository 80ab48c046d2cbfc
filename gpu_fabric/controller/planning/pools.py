"""Pools, assembled from their GpuPool and its attachments: a FabricManagerPolicy and a DraDriver."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from gpu_fabric.api.reasons import Reason
from gpu_fabric.api.status import Note
from gpu_fabric.api.views.pods import DaemonSetView
from gpu_fabric.api.views.pool import ATTACHMENT_KEYS, DeclarationView, GpuPoolView
from gpu_fabric.controller.planning.faults import Faults
from gpu_fabric.controller.resolved import ResolvedPool, resolve_declared
from gpu_fabric.controller.snapshot import Snapshot
from gpu_fabric.kube.api import Object
from gpu_fabric.manifests.publishers import dra_mismatch
from gpu_fabric.manifests.publishers.own_dra import own_dra_mismatch
from gpu_fabric.plan.publishers import OWN_DRA, Interface
from gpu_fabric.spec import SpecError, names, resources
from gpu_fabric.text import listing

_RESTORE = "`pulumi up --refresh` restores it"


@dataclass
class Pool:
    """One pool, as far as this pass has worked it out."""

    view: GpuPoolView
    attachments: list[DeclarationView]
    declaration: Object = field(default_factory=dict)
    resolved: ResolvedPool | None = None
    errors: list[Note] = field(default_factory=list)
    awaited: str = ""  # an object of the same update that has not arrived
    way_out: str = ""  # if it is not on its way
    mismatch: str = ""  # how its DRA driver's DaemonSet is out of date
    warnings: list[Note] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.view.name

    @property
    def deleting(self) -> bool:
        return self.view.deleting

    @property
    def declarations(self) -> list[DeclarationView]:
        """Its GpuPool, and the attachments that count."""
        return [self.view, *(attachment for attachment in self.attachments if applies(attachment, self.view))]

    @property
    def daemon_sets(self) -> set[str]:
        """The DaemonSets that were declared with it."""
        return {each.name for one in self.declarations for each in one.expects if each.kind == "DaemonSet"}

    @property
    def frozen(self) -> bool:
        """Whether it keeps its nodes just as they are."""
        return bool(self.errors or self.awaited or self.mismatch)


def assemble(snapshot: Snapshot, faults: Faults) -> dict[str, Pool]:
    """Every pool by name, oldest first."""
    attachments = defaultdict(list)
    for attachment in snapshot.attachments:
        attachments[attachment.pool_name].append(attachment)
    by_age = sorted(snapshot.pools.values(), key=lambda view: (view.created, view.name))
    pools = {view.name: Pool(view, attachments[view.name]) for view in by_age}
    for pool in pools.values():
        if snapshot.missing_kinds:
            message = f"the CRD of {listing(snapshot.missing_kinds)} has been deleted; {_RESTORE}"
            pool.errors.append(Note(Reason.CRD_MISSING, message))
        if fault := faults.attempt(f"pool {pool.name}", _resolve, pool, snapshot):
            pool.errors.append(fault)
    specs = [pool.resolved.spec for pool in pools.values() if pool.resolved and not pool.deleting]
    for clash in resources.clashes(specs):
        pools[clash.pool].errors.append(Note(Reason.INVALID_POOL, f"{'.'.join(clash.path)}: {clash.message}"))
    return pools


def applies(attachment: DeclarationView, pool: GpuPoolView) -> bool:
    """Whether an attachment counts. An inline one must be listed by its pool, whose update starts the change."""
    listed = any((each.kind, each.name) == (attachment.kind, attachment.name) for each in pool.expects)
    return not attachment.deleting and (listed or not attachment.inline)


def _resolve(pool: Pool, snapshot: Snapshot) -> None:
    active = pool.declarations[1:]
    pool.declaration = {"name": pool.name} | pool.view.settings
    for kind, key in ATTACHMENT_KEYS.items():
        found = [attachment for attachment in active if attachment.kind == kind]
        if len(found) > 1:
            both = " and ".join(sorted(attachment.name for attachment in found))
            message = f"the {kind} objects {both} both apply to this pool; remove one"
            pool.errors.append(Note(Reason.DECLARED_TWICE, message))
        elif found:
            pool.declaration[key] = found[0].settings
    awaited = (_awaited(each, snapshot) for each in (pool.view, *active))
    pool.awaited, pool.way_out = next(filter(None, awaited), ("", ""))
    if pool.awaited:
        return  # half of an update may well be invalid
    try:
        resolved = pool.resolved = resolve_declared(pool.declaration)
    except SpecError as error:
        pool.errors += [Note(Reason.INVALID_POOL, str(problem)) for problem in error.problems]
        return
    for name in (resolved.driver_daemon_set, resolved.publisher_daemon_set):
        if name and name not in snapshot.daemon_sets:
            message = (
                f"there is no DaemonSet {name} in gpu-fabric's namespace; give the pool the "
                "`namespace` of its GpuPassthroughCluster, and apply everything that `gpu-fabric render` prints"
            )
            pool.errors.append(Note(Reason.DAEMON_SET_MISSING, message))
    publisher = snapshot.daemon_sets.get(resolved.publisher_daemon_set or "")
    if resolved.publisher is OWN_DRA:
        drivers = (each for each in active if each.kind == "DraDriver")
        pool.mismatch = own_dra_mismatch(resolved.spec, next(drivers).annotations) or ""
    elif publisher and resolved.publisher.interface is Interface.DRA:
        pool.mismatch = dra_mismatch(resolved.spec, {"metadata": {"annotations": publisher.annotations}}) or ""


def _awaited(declaration: DeclarationView, snapshot: Snapshot) -> tuple[str, str] | None:
    """What it waits for, and the way out if that will not come by itself."""
    if names.FINALIZER not in declaration.finalizers:
        return f"its finalizer on {declaration.kind} {declaration.name}", ""
    by_kind: dict[str, Mapping[str, DaemonSetView | DeclarationView]] = {
        "DaemonSet": snapshot.daemon_sets,
        "FabricManagerPolicy": snapshot.policies,
        "DraDriver": snapshot.dra_drivers,
    }
    for expected in declaration.expects:
        found = by_kind[expected.kind].get(expected.name)
        gone = found is None or found.deleting
        if found is None or gone or found.revision != expected.revision:
            way_out = f"if it was deleted, {_RESTORE}" if gone else ""
            return f"{expected.kind} {expected.name} at revision {expected.revision}", way_out
    return None
