"""FabricManagerPolicy and DraDriver: declared inside a pool, or on their own for a pool that exists."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Unpack

import pulumi

from gpu_fabric.manifests.common import Object
from gpu_fabric.manifests.pool import MAIN_ROLE, dra_driver_objects, policy_objects
from gpu_fabric.manifests.publishers import dra_objects
from gpu_fabric.spec import PoolSpec, Problem, SpecError
from gpu_fabric.spec.base.marks import PLACEHOLDER
from gpu_fabric.spec.base.model import Model
from gpu_fabric.spec.cluster import DeploymentOptions
from gpu_fabric.spec.fabric import FabricManagerSettings
from gpu_fabric.spec.publishing import DraSettings
from gpu_fabric.spec.standalone import StandaloneDraDriver, StandalonePolicy, StandalonePool
from pulumi_gpu_fabric import _inputs, _objects, _preview, _registry, _status, _warnings
from pulumi_gpu_fabric._component import Component, describe
from pulumi_gpu_fabric.args import DraDriverArgs, FabricManagerPolicyArgs
from pulumi_gpu_fabric.outputs import PoolDetails, PoolStatus

_Standalone = StandalonePolicy | StandaloneDraDriver


def _policy_objects(pool: PoolSpec, options: DeploymentOptions, inline: bool) -> _objects.Objects:
    assert pool.fabric_manager is not None
    return policy_objects(pool.name, pool.fabric_manager, options, inline=inline)


def _dra_objects(pool: PoolSpec, options: DeploymentOptions, inline: bool) -> _objects.Objects:
    return dra_driver_objects(pool, options, inline=inline)


def _dra_follows(pool: PoolSpec) -> _objects.Objects:
    return dra_objects(pool, DeploymentOptions())


def _needed_apis(component: pulumi.Resource, name: str, settings: Model | None) -> list[pulumi.Resource]:
    """For our DRA driver, a read that fails the preview on an older cluster. Pulumi's error gives its name."""
    if not (isinstance(settings, DraSettings) and settings.is_ours) or _objects.only_renders(component):
        return []
    opts = pulumi.ResourceOptions(parent=component, id="v1.resource.k8s.io")
    fields = dict.fromkeys(("metadata", "spec"))
    return [
        _objects.KubeObject(f"{name}-needs-kubernetes-1.34", "apiregistration.k8s.io/v1", "APIService", fields, opts)
    ]


def _problems(pool: Object) -> tuple[Problem, ...]:
    try:
        PoolSpec.parse(pool)
    except SpecError as error:
        return error.problems
    return ()


