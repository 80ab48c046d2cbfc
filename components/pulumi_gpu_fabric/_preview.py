"""Saying in a preview what the update would do to live nodes. A change that drains nothing says nothing."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple

import pulumi

from gpu_fabric.manifests.common import Object
from gpu_fabric.spec import names
from pulumi_gpu_fabric import _live, _registry
from pulumi_gpu_fabric._objects import KubeObject, provider_of

if TYPE_CHECKING:
    from gpu_fabric.kube.api import Api

_UNTOLD = "cannot tell what this update does to live nodes"
Declared = Callable[[], Awaitable[Iterable[Object] | None]]
"""Gives a component's objects, or None while an Output that they follow from is not known."""


class _Part(NamedTuple):
    component: pulumi.Resource
    child: KubeObject
    declared: Declared


def announce(component: pulumi.Resource, child: KubeObject, declared: Declared) -> None:
    """Have the component's objects planned, together with the others of this program for the same cluster."""
    if not pulumi.runtime.is_dry_run():
        return
    waiting = _registry.to_preview()
    provider = provider_of(component)
    waiting.setdefault(provider, []).append(_Part(component, child, declared))
    if len(waiting[provider]) == 1:

        async def once_the_program_has_run() -> None:
            await _say(waiting.pop(provider))

        pulumi.Output.all(once_the_program_has_run())


async def _say(parts: list[_Part]) -> None:
    first = parts[0].component
    if not any([await _live.is_real(part.child) for part in parts]):
        return
    declared = await asyncio.gather(*(part.declared() for part in parts))
    for part, objects in zip(parts, declared, strict=True):
        if objects is None and await _live.is_real(part.child):
            pulumi.log.warn(f"{_UNTOLD}, since an Output among its arguments is not known yet", part.component)
    known = [obj for objects in declared for obj in objects or ()]
    try:
        for text in await _live.ask(first, lambda api: _disruptions(api, known)):
            pulumi.log.warn(text, first)
    except _live.HiddenProviderError as error:
        pulumi.log.debug(f"{_UNTOLD}: {error}", first)
    except _live.UnreadableError as error:
        pulumi.log.warn(f"{_UNTOLD}: {error}; `gpu-fabric plan` can, with read access to the cluster", first)


def _disruptions(api: "Api", objects: list[Object]) -> list[str]:
    from gpu_fabric.insight import impact_text, live

    pools = live.impact(api, objects, names.DEFAULT_NAMESPACE).pools
    return [impact_text.pool_text(pool) for pool in pools if pool.disruptive]
