"""Admission policies that refuse a request for GPUs which the node could only fail later.

Each check concerns names that only one mode offers, or holds in both, so the policies are right whichever mode a
FabricManagerPolicy puts the pool in.

Users' text reaches these expressions only as a resource name, whose alphabet has no quote or backslash.
"""

import json

from gpu_fabric.manifests.common import Object, admission_policy
from gpu_fabric.manifests.policies import (
    CLAIM_DEVICES,
    CLAIM_RULES,
    GUEST_CONDITIONS,
    VM_RULES,
    policy_spec,
    resource_rule,
)
from gpu_fabric.manifests.publishers import whole_board
from gpu_fabric.spec import resources
from gpu_fabric.spec.pool import PoolSpec

_COMPONENT = "requests"

# Fields are read through dyn(), since the policy type checker cannot see maps of quantities.
_LIMITS_OF_CONTAINER = "dyn(c).?resources.?limits.orValue({})"
_CONTAINERS = "(dyn(object.spec.containers) + dyn(object.spec.?initContainers.orValue([])))"
_VM_DOMAIN = "(request.kind.kind == 'VirtualMachine' ? dyn(object).spec.template.spec : dyn(object).spec).domain"
_VM_DEVICES = "variables.domain.?devices.?gpus.orValue([]) + variables.domain.?devices.?hostDevices.orValue([])"


def request_policies(pool: PoolSpec) -> dict[str, Object]:
    """The policies and their bindings, by role. That for VMs tells their owner before any pod exists."""
    policies = {}
    if resources.reserved(pool).partitions:
        policies = {"pod": _pod_policy(pool)} | ({"vm": _vm_policy(pool)} if pool.workload == "kubevirt" else {})
    if pool.whole_board:
        asks, check = whole_board.of_claim(pool, CLAIM_DEVICES)
        policies["board"] = policy_spec(CLAIM_RULES, {"asks-for-devices": asks}, {}, [check])
    objects: dict[str, Object] = {}
    for subject, spec in policies.items():
        policy, binding = admission_policy(f"gpu-fabric-{subject}-requests-{pool.name}", _COMPONENT, spec)
        objects |= {f"{subject}-request-policy": policy, f"{subject}-request-policy-binding": binding}
    return objects


def _pod_policy(pool: PoolSpec) -> Object:
    every = resources.reserved(pool)
    watched = json.dumps(every.all())
    asks = f"{watched}.exists(r, r in {_LIMITS_OF_CONTAINER})"
    counter = f"'{every.counter}'"
    lasting = "dyn(object.spec.containers) + variables.init.filter(c, c.?restartPolicy.orValue('') == 'Always')"
    variables = {
        "sizes": _sizes(pool),
        "limits": f"{_CONTAINERS}.filter(c, {asks}).map(c, {_LIMITS_OF_CONTAINER})",
        "init": "dyn(object.spec.?initContainers.orValue([]))",
        "lasting": lasting,
    }
    checks = [
        (
            "variables.limits.all(l, variables.sizes.filter(r, r in l).size() <= 1)",
            "a container gets exactly one partition, since GPUs of two share no NVLink. Ask for one of: "
            + _choices(pool),
        )
    ]
    for size, name in every.partitions.items():
        if size not in resources.layout_sizes(pool):
            checks.append((f"variables.limits.all(l, !('{name}' in l))", _not_in_layout(pool, size)))
            continue
        right = f"string(l['{name}']) == '{size}'"
        if _is_flexible(pool):
            right += f" && string(l[?{counter}].orValue('')) == '{size}'"
        message = f"{_what_it_is(pool, size)}. In the container's resources.limits write: {_limits(pool, size)}"
        checks.append((f"variables.limits.all(l, !('{name}' in l) || ({right}))", message))
    if _is_flexible(pool):
        alone = f"{every.counter} only counts the GPUs of a partition. Remove it, or ask for one of: {_choices(pool)}"
        checks.append((f"variables.limits.all(l, !({counter} in l) || variables.sizes.exists(r, r in l))", alone))
    else:
        checks.append((f"variables.limits.all(l, !({counter} in l))", _no_counter(pool)))
    checks.append(
        (
            f"{watched}.all(r, !variables.limits.exists(l, r in l) || "
            f"variables.lasting.exists(c, r in {_LIMITS_OF_CONTAINER}))",
            "the kubelet does not report devices that only an init container holds, so they would count as free "
            "while in use. Write the same limits in one of the pod's containers too",
        )
    )
    audio, gpus = (f"quantity(string(l[?'{name}'].orValue('0')))" for name in (every.audio, every.gpus))
    checks.append((f"variables.limits.all(l, !{audio}.isGreaterThan({gpus}))", _audio_needs_gpus(pool)))
    if pool.whole_board:
        whole, message = whole_board.of_resources(pool, "quantity(string(l[?'{name}'].orValue('0'))).asInteger()")
        checks.insert(0, (f"variables.limits.all(l, {whole})", message))
    return policy_spec(
        [resource_rule("", "pods", "CREATE")],
        {"asks-for-devices": f"{_CONTAINERS}.exists(c, {asks})"},
        variables,
        checks,
    )


