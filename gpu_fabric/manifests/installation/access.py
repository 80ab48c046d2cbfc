"""What the controller and the agents may do: RBAC, and the admission policies that confine an agent to its node."""

from gpu_fabric.manifests.common import (
    Object,
    admission_policy,
    grant,
    labels,
    revision,
    rule,
    scc_rule,
    service_account,
)
from gpu_fabric.manifests.slice_guard import own_slices_only
from gpu_fabric.spec import names, own_dra
from gpu_fabric.spec.cluster import Installation

_WANTED = ["gpupools", "fabricmanagerpolicies", "dradrivers"]
_READ = "list watch"
_ONE_OWNER = (
    "and a cluster has one GpuPassthroughCluster; add a GpuPool instead, destroy that one first, "
    "or give a renamed one its old name in `aliases`"
)


def _same_except(path: str, keys: str) -> str:
    """CEL: the map at `path` differs between the old and the new object only at keys `k` for which `keys` holds."""
    new, old = (f"dyn({side}).?{path}.orValue({{}})" for side in ("object", "oldObject"))
    return f"{new}.all(k, {keys} || (k in {old} && {new}[k] == {old}[k])) && {old}.all(k, {keys} || k in {new})"


def _confinement(namespace: str) -> Object:
    ours = f"k.startsWith('{names.GROUP}/') || k in variables.resources"
    # The status subresource of a Node also accepts changes to its labels and annotations.
    node_unchanged = " && ".join(
        (
            "request.?subResource.orValue('') == 'status'",
            _same_except("metadata", "k in ['managedFields', 'resourceVersion']"),
            _same_except("status", "k in ['capacity', 'allocatable']"),
            _same_except("status.capacity", ours),
            _same_except("status.allocatable", ours),
        )
    )
    variables = {
        "node": "request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')",
        "target": "request.resource.resource == 'events' ? (dyn(object).involvedObject.kind == 'GpuNode'"
        " ? dyn(object).involvedObject.name : '') : request.name",
        "resources": f"oldObject.metadata.?annotations[?'{names.RESOURCES_ANNOTATION}'].orValue('').split(',')",
    }
    writes = ["CREATE", "UPDATE", "DELETE"]
    return {
        "matchConstraints": {
            "resourceRules": [
                {"apiGroups": [group], "apiVersions": ["*"], "operations": writes, "resources": resources}
                for group, resources in (
                    ("", ["nodes", "nodes/status", "events"]),
                    (names.GROUP, ["gpunodes", "gpunodes/status"]),
                )
            ]
        },
        "matchConditions": [
            {
                "name": "agent",
                "expression": f"request.userInfo.username == 'system:serviceaccount:{namespace}:{names.AGENT}'",
            }
        ],
        "variables": [{"name": name, "expression": expression} for name, expression in variables.items()],
        "validations": [
            {
                "expression": "variables.node != '' && variables.node == variables.target",
                "message": "a gpu-fabric agent may write only about its own node",
                "reason": "Forbidden",
            },
            {
                "expression": f"request.resource.resource != 'nodes' || ({node_unchanged})",
                "message": "a gpu-fabric agent may change only our resources in its Node's capacity and allocatable",
                "reason": "Forbidden",
            },
        ],
    }


def _named(prefix: str, roles: tuple[str, ...], objects: list[Object]) -> dict[str, Object]:
    return {f"{prefix}-{role}": obj for role, obj in zip(roles, objects, strict=True)}


def _account(name: str, component: str, namespace: str, cluster_rules: list[Object]) -> dict[str, Object]:
    # Events about cluster-scoped objects live in the default namespace.
    events = grant(name, component, namespace, [rule("", ["events"], "create")], within="default")
    return {
        f"{component}-account": service_account(name, component, namespace),
        **_named(component, ("cluster-role", "cluster-binding"), grant(name, component, namespace, cluster_rules)),
        **_named(component, ("events-role", "events-binding"), events),
    }


def owner_key(owner: str) -> str:
    """The namespace's annotation key for one owner.

    Each has its own, since providers before 4.29 adopt what exists and would merge a second owner in silently.
    """
    return names.OWNER_ANNOTATION_PREFIX + revision(owner)


