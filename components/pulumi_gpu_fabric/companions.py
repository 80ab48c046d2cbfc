"""FabricManagerPolicy and DraDriver: declared inside a pool, or on their own for a pool that exists."""

from collections.abc import Callable
from typing import Any, Unpack

import pulumi

from gpu_fabric.manifests import pool as wanted
from gpu_fabric.manifests.common import Object
from gpu_fabric.manifests.publishers import dra_objects
from gpu_fabric.spec import PoolSpec, SpecError
from gpu_fabric.spec.base.model import Model
from gpu_fabric.spec.cluster import Placement
from gpu_fabric.spec.fabric import FabricManagerSettings
from gpu_fabric.spec.publishing import DraSettings
from gpu_fabric.spec.standalone import StandaloneDraDriver, StandalonePolicy
from pulumi_gpu_fabric import _inputs, _objects, _registry, _verdict
from pulumi_gpu_fabric._component import Component, WithinPool, describe
from pulumi_gpu_fabric.args import DraDriverArgs, FabricManagerPolicyArgs

_Standalone = StandalonePolicy | StandaloneDraDriver


def _policy_objects(pool: PoolSpec, placement: Placement, inline: bool) -> _objects.Objects:
    assert pool.fabric_manager is not None
    return wanted.policy_objects(pool.name, pool.fabric_manager, placement, inline=inline)


def _dra_objects(pool: PoolSpec, placement: Placement, inline: bool) -> _objects.Objects:
    return wanted.dra_driver_objects(pool, placement, inline=inline)


def _dra_follows(pool: PoolSpec) -> _objects.Objects:
    return dra_objects(pool, Placement())