def _vm_policy(pool: PoolSpec) -> Object:
    every = resources.reserved(pool)
    variables = {
        "sizes": _sizes(pool),
        "domain": _VM_DOMAIN,
        "devices": f"({_VM_DEVICES}).map(d, d.?deviceName.orValue(''))",
        "asked": "variables.devices.filter(r, r in variables.sizes)",
        # A VM's quantity may be text or a number.
        "counter": f"string(dyn(variables.domain.?resources.?limits[?'{every.counter}'].orValue('')))",
    }
    checks = [
        (
            "variables.asked.all(r, r == variables.asked[0])",
            "a VM gets exactly one partition, since GPUs of two share no NVLink. Give all its GPUs one deviceName",
        )
    ]
    for size, name in every.partitions.items():
        if size not in resources.layout_sizes(pool):
            checks.append((f"!('{name}' in variables.asked)", _not_in_layout(pool, size)))
            continue
        right = f"variables.asked.filter(r, r == '{name}').size() == {size}"
        entries = ", ".join(f"{{name: gpu{index}, deviceName: {name}}}" for index in range(size))
        message = f"{_what_it_is(pool, size)}. Write domain.devices.gpus: [{entries}]"
        if _is_flexible(pool):
            right += f" && variables.counter == '{size}'"
            message += f" and domain.resources.limits: {{{every.counter}: {size}}}"
        checks.append((f"!('{name}' in variables.asked) || ({right})", message))
    if not _is_flexible(pool):
        checks.append(("variables.counter == ''", _no_counter(pool)))
    audio, gpus = (f"variables.devices.filter(r, r == '{name}').size()" for name in (every.audio, every.gpus))
    checks.append((f"{audio} <= {gpus}", _audio_needs_gpus(pool)))
    if pool.whole_board:
        checks.insert(0, whole_board.of_resources(pool, "variables.devices.filter(r, r == '{name}').size()"))
    has_domain = "dyn(object).spec.?template.?spec.?domain.hasValue() || dyn(object).spec.?domain.hasValue()"
    return policy_spec(VM_RULES, GUEST_CONDITIONS | {"has-domain": has_domain}, variables, checks)


def _is_flexible(pool: PoolSpec) -> bool:
    return pool.device_plugin.partitions == "flexible"


def _sizes(pool: PoolSpec) -> str:
    return json.dumps(list(resources.reserved(pool).partitions.values()))


def _what_it_is(pool: PoolSpec, size: int) -> str:
    name = resources.reserved(pool).partitions[size]
    counted = ", together with the pool's counter" if _is_flexible(pool) else ""
    return f"{name} is a partition of {size} GPU{'s' * (size > 1)}, and is asked for whole{counted}"


def _limits(pool: PoolSpec, size: int) -> str:
    every = resources.reserved(pool)
    asked = [every.partitions[size], *([every.counter] if _is_flexible(pool) else [])]
    return "{" + ", ".join(f"{name}: {size}" for name in asked) + "}"


def _choices(pool: PoolSpec) -> str:
    return " or ".join(_limits(pool, size) for size in resources.layout_sizes(pool))


def _not_in_layout(pool: PoolSpec, size: int) -> str:
    layout = list(pool.device_plugin.partitions)
    return f"pool {pool.name} has the layout {layout}, with no partition of {size}. Ask for one of: {_choices(pool)}"


def _no_counter(pool: PoolSpec) -> str:
    return f"pool {pool.name} has a fixed layout and offers no counter. Remove {resources.reserved(pool).counter}"


def _audio_needs_gpus(pool: PoolSpec) -> str:
    every = resources.reserved(pool)
    return f"{every.audio} is the audio function of a card that you have. Ask for at least as many of {every.gpus}"
