"""What the API server refuses. RBAC follows the stored roles. Our admission policies are CEL, so they are restated."""

from typing import NamedTuple

from gpu_fabric.api.gpu_node import GpuNodeSpec, GpuNodeStatus
from gpu_fabric.api.gpu_pool import PoolStatus
from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import ApiError
from gpu_fabric.spec import SpecError, names

_MODELS = {
    kinds.GPU_NODE: {"spec": GpuNodeSpec, "status": GpuNodeStatus},
    kinds.GPU_POOL: {"status": PoolStatus},
    kinds.FABRIC_MANAGER_POLICY: {"status": PoolStatus},
}


class User(NamedTuple):
    """A service account, and the node of the pod that has its token."""

    account: str
    node: str = ""


KUBERNETES = User("daemon-set-controller or generic-garbage-collector")


def may(server, user, verb, kind, namespace="", name="", subresource=""):
    resource, group = "/".join(filter(None, (kind.plural, subresource))), kind.api_version.rpartition("/")[0]
    for binding in (*server.stored["ClusterRoleBinding"].values(), *server.stored["RoleBinding"].values()):
        scope, reference = binding["metadata"].get("namespace", ""), binding["roleRef"]
        if scope in ("", namespace) and any(subject["name"] == user.account for subject in binding["subjects"]):
            for rule in server.stored[reference["kind"]].get((scope, reference["name"]), {}).get("rules", ()):
                named = name in rule.get("resourceNames", [name])
                if named and verb in rule["verbs"] and resource in rule["resources"] and group in rule["apiGroups"]:
                    return True
    return False


def admit(server, user, kind, before, after):
    """`before` is None in a create, and `after` in a delete."""
    if user and user.account == names.AGENT:
        _confine(user.node, kind, before, after)
    if user == KUBERNETES and kind == kinds.POD and after is None and _guards(server, before["metadata"]):
        raise ApiError(403, "gpu-fabric's controller deletes a driver's pod itself, once no VM needs it")
    for part, model in _MODELS.get(kind, {}).items() if after else ():
        if part in after and after[part] != (before or {}).get(part):
            try:
                model.parse(after[part], provisional=True)  # the CRD's schema is made from the model
            except SpecError as error:
                raise ApiError(422, f"{kind.name} is invalid: {error}") from None


def _guards(server, pod):
    installed = ("", f"{names.PART_OF}-driver-guard") in server.stored["ValidatingAdmissionPolicyBinding"]
    return installed and pod["labels"].get(names.COMPONENT_LABEL) == "driver" and "deletionTimestamp" not in pod


def _confine(node, kind, before, after):
    if kind == kinds.RESOURCE_SLICE:
        if (after or before)["spec"]["nodeName"] != node:
            raise ApiError(403, "a gpu-fabric agent may change only the slices of the node that its pod runs on")
        return
    target = after["involvedObject"] if kind == kinds.EVENT else after["metadata"]
    if target["name"] != node or target.get("kind", "GpuNode") != "GpuNode":
        raise ApiError(403, "a gpu-fabric agent may write only about its own node")
    if kind != kinds.NODE:
        return
    granted = before["metadata"].get("annotations", {}).get(names.RESOURCES_ANNOTATION, "").split(",")

    def others(obj):
        counts = {
            part: {
                k: v for k, v in obj["status"][part].items() if k not in granted and not k.startswith(f"{names.GROUP}/")
            }
            for part in ("capacity", "allocatable")
        }
        return obj["metadata"], obj["status"] | counts

    if others(before) != others(after):
        raise ApiError(403, "a gpu-fabric agent may change only our resources in its Node's capacity and allocatable")
