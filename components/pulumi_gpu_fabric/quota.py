"""GpuQuota."""

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import pulumi

from gpu_fabric.manifests.common import Object
from gpu_fabric.manifests.quota import pool_from, quota_objects
from gpu_fabric.spec.cluster import DeploymentOptions
from gpu_fabric.spec.pool_keys import PoolKeys
from gpu_fabric.spec.quota import QuotaSpec
from pulumi_gpu_fabric import _inputs, _objects, _registry
from pulumi_gpu_fabric._component import Component
from pulumi_gpu_fabric.args import GpuQuotaArgs


class GpuQuota(Component):
    """A tenant's share of the pools, which the API server enforces. A namespace has one."""

    namespace: pulumi.Output[str]
    """The tenant's namespace, known once its quota is there. A VM that takes it from here comes after the quota."""

    def __init__(
        self,
        resource_name: str,
        args: GpuQuotaArgs | None = None,
        opts: pulumi.ResourceOptions | None = None,
        **keywords: Unpack[GpuQuotaArgs],
    ) -> None:
        title = f"GpuQuota {resource_name!r}"
        arguments = _inputs.Arguments(QuotaSpec, _inputs.merge(args, keywords, title), title)
        super().__init__("GpuQuota", resource_name, opts)
        if _objects.only_renders(self):
            raise pulumi.RunError(
                f"{title} must read its pools from the cluster, which `renderYamlToDirectory` rules out; "
                "move it into the cluster's `quotas` key"
            )
        reads = {name: self._read(resource_name, name) for name in arguments.provisional.gpus}
        specs = pulumi.Output.unsecret(pulumi.Output.all(*(read.spec for read in reads.values())))
        pools = specs.apply(lambda live: {name: pool_from(name, spec) for name, spec in zip(reads, live, strict=True)})
        self._build(resource_name, arguments, pools, list(reads.values()))

    def _read(self, prefix: str, pool: str) -> _objects.KubeObject:
        pool_now = _registry.once_made(_registry.prerequisites(self, pool=pool), pool)
        return _objects.read(self, f"{prefix}-pool-{pool}", "GpuPool", pool_now, secret=True)

    def _build(
        self,
        name: str,
        arguments: _inputs.Arguments[QuotaSpec],
        pools: pulumi.Input[Mapping[str, PoolKeys]],
        after: Sequence[pulumi.Resource],
    ) -> None:
        def sketch(quota: QuotaSpec) -> dict[str, Object]:
            return quota_objects(quota, {pool: pool_from(pool, {}) for pool in quota.gpus})

        namespace = arguments.derive(lambda quota: quota.namespace)
        if isinstance(namespace, str):
            _registry.declare(self, f"GpuQuota {name!r}", "GpuQuota", namespace, of="namespace")
        real: pulumi.Output[Any] = pulumi.Output.all(arguments.derive(lambda quota: quota), pools)
        objects = _objects.with_outputs(
            sketch(arguments.provisional), sketch(arguments.alternative), real.apply(lambda both: quota_objects(*both))
        )
        children = _objects.create(self, name, objects, DeploymentOptions(), after=after)
        self._finish(namespace=pulumi.Output.all(namespace, *(child.urn for child in children.values()))[0])


class InlineQuota(GpuQuota):
    """A GpuQuota of a cluster's `quotas` key."""

    def __init__(
        self,
        name: str,
        arguments: _inputs.Arguments[QuotaSpec],
        cluster: pulumi.Resource,
        pools: pulumi.Input[Mapping[str, PoolKeys]],
        installation: pulumi.Resource,
    ) -> None:
        Component.__init__(self, "GpuQuota", name, pulumi.ResourceOptions(parent=cluster))
        self._build(name, arguments, pools, [installation])
