"""A component's `status` output, read once its pool has stopped changing. Errors in it fail the update."""

import asyncio
from typing import Any, TypeVar

import pulumi

from gpu_fabric.api.gpu_pool import SETTLED
from gpu_fabric.api.reasons import Reason
from gpu_fabric.api.views.pool import ATTACHMENT_KEYS
from gpu_fabric.manifests.common import Object
from gpu_fabric.spec.cluster import DeploymentOptions
from gpu_fabric.spec.support import table as support
from pulumi_gpu_fabric import _objects, _warnings

T = TypeVar("T")

# The engine does not tell a program that it is run for a destroy or a refresh, where failing only gets in the way.
_RUN_PROGRAM = "If this stopped `pulumi destroy` or `pulumi refresh`, run that with --run-program=false."
# This very update may have restored what these miss, an instant ago and with no change of the pool to wait for.
_MISSING = (Reason.CRD_MISSING, Reason.INCOMPLETE)
_SECONDS_TO_NOTICE = 8


def read(
    component: pulumi.Resource,
    prefix: str,
    kind: str,
    created: _objects.KubeObject,
    options: DeploymentOptions,
    *,
    secret: bool,
) -> pulumi.Output[Object]:
    """The component's `status` output. It fails if the pool has."""
    if options.wait == "accepted" or _objects.only_renders(component):
        return created.id.apply(lambda _: {"phase": "Accepted"})

    def look(name: str, id_: pulumi.Output[str]) -> pulumi.Output[list[Any]]:
        live = _objects.read(component, f"{prefix}-{name}", kind, id_, secret=secret)
        return pulumi.Output.all(live.metadata, live.status)

    def confirmed(both: list[Any]) -> pulumi.Input[list[Any]]:
        if pulumi.runtime.is_dry_run() or not any(e.startswith(_MISSING) for e in (both[1] or {}).get("errors", ())):
            return both
        return look("status-again", created.id.apply(lambda id_: asyncio.sleep(_SECONDS_TO_NOTICE, id_)))

    checked = look("status", created.id).apply(confirmed).apply(lambda both: _check(component, kind, options, *both))
    return pulumi.Output.unsecret(checked)


def once_checked(
    status: pulumi.Output[Object], created: _objects.KubeObject, value: "pulumi.Input[T]"
) -> pulumi.Output[T]:
    """`value`, held back so that nothing is built on a pool that failed. A preview need not wait to know it."""
    awaited: pulumi.Output[Any] = created.urn if pulumi.runtime.is_dry_run() else status
    return awaited.apply(lambda _: value)


def _is_mended_elsewhere(kind: str, error: str) -> bool:
    """Whether a stored pool is refused on account of another component's object.

    Failing here would end the update before it changes or deletes that object.
    """
    row = support.once_accepted(error) if error.startswith(Reason.INVALID_POOL) else None
    return row is not None and row.key.partition(".")[0] != ATTACHMENT_KEYS.get(kind)


def _check(
    component: pulumi.Resource, kind: str, options: DeploymentOptions, metadata: Object | None, status: Object | None
) -> Object:
    metadata, status = metadata or {}, status or {}
    subject = f"{kind} {metadata.get('name')}"
    elsewhere = [error for error in status.get("errors", ()) if _is_mended_elsewhere(kind, error)]
    errors = [error for error in status.get("errors", ()) if error not in elsewhere]
    if metadata.get("deletionTimestamp"):
        errors = [
            "it is being deleted, after a destroy that did not finish, and a deletion cannot be taken back. Stop the "
            "workloads that it waits for (`gpu-fabric status`), let it go, then run `pulumi up --refresh`"
        ]
    pool = str(metadata.get("name")).partition(".")[0]
    _warnings.of_status(pool, (*elsewhere, *status.get("warnings", ())), options.accept_warnings, component)
    if errors:
        message = "\n".join([f"{subject} has failed:", *(f"  - {error}" for error in errors)])
        if not pulumi.runtime.is_dry_run():
            raise pulumi.RunError(f"{message}\n{_RUN_PROGRAM}")
        pulumi.log.warn(message, component)  # or the fix could not be previewed
    elif not metadata:
        pulumi.log.warn(f"no {kind} was read back; with `renderYamlToDirectory`, set `wait: accepted`", component)
    elif status.get("progress") != SETTLED:
        progress = status.get("progress", "no status yet")
        pulumi.log.warn(
            f"{subject} is still changing ({progress}); follow it with `gpu-fabric status --watch`", component
        )
    counts = {key: int(count) for key, count in status.get("nodes", {}).items()}
    return {"phase": status.get("phase", "Progressing"), "nodes": counts, "gpus": int(status.get("gpus", 0))}
