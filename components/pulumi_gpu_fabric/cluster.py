"""GpuPassthroughCluster."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Unpack

import pulumi

from gpu_fabric.manifests.common import Object, revision_of
from gpu_fabric.manifests.installation import access, crds
from gpu_fabric.manifests.installation import objects as installation
from gpu_fabric.manifests.monitoring import objects as monitoring
from gpu_fabric.spec import ClusterSpec
from gpu_fabric.spec.base.model import Model, fold
from gpu_fabric.spec.cluster import DeploymentOptions, Installation
from gpu_fabric.spec.standalone import StandalonePool
from pulumi_gpu_fabric import _inputs, _objects, _registry
from pulumi_gpu_fabric._component import Component
from pulumi_gpu_fabric.args import GpuPassthroughClusterArgs
from pulumi_gpu_fabric.pool import InlinePool


class GpuPassthroughCluster(Component):
    """Turns the NVIDIA nodes of a Kubernetes cluster into hosts for GPU virtual machines. A cluster has one."""

    namespace: pulumi.Output[str]
    """The namespace of gpu-fabric's pods, for an image pull Secret or for pools in other stacks."""
    pools: pulumi.Output[dict[str, dict[str, Any]]]
    """By pool name: resource names, selector, tolerations and node settings."""
    status: pulumi.Output[dict[str, dict[str, Any]]]
    """By pool name: phase, node counts and GPU count when the update ended."""

    def __init__(
        self,
        resource_name: str,
        args: GpuPassthroughClusterArgs | None = None,
        opts: pulumi.ResourceOptions | None = None,
        **keywords: Unpack[GpuPassthroughClusterArgs],
    ) -> None:
        title = f"GpuPassthroughCluster {resource_name!r}"
        arguments = _inputs.Arguments(ClusterSpec, _inputs.merge(args, keywords, title), title)
        provisional = arguments.provisional
        super().__init__("GpuPassthroughCluster", resource_name, opts)
        arguments.warn(ClusterSpec.warnings, self)

        def objects_from(
            function: Callable[[Installation], _objects.Objects], keys: Iterable[str]
        ) -> dict[str, Object]:
            return _objects.render(arguments, function, only=keys)

        every_key = Installation.model_fields
        owner = f"{title} in stack {pulumi.get_project()}/{pulumi.get_stack()}"
        objects = (
            crds.definitions()
            | objects_from(lambda given: installation.foundation_objects(given, owner), ["namespace", "kubevirt"])
            | objects_from(monitoring.monitoring_objects, ["namespace", "monitoring"])
            | objects_from(installation.workload_objects, every_key)
        )
        objects["namespace"]["metadata"]["annotations"] = {access.owner_key(owner): owner}
        children = _objects.create(self, resource_name, objects, provisional)
        _registry.record(children["installation"])

        agent_revision = arguments.derive(
            lambda given: revision_of(installation.workload_objects(given)["agent"]), only=every_key
        )
        if isinstance(agent_revision, pulumi.Output):
            agent_revision = pulumi.Output.unsecret(agent_revision)  # only a digest, and the pools stay readable
        raw = {fold(key): value for key, value in arguments.raw.items()}
        options = {key: raw[fold(key)] for key in DeploymentOptions.model_fields if fold(key) in raw}
        pools = {}
        for pool, given in zip(provisional.pools, raw.get("pools") or (), strict=True):
            own = _inputs.Arguments(StandalonePool, {**_as_data(given), **options}, f"pool {pool.name} of {title}")
            child = f"{resource_name}-pool-{pool.name}"
            pools[pool.name] = InlinePool(child, own, self, children["installation"], agent_revision)

        namespace = arguments.derive(lambda given: given.namespace, only=["namespace"])
        self._finish(
            namespace=children["namespace"].urn.apply(lambda _: namespace),
            pools={name: pool.pool for name, pool in pools.items()},
            status={name: pool.status for name, pool in pools.items()},
        )


def _as_data(pool: Mapping[str, Any] | Model) -> Mapping[str, Any]:
    return pool.to_data() if isinstance(pool, Model) else pool
