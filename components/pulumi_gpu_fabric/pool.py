"""GpuPool."""

from typing import Any, Unpack

import pulumi

from gpu_fabric.manifests.pool import MAIN_ROLE, pool_objects
from gpu_fabric.spec import PoolSpec
from gpu_fabric.spec.standalone import StandalonePool
from pulumi_gpu_fabric import _inputs, _objects, _registry, _status
from pulumi_gpu_fabric._component import Component, describe
from pulumi_gpu_fabric.args import GpuPoolArgs
from pulumi_gpu_fabric.attachments import InlineDraDriver, InlinePolicy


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
        self._build(resource_name, _inputs.Arguments(StandalonePool, _inputs.merge(args, keywords, title), title), opts)

    def _build(
        self,
        name: str,
        arguments: _inputs.Arguments[StandalonePool],
        opts: pulumi.ResourceOptions | None,
        installation: pulumi.Resource | None = None,
        agent_revision: pulumi.Input[str] | None = None,
    ) -> None:
        """Creates the component and its children. Only a pool that its cluster declares has an `installation`."""
        provisional = arguments.provisional
        description = arguments.derive(lambda pool: describe(pool.part(PoolSpec)), only=PoolSpec.model_fields)
        super().__init__("GpuPool", name, opts)
        _registry.declare(self, f"GpuPool {name!r}", "GpuPool", provisional.name)
        if installation is None:
            arguments.warn(PoolSpec.warnings, self)

        namespace = arguments.derive(lambda pool: pool.namespace, only=["namespace"])
        before = [installation] if installation else _registry.prerequisites(self, namespace=namespace)
        # They come before the pool, or its nodes would first be set up without them, and they go after it.
        attachments: list[pulumi.Resource] = []
        if provisional.fabric_manager:
            attachments.append(InlinePolicy(f"{name}-fabric", arguments, self, before))
        if provisional.dra:
            attachments.append(InlineDraDriver(f"{name}-dra", arguments, self, before))

        objects = _objects.render(arguments, lambda pool: pool_objects(pool, pool, agent_revision))
        after, secret = _objects.joined(before, attachments), arguments.has_outputs
        children = _objects.create(self, name, objects, provisional, after=after, awaited=True, secret=secret)
        created = children[MAIN_ROLE]
        _registry.record(created, provisional.name)
        status = _status.read(self, name, "GpuPool", created, provisional, secret=secret)
        self._finish(name=created.id, status=status, pool=_status.once_checked(status, created, description))


class InlinePool(GpuPool):
    """A GpuPool that its cluster declares."""

    def __init__(
        self,
        name: str,
        arguments: _inputs.Arguments[StandalonePool],
        cluster: pulumi.Resource,
        installation: pulumi.Resource,
        agent_revision: pulumi.Input[str],
    ) -> None:
        self._build(name, arguments, pulumi.ResourceOptions(parent=cluster), installation, agent_revision)
