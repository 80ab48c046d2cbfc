"""Arguments for a launch template and an EKS managed node group."""

import base64
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic.alias_generators import to_camel, to_pascal, to_snake

from gpu_fabric.formats.plain_data import value_at
from gpu_fabric.node_image.aws import amis, eks_toml, launch
from gpu_fabric.node_image.merge.user_data import UserData
from gpu_fabric.node_image.rendering import Pool
from gpu_fabric.node_image.result import NodeImage
from gpu_fabric.spec import Problem, SpecError

_GROUP_LABEL = "eks.amazonaws.com/nodegroup"
_JOIN_SETTINGS = {
    "bottlerocket": (("settings", "kubernetes"), ("api-server", "cluster-certificate", "cluster-name")),
    "al2023": (("spec", "cluster"), ("apiServerEndpoint", "certificateAuthority", "cidr", "name")),
}


@dataclass(frozen=True)
class NodeGroupArguments:
    """The arguments that follow from the pool. You add the cluster, role, subnets, size and the template's ID."""

    launch_template: dict[str, Any]
    """Keyword arguments for pulumi_aws.ec2.LaunchTemplate."""
    node_group: dict[str, Any]
    """Keyword arguments for pulumi_aws.eks.NodeGroup."""
    image: NodeImage
    """The user data before encoding, and the warnings."""

    @property
    def api_launch_template(self) -> dict[str, Any]:
        """`LaunchTemplateData` for EC2's CreateLaunchTemplate."""
        return _respell(self.launch_template, to_pascal)

    @property
    def api_node_group(self) -> dict[str, Any]:
        """Parameters for EKS's CreateNodegroup."""
        return _respell(self.node_group, lambda key: to_camel(key.replace("node_group", "nodegroup")))


def managed_node_group(
    pool: Pool,
    instance_types: str | Sequence[str],
    *,
    user_data: UserData | None = None,
    taints: Sequence[str] | None = None,
    kubernetes_version: str | None = None,
    ami: amis.Ami | None = None,
    look_up: bool = False,
    session: Any = None,
) -> NodeGroupArguments:
    """Arguments for the pool's launch template and node group. Raises `SpecError`.

    `look_up` runs the preflight and pins the release that SSM names, through the boto3 `session` if given.
    With `ami` the template boots that image, EKS adds no bootstrap settings, and `user_data` must hold them.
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
    needs = replace(resolved.needs, taints=tuple(sorted({*resolved.needs.taints, *resolved.taints})))
    image = launch.render_for_ec2(needs, user_data, joined_by=None if ami else "EKS")
    if problems := list(_missing_join_settings(image) if ami else eks_toml.problems(image)):
        raise SpecError(problems, "the user data")
    template: dict[str, Any] = {
        "image_id": ami and ami.id,
        # Two hops, as in EKS's own template: with one, a pod cannot reach the metadata service.
        "metadata_options": {"http_endpoint": "enabled", "http_put_response_hop_limit": 2, "http_tokens": "required"},
        "user_data": base64.b64encode(image.text.encode()).decode(),
    }
    group: dict[str, Any] = {
        "instance_types": resolved.instance_types,
        "labels": image.labels,
        "node_group_name": needs.pool.node_selector.get(_GROUP_LABEL),
        "taints": [taint | {"effect": to_snake(taint["effect"]).upper()} for taint in image.taints],
        "update_config": {"max_unavailable": min(needs.pool.max_unavailable, 100)},
    }
    if ami is None:
        group["ami_type"] = amis.ami_type(needs.image)
        group["release_version"] = amis.full_release(needs.image)
        group["version"] = resolved.kubernetes_version
    return NodeGroupArguments(_given(template), _given(group), image)


def _missing_join_settings(image: NodeImage) -> Iterator[Problem]:
    table, keys = _JOIN_SETTINGS[image.os]
    for key in keys:
        if not value_at(image.data, *table, key):
            yield Problem((*table, key), "is needed to join, since EKS adds nothing for your own AMI; add it")


def _given(arguments: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in arguments.items() if value}


def _respell(arguments: Mapping[str, Any], spell: Callable[[str], str]) -> dict[str, Any]:
    return {
        spell(key): _respell(value, spell) if isinstance(value, dict) and key != "labels" else value
        for key, value in arguments.items()
    }
