"""What this program has declared about each pool, so that declaring a thing twice fails at preview."""

import weakref
from dataclasses import dataclass, field

import pulumi


@dataclass
class Declared:
    id: pulumi.Output[str] | None = None
    by_kind: dict[str, str] = field(default_factory=dict)


_by_stack: weakref.WeakKeyDictionary[pulumi.Resource, dict[tuple[object, str], Declared]] = weakref.WeakKeyDictionary()


def declare(component: pulumi.Resource, title: str, kind: str, pool: str) -> Declared:
    stack = pulumi.runtime.get_root_resource()
    pools = _by_stack.setdefault(stack, {}) if stack else {}
    declared = pools.setdefault((component.get_provider("kubernetes:core/v1:Node"), pool), Declared())
    if kind in declared.by_kind:
        raise declared_twice(kind, pool, declared.by_kind[kind], title)
    declared.by_kind[kind] = title
    return declared


def declared_twice(kind: str, pool: str, first: str, second: str) -> pulumi.RunError:
    return pulumi.RunError(f"the {kind} of pool {pool} is declared twice, by {first} and by {second}; keep one")
