"""Every object of a cluster, in the order in which they can be applied."""

from gpu_fabric.manifests.common import Object, revision_of
from gpu_fabric.manifests.installation.objects import installation_objects
from gpu_fabric.manifests.pool import dra_driver_objects, policy_objects, pool_objects
from gpu_fabric.spec import names
from gpu_fabric.spec.cluster import ClusterSpec

_STAGES = (
    ("Namespace",),  # alone, because it is what a second owner is refused
    (),  # every kind that is not listed
    ("RoleBinding", "ClusterRoleBinding", "ValidatingAdmissionPolicyBinding"),
    ("DaemonSet", "Deployment"),
    ("FabricManagerPolicy", "DraDriver", "GpuPool"),
)


def stage(obj: Object) -> int:
    """An object's place in the order: it is created after, and deleted before, those of lower stages."""
    if (obj["kind"], obj["metadata"]["name"]) == ("ConfigMap", names.INSTALLATION):
        return len(_STAGES) - 1
    return next((index for index, kinds in enumerate(_STAGES) if obj["kind"] in kinds), 1)


def render(cluster: ClusterSpec) -> list[Object]:
    """The objects that GpuPassthroughCluster creates."""
    installation = installation_objects(cluster)
    groups = [installation]
    for pool in cluster.pools:
        if pool.fabric_manager:
            groups.append(policy_objects(pool.name, pool.fabric_manager, cluster, inline=True))
        if pool.dra:
            groups.append(dra_driver_objects(pool, cluster, inline=True))
        groups.append(pool_objects(pool, cluster, revision_of(installation["agent"])))
    return [obj for group in groups for obj in sorted(group.values(), key=stage)]
