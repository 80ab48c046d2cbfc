"""The quota without which GKE admits none of our pods."""

from gpu_fabric.manifests.common import Object, kube_object

_CLASSES = ["system-node-critical", "system-cluster-critical"]
_NO_LIMIT = "1M"


def priority_quota(namespace: str) -> Object:
    """The ResourceQuota that lets our pods use the critical priority classes.

    An API server with `limitedResources` keeps the critical classes to namespaces whose quota names them.
    """
    scope = {"scopeName": "PriorityClass", "operator": "In", "values": _CLASSES}
    spec = {"hard": {"pods": _NO_LIMIT}, "scopeSelector": {"matchExpressions": [scope]}}
    return kube_object("v1", "ResourceQuota", "gpu-fabric-priority-classes", "installation", namespace, spec=spec)
