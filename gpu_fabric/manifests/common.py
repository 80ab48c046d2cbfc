"""What every object and pod that we deploy has in common."""

import hashlib
import json
from typing import Any

from gpu_fabric.spec import names
from gpu_fabric.spec.cluster import DeploymentOptions

Object = dict[str, Any]


def revision(data: object) -> str:
    """A short digest that changes whenever `data` does."""
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:16]


def revision_of(obj: Object) -> str:
    """The revision of a pod, of a workload's pod template or of an inline object; empty if it has none."""
    metadata = obj.get("spec", {}).get("template", obj)["metadata"]
    return str(metadata.get("annotations", {}).get(names.REVISION_ANNOTATION, ""))


def labels(component: str) -> dict[str, str]:
    return {names.PART_OF_LABEL: names.PART_OF, names.COMPONENT_LABEL: component}


def kube_object(api_version: str, kind: str, name: str, component: str, namespace: str = "", **fields: Any) -> Object:
    metadata: Object = {"name": name, "labels": labels(component)}
    if namespace:
        metadata["namespace"] = namespace
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **fields}


def field_env(name: str, field_path: str) -> Object:
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": field_path}}}


def pod_workload(name: str, component: str, options: DeploymentOptions, pod: Object) -> Object:
    """The `selector` and `template` of a workload. Its pods carry the revision of their template."""
    pull = {"imagePullPolicy": options.image_pull_policy}
    pod = pod | {key: [each | pull for each in pod[key]] for key in ("initContainers", "containers") if key in pod}
    if options.image_pull_secrets:
        pod["imagePullSecrets"] = [{"name": secret} for secret in options.image_pull_secrets]
    identity = {"app.kubernetes.io/name": name}
    metadata = {"labels": labels(component) | identity, "annotations": {names.REVISION_ANNOTATION: revision(pod)}}
    return {"selector": {"matchLabels": identity}, "template": {"metadata": metadata, "spec": pod}}


def daemon_set(
    name: str, component: str, options: DeploymentOptions, node_selector: dict[str, str], pod: Object, strategy: Object
) -> Object:
    """A DaemonSet that only the controller's label places: no taint may drive it from under a VM."""
    pod = pod | {
        "nodeSelector": node_selector,
        "priorityClassName": "system-node-critical",
        "tolerations": [{"operator": "Exists"}],
    }
    spec = pod_workload(name, component, options, pod) | {"updateStrategy": strategy}
    return kube_object("apps/v1", "DaemonSet", name, component, options.namespace, spec=spec)


def rule(group: str, resources: list[str], verbs: str, resource_names: list[str] | None = None) -> Object:
    named = {"resourceNames": resource_names} if resource_names else {}
    return {"apiGroups": [group], "resources": resources, "verbs": verbs.split(), **named}


def scc_rule(name: str) -> Object:
    """The RBAC rule that admits a pod on OpenShift. It means nothing elsewhere."""
    return rule("security.openshift.io", ["securitycontextconstraints"], "use", [name])


def service_account(name: str, component: str, namespace: str) -> Object:
    return kube_object("v1", "ServiceAccount", name, component, namespace)


def grant(account: str, component: str, namespace: str, rules: list[Object], *, within: str = "") -> list[Object]:
    """A role and its binding for a service account: cluster-wide, or `within` one namespace."""
    kind = "Role" if within else "ClusterRole"
    api = "rbac.authorization.k8s.io"
    name = f"{account}-{within}" if within not in ("", namespace) else account
    subjects = [{"kind": "ServiceAccount", "name": account, "namespace": namespace}]
    reference = {"apiGroup": api, "kind": kind, "name": name}
    return [
        kube_object(f"{api}/v1", kind, name, component, within, rules=rules),
        kube_object(f"{api}/v1", f"{kind}Binding", name, component, within, roleRef=reference, subjects=subjects),
    ]


def admission_policy(name: str, component: str, spec: Object) -> list[Object]:
    """A ValidatingAdmissionPolicy and the binding that enforces it."""
    api = "admissionregistration.k8s.io/v1"
    binding = {"policyName": name, "validationActions": ["Deny"]}
    return [
        kube_object(api, "ValidatingAdmissionPolicy", name, component, spec={"failurePolicy": "Fail"} | spec),
        kube_object(api, "ValidatingAdmissionPolicyBinding", name, component, spec=binding),
    ]
