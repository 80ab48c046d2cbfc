"""Every object of a cluster, in the order in which they can be applied."""

from gpu_fabric.manifests.common import Object, revision_of
from gpu_fabric.manifests.installation.objects import installation_objects
from gpu_fabric.manifests.pool import dra_driver_objects, policy_objects, pool_objects
from gpu_fabric.manifests.quota import quota_objects
from gpu_fabric.spec import names
from gpu_fabric.spec.cluster import ClusterSpec, DeploymentOptions
from gpu_fabric.spec.pool import PoolSpec

_STAGES = (
    ("Namespace",),  # alone, because it is what a second owner is refused
    (),  # every kind that is not listed
    ("RoleBinding", "ClusterRoleBinding", "ValidatingAdmissionPolicyBinding"),
    ("Deployment",),
    ("DaemonSet",),
    ("FabricManagerPolicy", "DraDriver", "GpuPool"),
)
LAST_STAGE = len(_STAGES) - 1


def stage(obj: Object) -> int:
    """An object's place in the order: it is created after, and deleted before, those of lower stages."""
    if (obj["kind"], obj["metadata"]["name"]) == ("ConfigMap", names.INSTALLATION):
        return LAST_STAGE
    return next((index for index, kinds in enumerate(_STAGES) if obj["kind"] in kinds), 1)


def render(cluster: ClusterSpec) -> list[Object]:
    """The objects that GpuPassthroughCluster creates."""
    installation = installation_objects(cluster)
    by_name = {pool.name: pool for pool in cluster.pools}
    return [
        *_in_order(installation),
        *(obj for pool in cluster.pools for obj in whole_pool(pool, cluster, revision_of(installation["agent"]))),
        *(obj for quota in cluster.quotas for obj in _in_order(quota_objects(quota, by_name))),
    ]


def whole_pool(pool: PoolSpec, options: DeploymentOptions, agent_revision: str | None = None) -> list[Object]:
    """The objects of a pool, with those of its `fabricManager` and `dra` keys."""
    policy = policy_objects(pool.name, pool.fabric_manager, options, inline=True) if pool.fabric_manager else {}
    dra = dra_driver_objects(pool, options, inline=True) if pool.dra else {}
    return [obj for group in (policy, dra, pool_objects(pool, options, agent_revision)) for obj in _in_order(group)]


def _in_order(by_role: dict[str, Object]) -> list[Object]:
    return sorted(by_role.values(), key=stage)


def images_of(cluster: ClusterSpec) -> list[str]:
    """The image of each container in `render`, in its order."""
    pods = (obj["spec"]["template"]["spec"] for obj in render(cluster) if obj["kind"] in ("DaemonSet", "Deployment"))
    return [each["image"] for pod in pods for each in (*pod.get("initContainers", ()), *pod["containers"])]