class _Companion(Component):
    pool: pulumi.Output[dict[str, Any]]
    """The pool with this applied, as `GpuPool.pool` gives it. Not set on an inline one."""
    status: pulumi.Output[dict[str, Any]]
    """The pool's phase, node counts and GPU count. Not set on an inline one."""

    _kind: str
    _key: str
    _model: type[_Standalone]
    _settings: type[Model]
    _objects_for: Callable[[PoolSpec, Placement, bool], _objects.Objects]

    def _build(self, name: str, args: object, keywords: Object, opts: pulumi.ResourceOptions | None) -> None:
        title = f"{self._kind} {name!r}"
        if isinstance(args, WithinPool):
            super().__init__(self._kind, name, opts)
            self._build_inline(name, args)
        else:
            arguments = _inputs.Arguments(self._model, _inputs.merge(args, keywords, title), title)
            super().__init__(self._kind, name, opts)
            self._build_standalone(name, title, arguments)

    def _build_inline(self, name: str, within: WithinPool) -> None:
        outline = within.arguments.outline
        _registry.declare(self, f"its `{self._key}` key", self._kind, outline.name)
        real = within.arguments.derive(lambda pool: self._objects_for(pool, pool, True))
        objects = _objects.settle(self._objects_for(outline, outline, True), real)
        _objects.create(self, name, objects, outline, after=within.after)
        self._finish()

    def _build_standalone(self, name: str, title: str, arguments: _inputs.Arguments[_Standalone]) -> None:
        outline = arguments.outline
        pool_id = arguments.derive(lambda given: given.pool, only=["pool"])
        if isinstance(pool_id, str):
            _registry.declare(self, title, self._kind, pool_id)
        if _objects.only_renders(self):
            raise self._unreadable(title)
        namespace = arguments.derive(lambda given: given.namespace, only=["namespace"])
        before = _registry.prerequisites(self, namespace=namespace, pool=pool_id)
        pool_now = _registry.once_made(before, pool_id)
        live = _objects.read(self, f"{name}-pool", "GpuPool", pool_now, secret=True)  # its own stack may hold secrets
        spec, status = map(pulumi.Output.unsecret, (live.spec, live.status))
        given = arguments.derive(lambda model: lambda: model)  # Pulumi would take a bare model apart
        whole = pulumi.Output.all(given, spec, status).apply(
            lambda parts: self._assemble(title, parts[0](), parts[1], parts[2] or {}, arguments.has_outputs)
        )
        stand_in = {"name": outline.pool, "nodeSelector": {_inputs.PENDING: "true"}}
        sketch = PoolSpec.parse(stand_in | {self._key: outline.part(self._settings)}, provisional=True)
        objects = _objects.settle(self._objects_for(sketch, outline, False), whole.apply(lambda both: both["objects"]))
        secret = arguments.has_outputs
        children = _objects.create(self, name, objects, outline, after=[live], awaited=True, secret=secret)
        created = children[wanted.WANTED_ROLE]
        _registry.record(created, pool_id, companion=True)  # what this program declares next sees the pool with this
        verdict = _verdict.judge(self, name, self._kind, created, outline, secret=secret)
        self._finish(
            status=verdict, pool=_verdict.once_judged(verdict, created, whole.apply(lambda both: both["pool"]))
        )

    def _unreadable(self, title: str) -> pulumi.RunError:
        return pulumi.RunError(
            f"{title} must read its pool from the cluster, which `renderYamlToDirectory` rules out; "
            f"move it into the pool's `{self._key}` key"
        )

    def _assemble(self, title: str, given: _Standalone, spec: Object | None, status: Object, secret: bool) -> Object:
        if spec is None:
            raise self._unreadable(title)
        if any(each["kind"] == self._kind for each in spec.get("expects", ())):
            raise _registry.declared_twice(self._kind, given.pool, f"its `{self._key}` key", title)
        declared = status.get("declaration") or {key: value for key, value in spec.items() if key != "expects"}
        try:
            pool = PoolSpec.parse(declared | {"name": given.pool, self._key: given.part(self._settings)})
        except SpecError as error:
            problems = [each.without_value() if secret else each for each in error.problems]
            raise pulumi.RunError(str(SpecError(problems, f"pool {given.pool} with {title}"))) from None
        inline_dra = any(each["kind"] == "DraDriver" for each in spec.get("expects", ()))
        if inline_dra and _dra_follows(pool) != _dra_follows(pool.model_copy(update={"fabric_manager": None})):
            raise pulumi.RunError(
                f"pool {given.pool} declares `dra` inline, which cannot follow {title}; move the policy into the "
                "pool's `fabricManager` key, or declare the DraDriver on its own too"
            )
        for warning in pool.warnings():
            pulumi.log.warn(str(warning.without_value() if secret else warning), self)
        return {"objects": self._objects_for(pool, given, False), "pool": describe(pool)}


class FabricManagerPolicy(_Companion):
    """Sets up NVIDIA's Fabric Manager on a pool's nodes, so that multi-GPU VMs get NVLink."""

    _kind, _key, _model, _settings = "FabricManagerPolicy", "fabricManager", StandalonePolicy, FabricManagerSettings
    _objects_for = staticmethod(_policy_objects)

    def __init__(
        self,
        resource_name: str,
        args: FabricManagerPolicyArgs | None = None,
        opts: pulumi.ResourceOptions | None = None,
        **keywords: Unpack[FabricManagerPolicyArgs],
    ) -> None:
        self._build(resource_name, args, dict(keywords), opts)


class DraDriver(_Companion):
    """Runs NVIDIA's DRA driver on a pool's nodes, as their publisher and binder."""

    _kind, _key, _model, _settings = "DraDriver", "dra", StandaloneDraDriver, DraSettings
    _objects_for = staticmethod(_dra_objects)

    def __init__(
        self,
        resource_name: str,
        args: DraDriverArgs | None = None,
        opts: pulumi.ResourceOptions | None = None,
        **keywords: Unpack[DraDriverArgs],
    ) -> None:
        self._build(resource_name, args, dict(keywords), opts)
