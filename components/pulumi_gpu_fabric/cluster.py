"""GpuPassthroughCluster."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Unpack

import pulumi

from gpu_fabric.manifests.cluster import render
from gpu_fabric.manifests.common import Object, revision_of
from gpu_fabric.manifests.installation import access, crds
from gpu_fabric.manifests.installation import objects as installation
from gpu_fabric.manifests.monitoring import objects as monitoring
from gpu_fabric.spec import ClusterSpec, Problem, SpecError
from gpu_fabric.spec.base.model import Model, fold
from gpu_fabric.spec.cluster import DeploymentOptions, Installation
from gpu_fabric.spec.quota import QuotaSpec
from gpu_fabric.spec.standalone import StandalonePool
from pulumi_gpu_fabric import _inputs, _objects, _preview, _registry
from pulumi_gpu_fabric._component import Component
from pulumi_gpu_fabric.args import GpuPassthroughClusterArgs
from pulumi_gpu_fabric.outputs import ByPool, PoolDetails, PoolStatus
from pulumi_gpu_fabric.pool import Foundation, InlinePool
from pulumi_gpu_fabric.quota import InlineQuota


class GpuPassthroughCluster(Component):
    """Turns the NVIDIA nodes of a Kubernetes cluster into hosts for GPU virtual machines. A cluster has one."""

    namespace: pulumi.Output[str]
    """The namespace of gpu-fabric's pods, for an image pull Secret or for pools in other stacks."""
    pools: pulumi.Output[dict[str, PoolDetails]]
    """By pool name: resource names, selector, tolerations and node settings."""
    details: pulumi.Output[dict[str, PoolDetails]]
    """The same as `pools`. In other languages than Python, this one is typed."""
    status: pulumi.Output[dict[str, PoolStatus]]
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
        arguments.warn(ClusterSpec.warnings, provisional.accept_warnings, self)

        def objects_from(
            function: Callable[[Installation], _objects.Objects], keys: Iterable[str]
        ) -> dict[str, Object]:
            return arguments.render(function, only=keys)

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

        async def declared() -> list[Object] | None:
            known = await arguments.as_far_as_known()
            return render(known) if known else None

        _preview.announce(self, children["namespace"], declared)

        agent_revision = arguments.derive(
            lambda given: revision_of(installation.workload_objects(given)["agent"]), only=every_key
        )
        if isinstance(agent_revision, pulumi.Output):
            agent_revision = pulumi.Output.unsecret(agent_revision)  # only a digest, and the pools stay readable
        raw = {fold(key): value for key, value in arguments.raw.items()}
        options = {key: raw[fold(key)] for key in DeploymentOptions.model_fields if fold(key) in raw}
        foundation = Foundation(children["namespace"], children["controller"], children["installation"])
        pools = {}
        for pool, given in zip(provisional.pools, raw.get("pools") or (), strict=True):
            own = _inputs.Arguments(StandalonePool, {**_as_data(given), **options}, f"pool {pool.name} of {title}")
            child = f"{resource_name}-pool-{pool.name}"
            pools[pool.name] = InlinePool(child, own, self, foundation, agent_revision)

        declared_pools = arguments.derive(lambda given: {pool.name: pool for pool in given.pools}, only=["pools"])
        for index, (quota, given) in enumerate(zip(provisional.quotas, raw.get("quotas") or (), strict=True)):
            share = _inputs.Arguments(QuotaSpec, _as_data(given), f"quotas[{index}] of {title}")
            if share.has_outputs:
                fix = "names a resource here, so it cannot be an Output; give a plain value, or declare a GpuQuota"
                raise pulumi.RunError(str(SpecError([Problem(("quotas", index, "namespace"), fix)], title)))
            InlineQuota(
                f"{resource_name}-quota-{quota.namespace}", share, self, declared_pools, foundation.installation
            )

        namespace = arguments.derive(lambda given: given.namespace, only=["namespace"])
        details = {name: pool.pool for name, pool in pools.items()}
        self._finish(
            namespace=children["namespace"].urn.apply(lambda _: namespace),
            pools=details,
            details=details,
            status={name: pool.status for name, pool in pools.items()},
        )
        for by_pool in ("pools", "details", "status"):  # last, since Pulumi copies a mapping into a plain dict
            setattr(self, by_pool, getattr(self, by_pool).apply(ByPool))


def _as_data(pool: Mapping[str, Any] | Model) -> Mapping[str, Any]:
    return pool.to_data() if isinstance(pool, Model) else pool
