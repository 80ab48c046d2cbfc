"""The objects that a cluster has once."""

from gpu_fabric.manifests.common import Object, kube_object
from gpu_fabric.manifests.installation import access, crds, guards, quota, workloads
from gpu_fabric.manifests.monitoring import objects as monitoring
from gpu_fabric.spec import names
from gpu_fabric.spec.cluster import Installation


def installation_objects(installation: Installation) -> dict[str, Object]:
    parts = (foundation_objects, monitoring.monitoring_objects, workload_objects)
    return crds.definitions() | {role: obj for part in parts for role, obj in part(installation).items()}


def workload_objects(installation: Installation) -> dict[str, Object]:
    return {
        "controller": workloads.controller_deployment(installation),
        "agent": workloads.agent_daemon_set(installation),
    }


def foundation_objects(installation: Installation, owner: str = "") -> dict[str, Object]:
    """The installation's objects other than its workloads, CRDs and monitoring.

    They depend on `namespace` and `kubevirt` alone. `owner` is the component and stack that declare them.
    """
    namespace = kube_object("v1", "Namespace", installation.namespace, "namespace")
    namespace["metadata"]["labels"] |= {
        f"pod-security.kubernetes.io/{mode}": "privileged" for mode in ("enforce", "audit", "warn")
    }
    return {
        "namespace": namespace,
        "priority-quota": quota.priority_quota(installation.namespace),
        **access.single_installation(installation, owner),
        **guards.deletion_guards(installation.namespace),
        **access.controller_access(installation),
        **access.agent_access(installation),
        # The controller's finalizers on it keep the whole installation in place until the last pool has gone.
        "installation": kube_object("v1", "ConfigMap", names.INSTALLATION, "installation", installation.namespace),
    }
