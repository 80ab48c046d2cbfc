"""GpuPool."""

from typing import Any, Unpack, cast

import pulumi

from gpu_fabric.manifests import pool as wanted
from gpu_fabric.spec import PoolSpec
from gpu_fabric.spec.standalone import StandalonePool
from pulumi_gpu_fabric import _inputs, _objects, _registry, _verdict
from pulumi_gpu_fabric._component import Component, WithinCluster, WithinPool, describe
from pulumi_gpu_fabric.args import GpuPoolArgs
from pulumi_gpu_fabric.companions import DraDriver, FabricManagerPolicy


class GpuPool(Component):
    """A set of nodes, and what is done with their GPUs. On its own, it joins a cluster that another stack set up."""

    name: pulumi.Output[str]
    """The pool's name, known once the pool exists."""
    pool: pulumi.Output[dict[str, Any]]
    """Resource names, selector, tolerations and node settings: what `GpuVirtualMachine` takes as its `pool`."""
    status: pulumi.Output[dict[str, Any]]
    """The pool's phase, node counts and GPU count when the update ended."""

    def __init__(
        self,
        resource_name: str,
        args: GpuPoolArgs | None = None,
        opts: pulumi.ResourceOptions | None = None,
        **keywords: Unpack[GpuPoolArgs],
    ) -> None:
        title = f"GpuPool {resource_name!r}"
        given = cast(object, args)
        within = given if isinstance(given, WithinCluster) else None
        arguments = (
            within.arguments
            if within
            else _inputs.Arguments(StandalonePool, _inputs.merge(args, keywords, title), title)
        )
        outline = arguments.outline
        description = arguments.derive(lambda pool: describe(pool.part(PoolSpec)), only=PoolSpec.model_fields)
        super().__init__("GpuPool", resource_name, opts)
        _registry.declare(self, title, "GpuPool", outline.name)
        if within is None:
            arguments.warn(PoolSpec.warnings, self)

        namespace = arguments.derive(lambda pool: pool.namespace, only=["namespace"])
        installation = within.after if within else _registry.prerequisites(self, namespace=namespace)
        # They come before the pool, or its nodes would first be set up without them, and they go after it.
        inline, child = cast(Any, WithinPool(arguments, installation)), pulumi.ResourceOptions(parent=self)
        companions: list[pulumi.Resource] = []
        if outline.fabric_manager:
            companions.append(FabricManagerPolicy(f"{resource_name}-fabric", inline, child))
        if outline.dra:
            companions.append(DraDriver(f"{resource_name}-dra", inline, child))

        def objects_for(pool: StandalonePool) -> _objects.Objects:
            return wanted.pool_objects(pool, pool, within.agent_revision if within else None)

        objects = _objects.settle(objects_for(outline), arguments.derive(objects_for))
        after, secret = _objects.joined(installation, companions), arguments.has_outputs
        children = _objects.create(self, resource_name, objects, outline, after=after, awaited=True, secret=secret)
        created = children[wanted.WANTED_ROLE]
        _registry.record(created, outline.name)
        status = _verdict.judge(self, resource_name, "GpuPool", created, outline, secret=secret)
        self._finish(name=created.id, status=status, pool=_verdict.once_judged(status, created, description))
