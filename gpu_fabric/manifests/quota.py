"""A tenant's quota: a ResourceQuota that counts, and the admission policies that leave no way around it.

Users' text reaches these expressions only as names and labels, whose alphabets have no quote or backslash.
"""

import json
from collections.abc import Mapping
from typing import NamedTuple

from gpu_fabric import hardware
from gpu_fabric.formats.plain_data import value_at
from gpu_fabric.manifests.common import Object, admission_policy, kube_object
from gpu_fabric.manifests.policies import CLAIM_RULES, GUEST_CONDITIONS, VM_RULES, policy_spec, resource_rule
from gpu_fabric.plan.publishers import PUBLISHERS, Interface, RunBy
from gpu_fabric.spec import names, own_dra, resources
from gpu_fabric.spec.base.marks import PLACEHOLDER
from gpu_fabric.spec.pool_keys import PoolKeys
from gpu_fabric.spec.publishing import BOARD_GPUS, LONGEST_RESOURCE_NAME
from gpu_fabric.spec.quota import QuotaSpec

_COMPONENT = "quota"
_POD = resource_rule("", "pods", "CREATE")
# The policy that reads the pools lets a request pass on an error, and a huge one could exceed its cost limit.
_MOST_NAMES = 256

_IS_POD = "request.kind.kind == 'Pod'"
_IS_CLAIM = "request.kind.group == 'resource.k8s.io'"
_SPEC = (
    "request.kind.kind == 'VirtualMachine' ? dyn(object).spec.?template.?spec.orValue({}) : "
    "request.kind.kind == 'ResourceClaimTemplate' ? dyn(object).spec.spec : dyn(object).spec"
)
_LIMITS = "c.?resources.?limits.orValue({})"
_INIT = "variables.spec.?initContainers.orValue([])"
_REQUESTS = "variables.spec.?devices.?requests.orValue([])"
_VM_DEVICES = " + ".join(f"variables.spec.?domain.?devices.?{key}.orValue([])" for key in ("gpus", "hostDevices"))
# The names that an object asks for, in groups: a container's limits, a request's classes, a VM's devices.
_ASKED = (
    f"{_IS_POD} ? dyn((variables.spec.containers + {_INIT}).map(c, {_LIMITS})) : "
    f"{_IS_CLAIM} ? dyn({_REQUESTS}.map(r, has(r.exactly) ? [r.exactly.deviceClassName] : "
    "r.?firstAvailable.orValue([]).map(s, s.deviceClassName))) : "
    f"dyn([({_VM_DEVICES}).map(d, d.?deviceName.orValue(''))])"
)


class _Names(NamedTuple):
    """The resources and DeviceClasses of one pool, in any mode and with any publisher."""

    gpus: list[str]
    switches: list[str]
    others: list[str]  # the pool's own policies tie these to its GPUs


def quota_objects(quota: QuotaSpec, pools: Mapping[str, PoolKeys]) -> dict[str, Object]:
    """A GpuQuota's children by role. `pools` has those that it names."""
    by_pool = {name: _names_of(pools[name]) for name in sorted(quota.gpus)}
    allowed = json.dumps(sorted({name for each in by_pool.values() for part in each for name in part}))
    policies = {
        "requests": _requests_policy(quota, by_pool, allowed),
        "pools": _pools_policy(quota, [pools[name] for name in by_pool], allowed),
        "totals": _totals_policy(quota, by_pool),
    }
    hard = {_quota_key(name): str(limit) for name, limit in _limits(quota, by_pool, pools).items()}
    objects = {
        "quota": kube_object("v1", "ResourceQuota", names.QUOTA, _COMPONENT, quota.namespace, spec={"hard": hard})
    }
    for role, spec in policies.items():
        spec["matchConstraints"]["namespaceSelector"] = {
            "matchLabels": {"kubernetes.io/metadata.name": quota.namespace}
        }
        policy, binding = admission_policy(f"{names.QUOTA}.{role}.{quota.namespace}", _COMPONENT, spec)
        if "paramKind" in spec:
            binding["spec"]["paramRef"] = {"selector": {}, "parameterNotFoundAction": "Allow"}
        objects |= {f"{role}-policy": policy, f"{role}-policy-binding": binding}
    return objects


def pool_from(name: str, spec: Object) -> PoolKeys:
    """As much of a GpuPool's spec as a quota follows from. The rest may be of a later release."""
    keys = {key: spec.get(key) for key in ("workload", "containerGpus")}
    keys["nodeSelector"] = spec.get("nodeSelector") or {PLACEHOLDER: "true"}
    keys["devices"] = {"ids": value_at(spec, "devices", "ids")}
    keys["devicePlugin"] = {"resourceName": value_at(spec, "devicePlugin", "resourceName")}
    return PoolKeys.parse(keys | {"name": name})


