"""GpuPool, FabricManagerPolicy and DraDriver objects, each with the objects that it needs."""

from collections.abc import Iterable

from gpu_fabric.manifests.common import Object, kube_object, revision, revision_of
from gpu_fabric.manifests.driver import driver_objects
from gpu_fabric.manifests.publishers import device_plugin_objects, dra_objects
from gpu_fabric.spec import names
from gpu_fabric.spec.cluster import Placement
from gpu_fabric.spec.fabric import FabricManagerSettings
from gpu_fabric.spec.pool import PoolSettings, PoolSpec

WANTED_ROLE = "object"


def policy_objects(
    pool: str, settings: FabricManagerSettings, placement: Placement, *, inline: bool
) -> dict[str, Object]:
    needs = driver_objects(pool, settings, placement)
    return needs | {
        WANTED_ROLE: _companion(
            "FabricManagerPolicy", pool, settings.part(FabricManagerSettings).to_data(), needs.values(), inline
        )
    }


def dra_driver_objects(pool: PoolSpec, placement: Placement, *, inline: bool) -> dict[str, Object]:
    assert pool.dra is not None
    needs = dra_objects(pool, placement)
    return needs | {WANTED_ROLE: _companion("DraDriver", pool.name, pool.dra.to_data(), needs.values(), inline)}


def pool_objects(pool: PoolSpec, placement: Placement, agent_revision: object = None) -> dict[str, Object]:
    """`agent_revision` is that of the agent's DaemonSet, where the same program declares it."""
    needs = device_plugin_objects(pool, placement)
    together = list(needs.values())
    if pool.fabric_manager:
        together.append(policy_objects(pool.name, pool.fabric_manager, placement, inline=True)[WANTED_ROLE])
    if pool.dra:
        together.append(dra_driver_objects(pool, placement, inline=True)[WANTED_ROLE])
    spec = _pruned(pool.part(PoolSettings).to_data()) | _expecting(together)
    if agent_revision is not None:
        spec.setdefault("expects", []).append({"kind": "DaemonSet", "name": names.AGENT, "revision": agent_revision})
    return needs | {WANTED_ROLE: kube_object(names.API_VERSION, "GpuPool", pool.name, "pool", spec=spec)}


def _companion(kind: str, pool: str, settings: Object, needs: Iterable[Object], inline: bool) -> Object:
    spec = {"pool": pool} | _pruned(settings) | _expecting(needs)
    obj = kube_object(names.API_VERSION, kind, pool if inline else f"{pool}.standalone", "pool", spec=spec)
    if inline:
        obj["metadata"]["annotations"] = {names.INLINE_ANNOTATION: "true", names.REVISION_ANNOTATION: revision(spec)}
    return obj


def _pruned(settings: Object) -> Object:
    """Server-side apply turns a mapping that an update empties into null, which the schema then refuses."""
    pruned = {key: _pruned(value) if isinstance(value, dict) else value for key, value in settings.items()}
    return {key: value for key, value in pruned.items() if value != {}}


def _expecting(objects: Iterable[Object]) -> Object:
    expects = [
        {"kind": obj["kind"], "name": obj["metadata"]["name"], "revision": revision_of(obj)}
        for obj in objects
        if revision_of(obj)
    ]
    return {"expects": expects} if expects else {}