def single_installation(installation: Installation, owner: str = "") -> dict[str, Object]:
    """The admission policy that allows one installation in a cluster.

    A second namespace would double every agent, and a second owner's destroy would take the first's objects.
    """
    owners = f"metadata.?annotations.orValue({{}}).filter(k, k.startsWith('{names.OWNER_ANNOTATION_PREFIX}'))"
    namespaces = {
        "apiGroups": [""],
        "apiVersions": ["v1"],
        "operations": ["CREATE", "UPDATE"],
        "resources": ["namespaces"],
    }
    spec: Object = {
        "matchConstraints": {"resourceRules": [namespaces], "objectSelector": {"matchLabels": labels("namespace")}},
        "validations": [
            {
                "expression": f"object.metadata.name == '{installation.namespace}'",
                "message": f"gpu-fabric is installed in the namespace {installation.namespace}, and a cluster has one "
                "GpuPassthroughCluster; add a GpuPool instead, or destroy that stack first",
            },
            {
                "expression": f"size(object.{owners}) <= 1",
                "messageExpression": "'gpu-fabric is already installed by ' + "
                f"oldObject.metadata.annotations[oldObject.{owners}[0]] + "
                f"', {_ONE_OWNER}'",
            },
        ],
    }
    if owner:
        # Providers from 4.29 create instead. They hide "already exists" from a preview, and then advise adopting.
        spec["validations"].append(
            {
                "expression": f"request.operation != 'CREATE' || object.{owners}.all(k, k == '{owner_key(owner)}')",
                "message": f"gpu-fabric is already installed by {owner}, {_ONE_OWNER}",
            }
        )
    return _named("namespace", ("policy", "policy-binding"), admission_policy(names.INSTALLATION, "installation", spec))


def agent_access(installation: Installation) -> dict[str, Object]:
    rules = [
        rule(names.GROUP, ["gpunodes"], _READ),
        rule(names.GROUP, ["gpunodes/status"], "update"),
        rule("", ["nodes"], f"get {_READ}"),  # to read its own offer back; RBAC cannot narrow that to one Node
        rule("", ["nodes/status"], "patch"),
        rule("resource.k8s.io", ["resourceclaims"], "get"),  # the kubelet passes a claim's name, not its devices
        rule("resource.k8s.io", ["resourceslices"], f"{_READ} create update patch delete"),
        scc_rule("privileged"),
    ]
    namespace, roles = installation.namespace, ("policy", "policy-binding")
    slices = own_slices_only(names.AGENT, namespace, own_dra.DRIVER, "a gpu-fabric agent")
    return (
        _account(names.AGENT, "agent", namespace, rules)
        | _named("agent", roles, admission_policy(names.AGENT, "agent", _confinement(namespace)))
        | _named("agent-slices", roles, admission_policy(f"{names.AGENT}-slices", "agent", slices))
    )


def controller_access(installation: Installation) -> dict[str, Object]:
    namespace = installation.namespace
    cluster_rules = [
        rule(names.GROUP, _WANTED, f"{_READ} patch"),
        rule(names.GROUP, [f"{plural}/status" for plural in _WANTED], "update"),
        rule(names.GROUP, ["gpunodes"], f"{_READ} create update delete"),
        rule("", ["nodes"], f"{_READ} patch"),
        rule("", ["pods"], _READ),  # to see the GPU Operator's pods leave a node, and to count those that wait for GPUs
        rule("resource.k8s.io", ["resourceclaims"], _READ),
        rule("resource.k8s.io", ["resourceslices"], f"{_READ} delete"),
        rule("nvidia.com", ["clusterpolicies", "nvidiadrivers"], f"{_READ} patch"),
        rule("nvidia.com", ["gpuclusters"], _READ),
        scc_rule("nonroot-v2"),
    ]
    if installation.kubevirt.manage:
        cluster_rules.append(rule("kubevirt.io", ["kubevirts"], f"{_READ} patch"))
    local_rules = [
        rule("", ["pods"], f"{_READ} delete"),
        rule("apps", ["daemonsets"], f"{_READ} patch delete"),  # to orphan the pods of one that was deleted by hand
        rule("", ["configmaps"], f"{_READ} patch", [names.INSTALLATION]),
        rule("", ["events"], "create"),
        rule("coordination.k8s.io", ["leases"], "create"),
        rule("coordination.k8s.io", ["leases"], "get update", [names.CONTROLLER]),
    ]
    local = grant(names.CONTROLLER, "controller", namespace, local_rules, within=namespace)
    return _account(names.CONTROLLER, "controller", namespace, cluster_rules) | _named(
        "controller", ("role", "binding"), local
    )
