"""The parts of admission policies about pods, VMs and claims."""

from gpu_fabric.manifests.common import Object


def resource_rule(group: str, resource: str, *operations: str) -> Object:
    return {"apiGroups": [group], "apiVersions": ["v1"], "operations": list(operations), "resources": [resource]}


def policy_spec(
    rules: list[Object], conditions: dict[str, str], variables: dict[str, str], checks: list[tuple[str, str]]
) -> Object:
    spec = {
        "matchConstraints": {"resourceRules": rules},
        "matchConditions": [{"name": name, "expression": cel} for name, cel in conditions.items()],
        "variables": [{"name": name, "expression": cel} for name, cel in variables.items()],
        "validations": [{"expression": cel, "message": message} for cel, message in checks],
    }
    return {key: value for key, value in spec.items() if value}


VM_RULES = [
    resource_rule("kubevirt.io", "virtualmachines", "CREATE", "UPDATE"),
    resource_rule("kubevirt.io", "virtualmachineinstances", "CREATE"),
]
# A VM from before the policy can still be stopped, relabelled and deleted.
GUEST_CONDITIONS = {
    "changed": "request.operation == 'CREATE' || dyn(object).spec.?template != dyn(oldObject).spec.?template"
}
# Their specs cannot be changed, so only a creation needs a look.
CLAIM_RULES = [
    resource_rule("resource.k8s.io", each, "CREATE") for each in ("resourceclaims", "resourceclaimtemplates")
]
CLAIM_DEVICES = "(request.kind.kind == 'ResourceClaim' ? dyn(object).spec : dyn(object).spec.spec).?devices"