def _names_of(pool: PoolKeys) -> _Names:
    plugin_on = pool.device_plugin.model_copy(update={"enabled": None})
    every = resources.reserved(pool.model_copy(update={"device_plugin": plugin_on}))
    gpus = [every.gpus, *every.partitions.values(), resources.device_class(pool)]
    gpus.append(resources.NVIDIA_GPU if pool.workload == "container" or pool.container_gpus else None)
    switches = every.nvswitches, own_dra.class_of(pool, "nvswitch")
    others = every.counter, every.audio, own_dra.class_of(pool, "audio")
    return _Names(*(list(filter(None, part)) for part in (gpus, switches, others)))


def _quota_key(name: str) -> str:
    return f"requests.{name}" if "/" in name else f"{name}.deviceclass.resource.k8s.io/devices"


def _limits(quota: QuotaSpec, by_pool: Mapping[str, _Names], pools: Mapping[str, PoolKeys]) -> dict[str, int]:
    """The limit of each name alone. Switches come only with a share that holds a board, since one spoils it."""
    limits: dict[str, int] = {}
    for pool, own in by_pool.items():
        boards = quota.gpus[pool] // BOARD_GPUS if BOARD_GPUS in (quota.sizes or [BOARD_GPUS]) else 0
        switches = boards * max(hardware.switch_counts(pools[pool].devices.ids))
        for part, limit in ((own.gpus, quota.gpus[pool]), (own.switches, switches)):
            limits |= {name: min(limit, limits.get(name, limit)) for name in part}
    return limits


def _share(quota: QuotaSpec) -> str:
    shares = ", ".join(f"{count} GPUs of pool {pool}" for pool, count in sorted(quota.gpus.items()))
    return f"the GPU quota of namespace {quota.namespace} has {shares or 'no pool'}"


def _first(condition: str) -> str:
    """CEL: a list with, at [0][0], the first name `n` in the object for which `condition` holds; empty without one."""
    return f"variables.asked.map(u, u.filter(n, {condition})).filter(u, size(u) > 0)"


def _requests_policy(quota: QuotaSpec, by_pool: Mapping[str, _Names], allowed: str) -> Object:
    """Closes every name of ours that the quota does not count, whether or not its pool exists yet, and checks sizes."""
    is_gpu = f"n.startsWith('{names.GROUP}/') || n.contains('.{names.GROUP}') || n.matches('(gpu|mig)[.]nvidia[.]com$')"
    counted = json.dumps(sorted({name for each in by_pool.values() for name in each.gpus}))
    in_limits = f"{counted}.map(n, quantity(string({_LIMITS}[?n].orValue('0'))).asInteger()).sum()"
    lasting = f"(variables.spec.containers + {_INIT}.filter(c, c.?restartPolicy.orValue('') == 'Always'))"
    exactly = f"{_REQUESTS}.filter(r, r.?exactly.?deviceClassName.orValue('') in variables.counted)"
    variables = {"spec": _SPEC, "asked": _ASKED, "closed": _first(f"({is_gpu}) && !(n in {allowed})")}
    checks = [
        (
            f"variables.asked.map(u, size(u)).sum() <= {_MOST_NAMES}",
            f"{_share(quota)}, and admits nothing that names over {_MOST_NAMES} resources. Ask for fewer",
        )
    ]
    if quota.sizes and by_pool:
        variables["counted"] = counted
        variables["sizes"] = (
            f"{_IS_POD} ? [{lasting}.map(c, {in_limits}).sum()] + {_INIT}.map(c, {in_limits}) : "
            f"{_IS_CLAIM} ? [{exactly}.map(r, int(r.exactly.?count.orValue(-1000))).sum()] : "
            "[size(variables.asked[0].filter(n, n in variables.counted))]"
        )
        no_alternative = f"r.?firstAvailable.orValue([]).all(s, !(s.deviceClassName in {counted}))"
        checks.append(
            (
                f"variables.sizes.all(n, n in {[0, *quota.sizes]}) && "
                f"(!({_IS_CLAIM}) || {_REQUESTS}.all(r, {no_alternative}))",
                f"the GPU quota of namespace {quota.namespace} allows {' or '.join(map(str, quota.sizes))} GPUs in one "
                "VM, pod or claim. Ask for exactly so many",
            )
        )
        checks.append(
            (
                "size(variables.spec.?resourceClaims.orValue([])) <= 1",
                f"the GPU quota of namespace {quota.namespace} limits the GPUs of one VM or pod, and cannot add up "
                "several claims. Ask for all of its devices in one claim",
            )
        )
    spec = policy_spec([_POD, *VM_RULES, *CLAIM_RULES], GUEST_CONDITIONS, variables, checks)
    closed = f"variables.closed[0][0] + ' is closed to this namespace: {_share(quota)}. Ask for a resource of those'"
    spec["validations"].insert(0, {"expression": "size(variables.closed) == 0", "messageExpression": closed})
    return spec