class _Attachment(Component):
    """A component that attaches settings to a pool."""

    pool: pulumi.Output[PoolDetails]
    """The pool with this applied, as `GpuPool.pool` gives it. Not set on an inline one."""
    details: pulumi.Output[PoolDetails]
    """The same as `pool`. In other languages than Python, this one is typed."""
    status: pulumi.Output[PoolStatus]
    """The pool's phase, node counts and GPU count. Not set on an inline one."""

    _kind: str
    _key: str
    _model: type[_Standalone]
    _settings: type[Model]
    _objects_for: Callable[[PoolSpec, DeploymentOptions, bool], _objects.Objects]

    def _build(self, name: str, args: object, keywords: Object, opts: pulumi.ResourceOptions | None) -> None:
        title = f"{self._kind} {name!r}"
        arguments = _inputs.Arguments(self._model, _inputs.merge(args, keywords, title), title)
        super().__init__(self._kind, name, opts)
        provisional = arguments.provisional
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
        secret = arguments.has_outputs

        def assemble(given: _Standalone) -> pulumi.Output[Object]:
            both = pulumi.Output.all(spec, status)
            return both.apply(lambda parts: self._assemble(title, given, parts[0], parts[1] or {}, secret))

        def sketch(given: _Standalone) -> _objects.Objects:
            pool = {"name": given.pool, "nodeSelector": {PLACEHOLDER: "true"}, self._key: given.part(self._settings)}
            return self._objects_for(PoolSpec.parse(pool, provisional=True), given, False)

        whole: pulumi.Output[Any] = pulumi.Output.from_input(arguments.derive(assemble))
        real = whole.apply(lambda both: both["objects"])
        objects = _objects.with_outputs(sketch(provisional), sketch(arguments.alternative), real)
        after = [live, *_needed_apis(self, name, provisional.part(self._settings))]
        children = _objects.create(self, name, objects, provisional, after=after, awaited=True, secret=secret)
        created = children[MAIN_ROLE]
        _registry.record(created, pool_id, attachment=True)  # what this program declares next sees the pool with this
        checked = _status.read(self, name, self._kind, created, provisional, secret=secret)
        details = _status.once_checked(checked, created, whole.apply(lambda both: both["pool"]))
        self._finish(status=checked, pool=details, details=details)

        async def declared() -> Iterable[Object] | None:
            known = await real.future() if await real.is_known() else None
            return known and known.values()

        _preview.announce(self, live, declared)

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
        stored = declared | {"name": given.pool}
        wanted = stored | {self._key: given.part(self._settings)}
        # What is refused in the pool as it is stored must not stop the preview of its mending, by another component.
        problems, known = _problems(wanted), _problems(stored)
        if new := [each.without_value() if secret else each for each in problems if each not in known]:
            raise pulumi.RunError(str(SpecError(new, f"pool {given.pool} with {title}")))
        try:
            pool = PoolSpec.parse(wanted, provisional=True)
        except SpecError as error:  # a key that this release cannot read
            problems = tuple(each.without_value() for each in error.problems)
            raise pulumi.RunError(str(SpecError(problems, f"pool {given.pool} with {title}"))) from None
        inline_dra = any(each["kind"] == "DraDriver" for each in spec.get("expects", ()))
        if inline_dra and _dra_follows(pool) != _dra_follows(pool.model_copy(update={"fabric_manager": None})):
            raise pulumi.RunError(
                f"pool {given.pool} declares `dra` inline, which cannot follow {title}; move the policy into the "
                "pool's `fabricManager` key, or declare the DraDriver on its own too"
            )
        found = [warning.without_value() if secret else warning for warning in (*problems, *pool.warnings())]
        _warnings.of_declaration(found, given.accept_warnings, self)
        return {"objects": self._objects_for(pool, given, False), "pool": describe(pool)}


class FabricManagerPolicy(_Attachment):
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


class DraDriver(_Attachment):
    """Publishes a pool's GPUs through DRA: with NVIDIA's driver, which also binds them, or with ours."""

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


class _Inline(_Attachment):
    """An attachment that its pool declares, and whose arguments are the pool's."""

    def __init__(
        self,
        name: str,
        arguments: _inputs.Arguments[StandalonePool],
        pool: pulumi.Resource,
        after: pulumi.Input[Sequence[pulumi.Resource]],
        controller: Sequence[pulumi.Resource],
        installation: Sequence[pulumi.Resource],
    ) -> None:
        Component.__init__(self, self._kind, name, pulumi.ResourceOptions(parent=pool))
        _registry.declare(self, f"its `{self._key}` key", self._kind, arguments.provisional.name)
        objects = arguments.render(lambda given: self._objects_for(given, given, True))
        apis = _needed_apis(self, name, arguments.provisional.dra if self._settings is DraSettings else None)
        _objects.create(
            self,
            name,
            objects,
            arguments.provisional,
            after=after,
            workloads_after=[*controller, *apis],
            last_after=installation,
        )
        self._finish()


class InlinePolicy(_Inline, FabricManagerPolicy):
    """The FabricManagerPolicy of a pool's `fabricManager` key."""


class InlineDraDriver(_Inline, DraDriver):
    """The DraDriver of a pool's `dra` key."""
