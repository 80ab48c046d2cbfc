"""The instance types, AMI and taints of a launch, resolved alike for a managed node group and for Karpenter."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gpu_fabric.node_image.aws import amis, instance_types
from gpu_fabric.node_image.merge.user_data import UserData
from gpu_fabric.node_image.rendering import EC2_LIMIT_BYTES, Pool, check_ec2_limit, pool_needs, render_needs
from gpu_fabric.node_image.result import NodeImage
from gpu_fabric.spec import Problem, SpecError
from gpu_fabric.spec.boot.taints import parse as parse_taints
from gpu_fabric.spec.needs import STARTUP_TAINT, Needs, Taint

_ROOM_FOR_BOOTSTRAP = 4096  # the cluster's certificate and kubelet settings, which EKS or Karpenter adds


@dataclass(frozen=True)
class Launch:
    needs: Needs
    instance_types: list[str]
    kubernetes_version: str | None
    ami: amis.Ami | None
    taints: tuple[Taint, ...]
    """The user's own, which stay."""


def resolve(
    pool: Pool,
    types: str | Sequence[str],
    *,
    kubernetes_version: str | None,
    taints: Sequence[str] | None,
    ami: amis.Ami | None,
    look_up: bool,
    session: Any,
) -> Launch:
    needs, names = pool_needs(pool), instance_types.tidy(types)
    kubernetes_version = amis.kubernetes_release(needs.image, kubernetes_version)
    if ami is None:
        amis.al2023_date(needs.image)
    own_taints = _own_taints(taints)
    if look_up:
        instance_types.preflight(needs.pool, names, session=session)
        ami = ami or amis.look_up_ami(needs.pool, kubernetes_version=kubernetes_version, session=session)
    elif problems := list(instance_types.problems_by_name(needs.pool, names)):
        raise SpecError(problems, f"pool {needs.pool.name}")
    if ami is not None:
        if not (isinstance(ami, amis.Ami) and re.fullmatch("ami-[0-9a-f]{8,17}", str(ami.id))):
            raise SpecError(
                [Problem(("ami",), 'is not an AMI; write Ami("ami-0123456789abcdef0", "1.66.0")', str(ami))]
            )
        # The version that boots decides which settings are safe, so the pool is checked again.
        needs = pool_needs(needs.pool.to_data() | {"nodeImage": needs.image.to_data() | {"version": ami.version}})
    return Launch(needs, names, kubernetes_version, ami, own_taints)


def render_for_ec2(needs: Needs, user_data: UserData | None, *, joined_by: str | None) -> NodeImage:
    """The node settings, held to EC2's size limit. `joined_by` names who adds the bootstrap settings, if anyone."""
    image = render_needs(needs, user_data)
    check_ec2_limit(image.text)
    size = len(image.text.encode())
    if joined_by and size > EC2_LIMIT_BYTES - _ROOM_FOR_BOOTSTRAP:
        advice = f"is {size} bytes, and with what {joined_by} adds it may pass EC2's {EC2_LIMIT_BYTES}; shorten it"
        return replace(image, warnings=[*image.warnings, Problem(("user_data",), advice)])
    return image


def _own_taints(given: Sequence[str] | None) -> tuple[Taint, ...]:
    listed = [given] if isinstance(given, str | bytes) or not isinstance(given, Collection) else given
    texts = [text for text in listed if isinstance(text, str)]
    others = [] if given is None else [each for each in listed if not isinstance(each, str)]
    found, problems = parse_taints([*dict.fromkeys(text.strip() for text in texts), *others], ("taints",))
    fix = "is the start-up taint; remove it, and use nodeImage.startupTaint"
    problems += [Problem(("taints",), fix, str(taint)) for taint in found if taint.key == STARTUP_TAINT.key]
    if problems:
        raise SpecError(problems)
    return tuple(found)
