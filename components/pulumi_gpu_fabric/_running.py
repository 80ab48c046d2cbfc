"""Waiting until a VM runs."""

import time
from typing import TYPE_CHECKING

import pulumi

from gpu_fabric.api.reasons import Reason
from pulumi_gpu_fabric import _live
from pulumi_gpu_fabric._objects import KubeObject

if TYPE_CHECKING:
    from gpu_fabric.kube.api import Api

_POLL_SECONDS = 2
_LASTING_SECONDS = 20  # KubeVirt tries a failed start again, and the next one may succeed


async def until_running(component: pulumi.Resource, machine: KubeObject, seconds: int) -> None:
    """Raises RunError with the reason why the VM does not run."""
    if pulumi.runtime.is_dry_run() or not await _live.is_real(machine):
        return
    metadata = await machine.metadata.future() or {}
    namespace, name = metadata["namespace"], metadata["name"]
    try:
        cause = await _live.ask(component, lambda api: _why_not_running(api, namespace, name, seconds))
    except _live.UnreadableError as error:
        raise pulumi.RunError(f"cannot wait for VM {namespace}/{name}: {error}; or remove waitUntilRunning") from None
    if cause:
        raise pulumi.RunError(f"VM {namespace}/{name} does not run: {cause}")


def _why_not_running(api: "Api", namespace: str, name: str, seconds: int) -> str | None:
    from gpu_fabric.insight import live

    deadline, failing_since = time.monotonic() + seconds, None
    while not live.is_running(api, namespace, name):
        found, now = live.explain_vm(api, namespace, name), time.monotonic()
        if found is None:
            return "it has been deleted"
        failing_since = (failing_since or now) if found.state == "failed" else None
        if found.reason != Reason.RUNNING and now >= min(deadline, (failing_since or deadline) + _LASTING_SECONDS):
            return f"{found.reason}: {found.message}"
        time.sleep(_POLL_SECONDS)
    return None
