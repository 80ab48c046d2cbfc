"""GpuPool, FabricManagerPolicy and DraDriver objects, each with the objects that it needs."""

from collections.abc import Iterable

from gpu_fabric.formats.plain_data import without_empty
from gpu_fabric.manifests.common import Object, kube_object, revision, revision_of
from gpu_fabric.manifests.driver import driver_objects
from gpu_fabric.manifests.publishers import device_plugin_objects, dra_objects
from gpu_fabric.manifests.publishers.own_dra import own_dra_annotations
from gpu_fabric.spec import names
from gpu_fabric.spec.cluster import DeploymentOptions
from gpu_fabric.spec.fabric import FabricManagerSettings
from gpu_fabric.spec.pool import PoolSpec
from gpu_fabric.spec.pool_keys import PoolSettings

MAIN_ROLE = "object"  # of the GpuPool, FabricManagerPolicy or DraDriver itself


def policy_objects(
    pool: str, settings: FabricManagerSettings, options: DeploymentOptions, *, inline: bool
) -> dict[str, Object]:
    needs = driver_objects(pool, settings, options)
    return needs | {
        MAIN_ROLE: _attachment(
            "FabricManagerPolicy", pool, settings.part(FabricManagerSettings).to_data(), needs.values(), inline
        )
    }


def dra_driver_objects(pool: PoolSpec, options: DeploymentOptions, *, inline: bool) -> dict[str, Object]:
    assert pool.dra is not None
    needs = dra_objects(pool, options)
    driver = _attachment("DraDriver", pool.name, pool.dra.to_data(), needs.values(), inline)
    if pool.dra.is_ours:
        driver["metadata"].setdefault("annotations", {}).update(own_dra_annotations(pool))
    return needs | {MAIN_ROLE: driver}


def pool_objects(pool: PoolSpec, options: DeploymentOptions, agent_revision: object = None) -> dict[str, Object]:
    """A GpuPool and its children. `agent_revision` is given where the same program declares the agent."""
    needs = device_plugin_objects(pool, options)
    together = list(needs.values())
    if pool.fabric_manager:
        together.append(policy_objects(pool.name, pool.fabric_manager, options, inline=True)[MAIN_ROLE])
    if pool.dra:
        together.append(dra_driver_objects(pool, options, inline=True)[MAIN_ROLE])
    spec = _pruned(pool.part(PoolSettings).to_data()) | _expecting(together)
    if agent_revision is not None:
        spec.setdefault("expects", []).append({"kind": "DaemonSet", "name": names.AGENT, "revision": agent_revision})
    return needs | {MAIN_ROLE: kube_object(names.API_VERSION, "GpuPool", pool.name, "pool", spec=spec)}


def _attachment(kind: str, pool: str, settings: Object, needs: Iterable[Object], inline: bool) -> Object:
    """A FabricManagerPolicy or DraDriver: an object that attaches settings to a pool."""
    spec = {"pool": pool} | _pruned(settings) | _expecting(needs)
    obj = kube_object(names.API_VERSION, kind, pool if inline else f"{pool}.standalone", "pool", spec=spec)
    if inline:
        obj["metadata"]["annotations"] = {names.INLINE_ANNOTATION: "true", names.REVISION_ANNOTATION: revision(spec)}
    return obj


def _pruned(settings: Object) -> Object:
    """`settings` without empty mappings: server-side apply turns an emptied one into null, which the schema refuses."""
    return without_empty(settings, empty=({},))


def _expecting(objects: Iterable[Object]) -> Object:
    expects = [
        {"kind": obj["kind"], "name": obj["metadata"]["name"], "revision": revision_of(obj)}
        for obj in objects
        if revision_of(obj)
    ]
    return {"expects": expects} if expects else {}
