"""Reading the cluster that a component's provider serves, for what no Pulumi resource can read: lists, and waits."""

import asyncio
import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import pulumi
from pulumi.resource import DependencyProviderResource

from pulumi_gpu_fabric._objects import KubeObject, provider_of

if TYPE_CHECKING:
    from gpu_fabric.kube.api import Api

_T = TypeVar("_T")
_SETTINGS = ("kubeconfig", "context", "cluster")


class UnreadableError(Exception):
    """The cluster could not be read. The message has the cause."""


class HiddenProviderError(UnreadableError):
    """The provider's settings do not tell how to reach its cluster."""


class _Access(NamedTuple):
    kubeconfig: str | None  # a path, or the file's text
    context: str | None
    cluster: str | None


async def is_real(obj: KubeObject) -> bool:
    """Whether an API server has seen the object. It has not under Pulumi's mocks, or where files are rendered."""
    return "uid" in (await obj.metadata.future() or {})


async def ask(component: pulumi.Resource, question: Callable[["Api"], _T]) -> _T:
    """The answer of a blocking function, which gets a client with the provider's own credentials."""
    access = await _access_of(component)

    def answer() -> _T:
        from gpu_fabric.kube.api import Api, ApiError  # late, so that a program which reads nothing loads none of it

        try:
            with _kubeconfig_file(access.kubeconfig) as path:
                api = Api(path, context=access.context or "")
            with contextlib.closing(api):
                return question(api)
        except ApiError as error:
            raise UnreadableError(str(error)) from None

    return await asyncio.to_thread(answer)


async def _access_of(component: pulumi.Resource) -> _Access:
    provider = provider_of(component)
    if isinstance(provider, DependencyProviderResource):
        raise HiddenProviderError("an explicit provider in another language does not show its kubeconfig")
    if provider is None:
        access = _Access(*(pulumi.runtime.get_config(f"kubernetes:{key}") for key in _SETTINGS))
    else:
        # A preview shows an unset setting as unknown. With a truly unknown one, no object of the provider is real.
        access = _Access(*[await pulumi.Output.from_input(getattr(provider, key, None)).future() for key in _SETTINGS])
    if access.cluster:
        raise HiddenProviderError("the provider's `cluster` setting overrides its context; give a `context` instead")
    return access


@contextlib.contextmanager
def _kubeconfig_file(given: str | None) -> Iterator[str | None]:
    """None where kubectl's own rules find it."""
    if not given or given == os.environ.get("KUBECONFIG"):
        yield None
    elif "\n" not in given and not given.lstrip().startswith("{"):
        yield given
    else:
        with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
            file.write(given)
            file.flush()
            yield file.name
