"""Warnings in a program: each is said once, and not at all if its name is in `acceptWarnings`."""

from collections.abc import Collection, Iterable

import pulumi

from gpu_fabric.spec import Problem
from gpu_fabric.spec.warnings import status_line, warning_lines
from pulumi_gpu_fabric import _registry


def of_declaration(warnings: Iterable[Problem], accepted: Collection[str], resource: pulumi.Resource | None) -> None:
    said = _registry.said()
    new = [each for each in warnings if (each.name, each.message) not in said]
    said.update((each.name, each.message) for each in new)
    for line in warning_lines(new, accepted):
        pulumi.log.warn(line, resource)


def of_status(pool: str, warnings: Iterable[str], accepted: Collection[str], resource: pulumi.Resource) -> None:
    """A pool's attachments repeat its status, and its nodes repeat some warnings of its declaration."""
    said = _registry.said()
    silenced = [*accepted, *(name for name, _ in said)]
    for warning in warnings:
        line = status_line(warning, silenced)
        if line and ("", text := f"GpuPool {pool}: {line}") not in said:
            said.add(("", text))
            pulumi.log.warn(text, resource)
