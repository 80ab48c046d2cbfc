"""GpuPool."""

from typing import NamedTuple, Unpack

import pulumi

from gpu_fabric.manifests.cluster import whole_pool
from gpu_fabric.manifests.common import Object
from gpu_fabric.manifests.pool import MAIN_ROLE, pool_objects
from gpu_fabric.spec import PoolSpec
from gpu_fabric.spec.standalone import StandalonePool
from pulumi_gpu_fabric import _inputs, _objects, _preview, _registry, _status
from pulumi_gpu_fabric._component import Component, describe
from pulumi_gpu_fabric.args import GpuPoolArgs
from pulumi_gpu_fabric.attachments import InlineDraDriver, InlinePolicy
from pulumi_gpu_fabric.outputs import PoolDetails, PoolStatus


class Foundation(NamedTuple):
    """The children of a GpuPassthroughCluster that its pools come after.

    Pools and attachments must depend on `installation`, whose deletion waits for them.

    Pulumi deletes level by level, and a resource's level is the longest chain of what it depends on. So that nodes are
    released side by side, each pool's chain has exactly one link between it and `installation`: an attachment, the last
    of the pool's other objects, or the component itself where it has neither.
    """

    namespace: pulumi.Resource
    controller: pulumi.Resource
    installation: pulumi.Resource


class GpuPool(Component):
    """A set of nodes, and what is done with their GPUs. On its own, it joins a cluster that another stack set up."""

    name: pulumi.Output[str]
    """The pool's name, known once the pool exists."""
    pool: pulumi.Output[PoolDetails]
    """Resource names, selector, tolerations and node settings: what `GpuVirtualMachine` takes as its `pool`."""
    details: pulumi.Output[PoolDetails]
    """The same as `pool`. In other languages than Python, this one is typed."""
    status: pulumi.Output[PoolStatus]
    """The pool's phase, node counts and GPU count when the update ended."""

    def __init__(
        self,
        resource_name: str,
        args: GpuPoolArgs | None = None,
        opts: pulumi.ResourceOptions | None = None,
        **keywords: Unpack[GpuPoolArgs],
    ) -> None:
        title = f"GpuPool {resource_name!r}"
        self._build(resource_name, _inputs.Arguments(StandalonePool, _inputs.merge(args, keywords, title), title), opts)

    def _build(
        self,
        name: str,
        arguments: _inputs.Arguments[StandalonePool],
        opts: pulumi.ResourceOptions | None,
        foundation: Foundation | None = None,
        agent_revision: pulumi.Input[str] | None = None,
    ) -> None:
        """Creates the component and its children. Only a pool that its cluster declares has a `foundation`."""
        provisional = arguments.provisional
        description = arguments.derive(lambda pool: describe(pool.part(PoolSpec)), only=PoolSpec.model_fields)
        objects = arguments.render(lambda pool: pool_objects(pool, pool, agent_revision))
        main, secret = {MAIN_ROLE: objects.pop(MAIN_ROLE)}, arguments.has_outputs
        if foundation and not (objects or provisional.fabric_manager or provisional.dra):
            opts = pulumi.ResourceOptions.merge(opts, pulumi.ResourceOptions(depends_on=[foundation.installation]))
        super().__init__("GpuPool", name, opts)
        _registry.declare(self, f"GpuPool {name!r}", "GpuPool", provisional.name)
        if foundation is None:
            arguments.warn(PoolSpec.warnings, provisional.accept_warnings, self)

        namespace = arguments.derive(lambda pool: pool.namespace, only=["namespace"])
        before = [foundation.namespace] if foundation else _registry.prerequisites(self, namespace=namespace)
        controller, installation = ([foundation.controller], [foundation.installation]) if foundation else ([], [])
        # They come before the pool, or its nodes would first be set up without them, and they go after it.
        attachments: list[pulumi.Resource] = []
        if provisional.fabric_manager:
            attachments.append(InlinePolicy(f"{name}-fabric", arguments, self, before, controller, installation))
        if provisional.dra:
            attachments.append(InlineDraDriver(f"{name}-dra", arguments, self, before, controller, installation))

        needs = _objects.create(self, name, objects, provisional, after=before, last_after=installation)
        after = _objects.joined(before, [*attachments, *needs.values(), *(foundation or ())])
        created = _objects.create(self, name, main, provisional, after=after, awaited=True, secret=secret)[MAIN_ROLE]
        if foundation is None:

            async def declared() -> list[Object] | None:
                known = await arguments.as_far_as_known()
                return whole_pool(known, known) if known else None

            _preview.announce(self, created, declared)
        _registry.record(created, provisional.name)
        status = _status.read(self, name, "GpuPool", created, provisional, secret=secret)
        details = _status.once_checked(status, created, description)
        self._finish(name=created.id, status=status, pool=details, details=details)


class InlinePool(GpuPool):
    """A GpuPool that its cluster declares."""

    def __init__(
        self,
        name: str,
        arguments: _inputs.Arguments[StandalonePool],
        cluster: pulumi.Resource,
        foundation: Foundation,
        agent_revision: pulumi.Input[str],
    ) -> None:
        self._build(name, arguments, pulumi.ResourceOptions(parent=cluster), foundation, agent_revision)
