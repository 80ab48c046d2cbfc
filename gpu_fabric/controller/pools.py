"""Pools, assembled from their GpuPool, FabricManagerPolicy and DraDriver objects."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from gpu_fabric.controller.footprint import Footprint, footprint
from gpu_fabric.controller.snapshot import Snapshot, annotations_of, is_deleting
from gpu_fabric.kube.api import Object
from gpu_fabric.manifests.common import revision_of
from gpu_fabric.manifests.publishers import dra_mismatch
from gpu_fabric.spec import SpecError, names, resources
from gpu_fabric.spec.pool import PoolSettings

_KEY_BY_KIND = {"FabricManagerPolicy": "fabricManager", "DraDriver": "dra"}


@dataclass
class Pool:
    """A pool with `errors`, `awaited` objects or a `mismatch` keeps its nodes just as they are."""

    obj: Object
    companions: list[Object]
    declaration: Object = field(default_factory=dict)
    footprint: Footprint | None = None
    errors: list[str] = field(default_factory=list)
    awaited: str = ""
    mismatch: str = ""
    warnings: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return str(self.obj["metadata"]["name"])

    @property
    def deleting(self) -> bool:
        return is_deleting(self.obj)

    @property
    def held(self) -> bool:
        return bool(self.errors or self.awaited or self.mismatch)

    @property
    def max_unavailable(self) -> int:
        return int(self._setting("maxUnavailable", "max_unavailable"))

    @property
    def max_failed(self) -> int:
        return int(self._setting("maxFailed", "max_failed"))

    @property
    def paused(self) -> bool:
        return bool(self._setting("paused", "paused"))

    def selects(self, node: Object) -> bool:
        return bool(self.obj["spec"]["nodeSelector"].items() <= node["metadata"].get("labels", {}).items())

    def _setting(self, key: str, name: str) -> int:
        value: int = self.obj["spec"].get(key, PoolSettings.model_fields[name].default)
        return value


def assemble(snapshot: Snapshot) -> dict[str, Pool]:
    """Every pool by name, oldest first."""
    companions = defaultdict(list)
    for obj in (*snapshot.policies.values(), *snapshot.dra_drivers.values()):
        companions[obj["spec"]["pool"]].append(obj)
    by_age = sorted(snapshot.pools.items(), key=lambda item: (item[1]["metadata"]["creationTimestamp"], item[0]))
    pools = {name: Pool(obj, companions[name]) for name, obj in by_age}
    for pool in pools.values():
        _resolve(pool, snapshot)
    specs = [pool.footprint.spec for pool in pools.values() if pool.footprint and not pool.deleting]
    for clash in resources.clashes(specs):
        pools[clash.pool].errors.append(f"{'.'.join(clash.path)}: {clash.message}")
    return pools


def applies(companion: Object, pool: Object) -> bool:
    """An inline object counts only while its pool lists it, so that the pool's own update starts the change."""
    if is_deleting(companion):
        return False
    if names.INLINE_ANNOTATION not in annotations_of(companion):
        return True
    identity = (companion["kind"], companion["metadata"]["name"])
    return any((each["kind"], each["name"]) == identity for each in pool["spec"].get("expects", ()))


def _resolve(pool: Pool, snapshot: Snapshot) -> None:
    active = [obj for obj in pool.companions if applies(obj, pool.obj)]
    pool.declaration = {"name": pool.name} | _settings(pool.obj)
    for kind, key in _KEY_BY_KIND.items():
        found = [obj for obj in active if obj["kind"] == kind]
        if len(found) > 1:
            both = " and ".join(sorted(obj["metadata"]["name"] for obj in found))
            pool.errors.append(f"DeclaredTwice: the {kind} objects {both} both apply to this pool; remove one")
        elif found:
            pool.declaration[key] = _settings(found[0])
    pool.awaited = next(filter(None, (_awaited(obj, snapshot) for obj in (pool.obj, *active))), "")
    if pool.awaited:
        return  # half of an update may well be invalid
    try:
        pool.footprint = footprint(pool.declaration)
    except SpecError as error:
        pool.errors += [f"InvalidPool: {problem}" for problem in error.problems]
        return
    for name in (pool.footprint.driver_daemon_set, pool.footprint.publisher_daemon_set):
        if name and name not in snapshot.daemon_sets:
            pool.errors.append(
                f"DaemonSetMissing: there is no DaemonSet {name} in gpu-fabric's namespace; give the pool the "
                "`namespace` of its GpuPassthroughCluster, and apply everything that `gpu-fabric render` prints"
            )
        elif name and pool.footprint.publisher == "dra" and name == pool.footprint.publisher_daemon_set:
            pool.mismatch = dra_mismatch(pool.footprint.spec, snapshot.daemon_sets[name]) or ""


def _settings(obj: Object) -> Object:
    return {key: value for key, value in obj["spec"].items() if key not in ("expects", "pool")}


def _awaited(obj: Object, snapshot: Snapshot) -> str:
    if names.FINALIZER not in obj["metadata"].get("finalizers", ()):
        return f"its finalizer on {obj['kind']} {obj['metadata']['name']}"
    by_kind: dict[str, Mapping[str, Object]] = {
        "DaemonSet": snapshot.daemon_sets,
        "FabricManagerPolicy": snapshot.policies,
        "DraDriver": snapshot.dra_drivers,
    }
    for expected in obj["spec"].get("expects", ()):
        found = by_kind[expected["kind"]].get(expected["name"])
        if found is not None and is_deleting(found):
            return f"a successor to {expected['kind']} {expected['name']} (finish the change that deleted it first)"
        if found is None or revision_of(found) != expected["revision"]:
            return f"{expected['kind']} {expected['name']} at revision {expected['revision']}"
    return ""
