"""What this program has declared, so that declaring a thing twice fails at preview, and a destroy goes in order."""

import weakref
from dataclasses import dataclass, field
from typing import Any

import pulumi

from pulumi_gpu_fabric._objects import KubeObject, provider_of


@dataclass(frozen=True)
class _Declared:
    """An object whose deletion waits for whatever uses it. The installation has no `pool`."""

    resource: KubeObject
    pool: pulumi.Input[str] | None
    attachment: bool


@dataclass
class _Program:
    titles: dict[tuple[object, str, str], str] = field(default_factory=dict)
    declared: list[_Declared] = field(default_factory=list)
    said: set[tuple[str, str]] = field(default_factory=set)
    to_preview: dict[object, list[Any]] = field(default_factory=dict)


_by_stack: weakref.WeakKeyDictionary[pulumi.Resource, _Program] = weakref.WeakKeyDictionary()


def _program() -> _Program:
    """What the running program has declared.

    Always empty in the package for other languages, which builds each component alone.
    """
    stack = pulumi.runtime.get_root_resource()
    return _by_stack.setdefault(stack, _Program()) if stack else _Program()


def said() -> set[tuple[str, str]]:
    """The name and the text of each warning that has been given."""
    return _program().said


def to_preview() -> dict[object, list[Any]]:
    """By provider, the components whose effect on live nodes has yet to be planned."""
    return _program().to_preview


def declare(component: pulumi.Resource, title: str, kind: str, name: str, of: str = "pool") -> None:
    titles, key = _program().titles, (provider_of(component), name, kind)
    if key in titles:
        raise declared_twice(kind, name, titles[key], title, of)
    titles[key] = title


def declared_twice(kind: str, name: str, first: str, second: str, of: str = "pool") -> pulumi.RunError:
    return pulumi.RunError(f"the {kind} of {of} {name} is declared twice, by {first} and by {second}; keep one")


def record(resource: KubeObject, pool: pulumi.Input[str] | None = None, *, attachment: bool = False) -> None:
    """Make an installation, a pool or a standalone FabricManagerPolicy or DraDriver known to `prerequisites`."""
    _program().declared.append(_Declared(resource, pool, attachment))


def prerequisites(
    component: pulumi.Resource | None,
    *,
    namespace: pulumi.Input[str] | None = None,
    pool: pulumi.Input[str] | None = None,
    later_attachments: bool = False,
) -> pulumi.Output[list[KubeObject]]:
    """What this program declares of the cluster's installation and, with `pool`, of that pool.

    Outputs alone cannot order these: a pool may be named in plain text, and the cluster's `namespace` must be known
    before the installation, whose pull Secret needs it. The answer is made once the program's body has run, so the
    order of declarations does not matter. Only attachments go in the order given, or two would wait for each other.
    """
    declared = _program().declared
    earlier = len(declared)

    async def find() -> list[KubeObject]:
        # The cluster is that of the component's provider, or of an object that its arguments came from.
        sources = await pulumi.Output.all(namespace, pool).resources()
        providers = [provider_of(each) for each in sources if isinstance(each, KubeObject)]
        providers += [provider_of(component)] if component else []
        name = await _value(pool)
        return [
            each.resource
            for index, each in enumerate(declared)
            if provider_of(each.resource) in providers
            and (not each.attachment or later_attachments or index < earlier)
            and (each.pool is None or (name is not None and await _value(each.pool) == name))
        ]

    return pulumi.Output.from_input(find())


def once_made(resources: pulumi.Output[list[KubeObject]], value: pulumi.Input[str]) -> pulumi.Output[str]:
    """`value`, which a preview does not know while one of `resources` has yet to be made."""
    return resources.apply(lambda found: pulumi.Output.all(value, *(each.id for each in found))[0])


async def _value(given: pulumi.Input[str] | None) -> object:
    return await pulumi.Output.from_input(given).future()
