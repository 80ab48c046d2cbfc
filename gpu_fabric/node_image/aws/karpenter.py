"""Karpenter's EC2NodeClass and NodePool."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gpu_fabric.formats.plain_data import value_at, without_empty
from gpu_fabric.node_image.aws import amis, launch
from gpu_fabric.node_image.merge.user_data import UserData
from gpu_fabric.node_image.rendering import Pool
from gpu_fabric.node_image.result import NodeImage
from gpu_fabric.node_image.systems import bottlerocket, nodeadm
from gpu_fabric.spec import Problem, SpecError
from gpu_fabric.spec.needs import who_sets

_POOL_LABEL = "karpenter.sh/nodepool"
_TYPE_LABEL = "node.kubernetes.io/instance-type"
_NEVER_SET = re.compile(r"eks\.amazonaws\.com/.*|kubernetes\.io/hostname")
_BOOTS_TWICE = (
    "is bare metal, which boots slowly, and Bottlerocket boots twice before it registers. Karpenter deletes a node "
    "that has not registered in 15 minutes; if yours take longer, use a managed node group"
)
_MOVE_IT = "is replaced by Karpenter; give labels in nodeImage.labels and taints in `taints`"


@dataclass(frozen=True)
class KarpenterObjects:
    """Two Kubernetes objects as plain data, to change further or apply."""

    node_class: dict[str, Any]
    node_pool: dict[str, Any]
    image: NodeImage
    """The user data and the warnings. Its labels and taints are on the NodePool instead."""


def karpenter_objects(
    pool: Pool,
    instance_types: str | Sequence[str],
    *,
    cluster_name: str,
    role: str,
    replicas: int | None = None,
    user_data: UserData | None = None,
    taints: Sequence[str] | None = None,
    kubernetes_version: str | None = None,
    ami: amis.Ami | None = None,
    look_up: bool = False,
    session: Any = None,
) -> KarpenterObjects:
    """The pool's EC2NodeClass and NodePool. Raises `SpecError`.

    Subnets and security groups are those tagged karpenter.sh/discovery=`cluster_name`; `role` is the nodes' IAM role.
    `replicas` keeps that many nodes. The other arguments are those of `managed_node_group`.
    """
    resolved = launch.resolve(
        pool,
        instance_types,
        kubernetes_version=kubernetes_version,
        taints=taints,
        ami=ami,
        look_up=look_up,
        session=session,
    )
    needs = resolved.needs
    # A --register-with-taints of ours would replace Karpenter's own.
    image = launch.render_for_ec2(replace(needs, labels={}, taints=()), user_data, joined_by="Karpenter")
    problems = [*_argument_problems(cluster_name, role, replicas), *_selector_problems(resolved), *_replaced(image)]
    if problems:
        raise SpecError(problems, f"pool {needs.pool.name}")
    metal = [name for name in resolved.instance_types if "metal" in name]
    if metal and value_at(image.data, *bottlerocket.REBOOT):
        image = replace(image, warnings=[*image.warnings, Problem(("instance_types",), _BOOTS_TWICE, metal)])
    if replicas is None and needs.pool.workload != "container":
        advice = "is unset, and Karpenter launches no node for a resource that it does not know; set it"
        image = replace(image, warnings=[*image.warnings, Problem(("replicas",), advice)])
    name = needs.pool.node_selector.get(_POOL_LABEL, f"gpu-fabric-{needs.pool.name}")
    discovery = {"karpenter.sh/discovery": cluster_name}
    node_class = {
        "amiFamily": "Bottlerocket" if image.os == "bottlerocket" else "AL2023",
        "amiSelectorTerms": [_ami_term(resolved)],
        "role": role,
        "securityGroupSelectorTerms": [{"tags": dict(discovery)}],
        "subnetSelectorTerms": [{"tags": dict(discovery)}],
        "userData": image.text,
    }
    return KarpenterObjects(
        {"apiVersion": "karpenter.k8s.aws/v1", "kind": "EC2NodeClass", "metadata": {"name": name}, "spec": node_class},
        {
            "apiVersion": "karpenter.sh/v1",
            "kind": "NodePool",
            "metadata": {"name": name},
            "spec": _node_pool(resolved, name, replicas),
        },
        image,
    )


def _ami_term(resolved: launch.Launch) -> dict[str, str]:
    """The EC2NodeClass's AMI selector term. Never an alias, which picks the NVIDIA variant whatever the pool says."""
    if resolved.ami:
        return {"id": resolved.ami.id}
    return {"ssmParameter": f"{amis.ssm_folder(resolved.needs.image, resolved.kubernetes_version)}/image_id"}


def _node_pool(resolved: launch.Launch, name: str, replicas: int | None) -> dict[str, Any]:
    needs = resolved.needs
    selected = {key: [value] for key, value in needs.pool.node_selector.items() if who_sets(key) == "platform"}
    selected.pop(_POOL_LABEL, None)
    required = {"karpenter.sh/capacity-type": ["on-demand"], _TYPE_LABEL: resolved.instance_types} | selected
    template = {
        "expireAfter": "Never",
        "nodeClassRef": {"group": "karpenter.k8s.aws", "kind": "EC2NodeClass", "name": name},
        "requirements": [{"key": key, "operator": "In", "values": values} for key, values in sorted(required.items())],
        "startupTaints": [taint.to_data() for taint in needs.taints],
        "taints": [taint.to_data() for taint in resolved.taints],
    }
    # A VM with a GPU cannot migrate, so only an empty node may be taken away.
    budgets = [{"nodes": str(needs.pool.max_unavailable)}, {"nodes": "0", "reasons": ["Drifted", "Underutilized"]}]
    return without_empty(
        {
            "disruption": {"budgets": budgets, "consolidateAfter": "30m", "consolidationPolicy": "WhenEmpty"},
            "replicas": replicas,
            "template": {"metadata": {"labels": needs.labels}, "spec": template},
        }
    )


def _argument_problems(cluster_name: object, role: object, replicas: object) -> Iterator[Problem]:
    for key, value in (("cluster_name", cluster_name), ("role", role)):
        if not isinstance(value, str) or not value.strip():
            yield Problem((key,), "is empty or not text; give the name (for a Pulumi Output, call this in its apply)")
    if replicas is not None and (type(replicas) is not int or replicas < 0):
        yield Problem(("replicas",), "is not a number of nodes; write a whole number, 0 or more", str(replicas))


def _selector_problems(resolved: launch.Launch) -> Iterator[Problem]:
    selector = resolved.needs.pool.node_selector
    for key, value in selector.items():
        if _NEVER_SET.fullmatch(key):
            yield Problem(("nodeSelector", key), "matches no node that Karpenter launches; use another label", value)
    if _TYPE_LABEL in selector and resolved.instance_types != [selector[_TYPE_LABEL]]:
        fix = f"differs from {selector[_TYPE_LABEL]} in nodeSelector; make them agree"
        yield Problem(("instance_types",), fix, resolved.instance_types)


def _replaced(image: NodeImage) -> Iterator[Problem]:
    for table in ("node-labels", "node-taints"):
        if given := value_at(image.data, "settings", "kubernetes", table):
            yield Problem(("settings", "kubernetes", table), _MOVE_IT, given)
    for flag in value_at(image.data, *nodeadm.FLAGS) or ():
        if str(flag).startswith("--register-with-taints"):
            yield Problem(nodeadm.FLAGS, "would replace Karpenter's taints; give yours in `taints`", flag)
