"""Judging a pool that has settled: its warnings are shown, and its errors fail the update."""

from typing import Any, TypeVar

import pulumi

from gpu_fabric.api.gpu_pool import SETTLED
from gpu_fabric.manifests.common import Object
from gpu_fabric.spec.cluster import Placement
from pulumi_gpu_fabric import _objects

T = TypeVar("T")

# The engine does not tell a program that it is run for a destroy or a refresh, where failing only gets in the way.
_RUN_PROGRAM = "If this stopped `pulumi destroy` or `pulumi refresh`, run that with --run-program=false."


def judge(
    component: pulumi.Resource,
    prefix: str,
    kind: str,
    wanted: _objects.KubeObject,
    placement: Placement,
    *,
    secret: bool,
) -> pulumi.Output[Object]:
    """The component's `status` output. It fails if the pool has."""
    if placement.wait == "accepted" or _objects.only_renders(component):
        return wanted.id.apply(lambda _: {"phase": "Accepted"})
    live = _objects.read(component, f"{prefix}-status", kind, wanted.id, secret=secret)
    judged = pulumi.Output.all(live.metadata, live.status).apply(lambda both: _judge(component, kind, *both))
    return pulumi.Output.unsecret(judged)


def once_judged(
    status: pulumi.Output[Object], wanted: _objects.KubeObject, value: "pulumi.Input[T]"
) -> pulumi.Output[T]:
    """`value`, held back so that nothing is built on a pool that failed. A preview need not wait to know it."""
    gate: pulumi.Output[Any] = wanted.urn if pulumi.runtime.is_dry_run() else status
    return gate.apply(lambda _: value)


def _judge(component: pulumi.Resource, kind: str, metadata: Object | None, status: Object | None) -> Object:
    metadata, status = metadata or {}, status or {}
    subject = f"{kind} {metadata.get('name')}"
    errors = list(status.get("errors", ()))
    if metadata.get("deletionTimestamp"):
        errors = [
            "it is being deleted, after a destroy that did not finish, and a deletion cannot be taken back. Stop the "
            "workloads that it waits for (`gpu-fabric status`), let it go, then run `pulumi up --refresh`"
        ]
    for warning in status.get("warnings", ()):
        pulumi.log.warn(f"{subject}: {warning}", component)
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