def _pools_policy(quota: QuotaSpec, named: list[PoolKeys], allowed: str) -> Object:
    """Reads each live pool, for the names that do not say whose they are: a `resourceName`, and nvidia.com/gpu."""
    suffixes = json.dumps(["", *(f"-{each}" for each in resources.SUFFIXES)])
    longest = LONGEST_RESOURCE_NAME - max(map(len, resources.SUFFIXES)) - 1
    stem = f"variables.base.substring(0, variables.base.indexOf('/') + {longest - resources.DIGEST_LENGTH})"
    reaches = (
        f"(variables.forVms && ({suffixes}.exists(s, n == variables.base + s) || "
        f"(size(variables.base.split('/')[1]) > {longest} && n.startsWith({stem})))) || "
        "(variables.forContainers && (n.startsWith('nvidia.com/gpu') || n.startsWith('nvidia.com/mig-')))"
    )
    # A class of NVIDIA's DRA driver cannot tell its pool's nodes from those of another.
    by_nvidia = [p.name for p in PUBLISHERS.values() if p.interface is Interface.DRA and p.run_by is not RunBy.AGENT]
    selector, theirs = "variables.spec.?nodeSelector.orValue({})", "dyn(params).spec.nodeSelector"
    selectors = json.dumps([pool.node_selector for pool in named])
    variables = {
        "spec": _SPEC,
        "asked": _ASKED,
        "pool": "string(params.metadata.name)",
        "base": f"string(dyn(params).spec.?devicePlugin.?resourceName.orValue('{names.GROUP}/' + variables.pool))",
        "forVms": "dyn(params).spec.?workload.orValue('') != 'container'",
        "forContainers": "!variables.forVms || dyn(params).spec.?containerGpus.orValue(0) > 0",
        "uncounted": _first(f"({reaches}) && !(n in {allowed})"),
        "reaches": f"size({_first(reaches)}) > 0 || (size(variables.spec.?resourceClaims.orValue([])) > 0 && "
        f"dyn(params).?status.?publisher.orValue('') in {json.dumps(by_nvidia)})",
        "keptOff": f"{selector}[?'{names.POOL_LABEL}'].orValue(variables.pool) != variables.pool || "
        f"{theirs}.exists(k, {selector}[?k].orValue({theirs}[k]) != {theirs}[k])",
        "inOwnPool": f"dyn({selectors}).exists(s, s.all(k, k in {selector} && {selector}[k] == s[k]))",
    }
    is_named = f"variables.pool in {json.dumps([pool.name for pool in named])}"
    spec = policy_spec([_POD, *VM_RULES], GUEST_CONDITIONS, variables, [])
    spec["validations"] = [
        {
            "expression": f"{is_named} || !variables.reaches || variables.keptOff || "
            "(variables.inOwnPool && size(variables.uncounted) == 0)",
            "messageExpression": "'this could get GPUs of pool ' + variables.pool + ', which is closed to this "
            f"namespace: {_share(quota)}. Ask for a resource of those, with the nodeSelector of its pool'",
        },
        {
            "expression": f"!({is_named}) || size(variables.uncounted) == 0",
            "messageExpression": f"'the GPU quota of namespace {quota.namespace} does not count ' + "
            "variables.uncounted[0][0] + '. If pool ' + variables.pool + ' has changed, apply its GpuQuota again'",
        },
    ]
    # Without the CRD there is no pool, and the namespace's other pods must still start.
    return spec | {"failurePolicy": "Ignore", "paramKind": {"apiVersion": names.API_VERSION, "kind": "GpuPool"}}


def _totals_policy(quota: QuotaSpec, by_pool: Mapping[str, _Names]) -> Object:
    """Limits the sum over each pool's names, which a ResourceQuota cannot.

    Before it admits a pod or a claim, the API server adds it to the quota's status, in a write that fails if another
    came between. Refusing that write refuses the request, so that not even two at once can pass the sum.
    """

    def total(side: str, own: _Names) -> str:
        used = f"dyn({side}).?status.?used[?k].orValue('0')"
        return f"{json.dumps(list(map(_quota_key, own.gpus)))}.map(k, quantity(string({used})).asInteger()).sum()"

    rule = resource_rule("", "resourcequotas/status", "UPDATE") | {"resourceNames": [names.QUOTA]}
    spec = policy_spec([rule], {"admission": "request.userInfo.username == 'system:apiserver'"}, {}, [])
    spec["validations"] = [
        {
            "expression": f"{total('object', own)} <= {quota.gpus[pool]} || "
            f"{total('object', own)} <= {total('oldObject', own)}",
            "messageExpression": f"'the GPU quota of namespace {quota.namespace} has {quota.gpus[pool]} GPUs of pool "
            f"{pool}, and ' + string({total('oldObject', own)}) + ' are in use. Stop a VM, or ask for fewer'",
            "reason": "Forbidden",
        }
        for pool, own in by_pool.items()
    ] or [{"expression": "true"}]  # a policy needs one
    return spec
