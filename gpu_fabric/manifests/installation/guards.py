"""Admission policies that refuse the deletions which would take a driver from under a running VM."""

from gpu_fabric.manifests.common import Object, admission_policy, labels
from gpu_fabric.spec import names

_KUBERNETES_ITSELF = [
    f"system:serviceaccount:kube-system:{name}" for name in ("daemon-set-controller", "generic-garbage-collector")
]


def deletion_guards(namespace: str) -> dict[str, Object]:
    guards = {"namespace-guard": _namespace_guard(namespace), "driver-guard": _driver_guard(namespace)}
    return {
        f"{name}-{role}": obj
        for name, objects in guards.items()
        for role, obj in zip(("policy", "policy-binding"), objects, strict=True)
    }


def _deleting(resource: str) -> Object:
    return {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["DELETE"], "resources": [resource]}


def _namespace_guard(namespace: str) -> list[Object]:
    """Every pool is a parameter, so the refusal ends with the last one, whenever the policy itself is deleted."""
    fix = "delete the pools first, as `pulumi destroy` does"
    spec = {
        "failurePolicy": "Ignore",  # without the CRD there is no pool
        "paramKind": {"apiVersion": names.API_VERSION, "kind": "GpuPool"},
        "matchConstraints": {"resourceRules": [_deleting("namespaces") | {"resourceNames": [namespace]}]},
        "validations": [
            {
                "expression": "params == null",
                "messageExpression": f"'GpuPool ' + params.metadata.name + ' needs the pods in this namespace; {fix}'",
                "reason": "Forbidden",
            }
        ],
    }
    policy, binding = admission_policy(f"{names.PART_OF}-namespace-guard", "installation", spec)
    binding["spec"]["paramRef"] = {"selector": {}, "parameterNotFoundAction": "Allow"}
    return [policy, binding]


def _driver_guard(namespace: str) -> list[Object]:
    """Kubernetes would delete the pod at once for a lost label, before the controller could put that back."""
    spec = {
        "matchConstraints": {
            "resourceRules": [_deleting("pods")],
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
            "objectSelector": {"matchLabels": labels("driver")},
        },
        "matchConditions": [{"name": "kubernetes", "expression": f"request.userInfo.username in {_KUBERNETES_ITSELF}"}],
        "validations": [
            {
                "expression": "has(oldObject.metadata.deletionTimestamp) || !has(oldObject.spec.nodeName) || "
                "oldObject.?status.?phase.orValue('') in ['Failed', 'Succeeded']",
                "message": "gpu-fabric's controller deletes a driver's pod itself, once no VM needs it",
                "reason": "Forbidden",
            }
        ],
    }
    return admission_policy(f"{names.PART_OF}-driver-guard", "installation", spec)
