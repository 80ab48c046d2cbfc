"""What our own DRA driver needs for one pool: its DeviceClasses, and the admission policy for claims on them.

The agent is the driver, so there is no pod. A pool's name has no quote or backslash, and is safe in an expression.
"""

import json
from collections.abc import Iterator, Mapping
from typing import get_args

from gpu_fabric.manifests.claims import claim_spec
from gpu_fabric.manifests.common import Object, admission_policy, kube_object
from gpu_fabric.manifests.policies import CLAIM_DEVICES, CLAIM_RULES, policy_spec
from gpu_fabric.manifests.publishers.dra_classes import DRA_API
from gpu_fabric.spec import names, own_dra, roles
from gpu_fabric.spec.pool import PoolSpec
from gpu_fabric.spec.publishing import PARTITION_SIZES

_COMPONENT = "dra-driver"
_CLAIMS_ANNOTATION = f"{names.GROUP}/claims.v1"
_TYPES: tuple[own_dra.DeviceType, ...] = get_args(own_dra.DeviceType)

_REQUESTS = f"{CLAIM_DEVICES}.?requests.orValue([])"
_CLASS = "r.?exactly.?deviceClassName.orValue('')"


def own_dra_objects(pool: PoolSpec) -> dict[str, Object]:
    """A DraDriver's children, by role. The roles are the same in every mode."""
    policy, binding = admission_policy(f"gpu-fabric-claim-requests-{pool.name}", _COMPONENT, _claim_policy(pool))
    classes = {"device-class" if each == "gpu" else f"{each}-device-class": _class(pool, each) for each in _TYPES}
    return classes | {"claim-policy": policy, "claim-policy-binding": binding}


def own_dra_annotations(pool: PoolSpec) -> dict[str, str]:
    """For the DraDriver: which claims its policy admits. The mode that decides it may be another stack's."""
    return {_CLAIMS_ANNOTATION: "partitions" if _is_partitioned(pool) else "any"}


def own_dra_mismatch(pool: PoolSpec, annotations: Mapping[str, str]) -> str | None:
    """Why the policy of the DraDriver with these annotations does not suit the pool as it is now, with the fix."""
    wanted = own_dra_annotations(pool)[_CLAIMS_ANNOTATION]
    if annotations.get(_CLAIMS_ANNOTATION, wanted) == wanted:
        return None
    return (
        f"the admission policy for claims was rendered for another fabricManager.mode (now {roles.fabric_mode(pool)}); "
        f"run `pulumi up` in the stack that declares the DraDriver of pool {pool.name}. A pool's `dra` key cannot see "
        "a FabricManagerPolicy that is declared on its own: declare both one way"
    )


def _is_partitioned(pool: PoolSpec) -> bool:
    return roles.fabric_mode(pool) == "shared-nvswitch"


def _class(pool: PoolSpec, device_type: own_dra.DeviceType) -> Object:
    own = f"device.attributes['{own_dra.DRIVER}']"
    expression = (
        f"device.driver == '{own_dra.DRIVER}' && {own}.{own_dra.POOL} == '{pool.name}'"
        f" && {own}.{own_dra.TYPE} == '{device_type}'"
    )
    spec = {"selectors": [{"cel": {"expression": expression}}]}
    return kube_object(DRA_API, "DeviceClass", own_dra.class_of(pool, device_type), _COMPONENT, spec=spec)


def _claim_policy(pool: PoolSpec) -> Object:
    ours = json.dumps([own_dra.class_of(pool, each) for each in _TYPES])
    asks = f"{_CLASS} in {ours} || r.?firstAvailable.orValue([]).exists(s, s.deviceClassName in {ours})"
    variables = {
        "requests": _REQUESTS,
        "constraints": f"{CLAIM_DEVICES}.?constraints.orValue([])",
        "gpus": f"variables.requests.filter(r, {_CLASS} == '{own_dra.class_of(pool, 'gpu')}')",
    }
    no_admin_access = (
        f"variables.requests.all(r, !({_CLASS} in {ours}) || !r.exactly.?adminAccess.orValue(false))",
        "a device on vfio has one user, and adminAccess would hand out one that a VM holds. Remove it",
    )
    checks = _partition_checks(pool) if _is_partitioned(pool) else _audio_checks(pool)
    return policy_spec(
        CLAIM_RULES, {"asks-for-devices": f"{_REQUESTS}.exists(r, {asks})"}, variables, [no_admin_access, *checks]
    )


def _partition_checks(pool: PoolSpec) -> Iterator[tuple[str, str]]:
    gpu_class = own_dra.class_of(pool, "gpu")
    others = json.dumps([own_dra.class_of(pool, each) for each in _TYPES if each != "gpu"])
    yield (
        f"variables.requests.all(r, !({_CLASS} in {others}))",
        f"pool {pool.name} is in shared-nvswitch mode, and offers only GPUs. Keep the requests for {gpu_class}",
    )
    asked = "variables.gpus.map(r, int(r.exactly.?count.orValue(0))).sum()"
    yield (
        f"{_no_alternative(gpu_class)} && {asked} in {list(PARTITION_SIZES)}",
        f"a claim gets exactly one partition of pool {pool.name}: {', '.join(map(str, PARTITION_SIZES[:-1]))} or "
        f"{PARTITION_SIZES[-1]} GPUs, with no firstAvailable or allocationMode All. For 2, {_shape(gpu_class, 2)}",
    )
    for size in PARTITION_SIZES:
        covers = (
            "(size(c.?requests.orValue([])) == 0 ? variables.requests.map(r, r.name) : c.requests)"
            f".map(n, variables.gpus.exists(r, r.name == n)) == {json.dumps([True] * size)}"
        )
        matched = f"c.?matchAttribute.orValue('') == '{own_dra.qualified(own_dra.partition(size))}'"
        whole = f"size(variables.gpus) == {size} && variables.constraints.exists(c, {matched} && {covers})"
        single = "variables.gpus.all(r, r.exactly.?count.orValue(0) == 1)"
        yield (
            f"{asked} != {size} || ({single} && {whole})",
            f"pool {pool.name} grants whole partitions, with one request for each GPU and one constraint on just "
            f"those. For {size}, {_shape(gpu_class, size)}",
        )


def _audio_checks(pool: PoolSpec) -> Iterator[tuple[str, str]]:
    audio, card = own_dra.class_of(pool, "audio"), own_dra.qualified(own_dra.CARD)
    covered = "(size(c.?requests.orValue([])) == 0 ? variables.requests.map(r, r.name) : c.requests)"
    with_gpu = f"r.name in {covered} && variables.gpus.exists(g, g.name in {covered})"
    yield (
        f"{_no_alternative(audio)} && variables.requests.all(r, {_CLASS} != '{audio}' || "
        f"variables.constraints.exists(c, c.?matchAttribute.orValue('') == '{card}' && {with_gpu}))",
        f"{audio} is the audio function of a card that you have. For one card, "
        + _writing(claim_spec(own_dra.class_of(pool, "gpu"), 1, partitioned=False, audio=1)),
    )


def _no_alternative(device_class: str) -> str:
    return f"variables.requests.all(r, r.?firstAvailable.orValue([]).all(s, s.deviceClassName != '{device_class}'))"


def _shape(gpu_class: str, size: int) -> str:
    return _writing(claim_spec(gpu_class, size, partitioned=True))


def _writing(spec: Object) -> str:
    return f"write devices: {json.dumps(spec['devices'])}"
