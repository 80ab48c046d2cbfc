"""`gpu_fabric.controller.gpu_operator`, which takes the GPU Operator's objects as plain data."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from gpu_fabric.api.views.gpu_operator import EDITS_ANNOTATION as ANNOTATION
from gpu_fabric.api.views.gpu_operator import OperatorDriverView
from gpu_fabric.controller.integrations.gpu_operator import environment
from gpu_fabric.kube.api import Object
from gpu_fabric.outcome import Outcome
from gpu_fabric.spec.pool import PoolSpec

__all__ = ["ANNOTATION", "Patch", "Plan", "plan"]


@dataclass(frozen=True)
class Patch:
    """An `EnvironmentPatch` that names its object."""

    api_version: str
    kind: str
    name: str
    body: Object
    nodes: tuple[str, ...]
    pools: tuple[str, ...]


@dataclass(frozen=True)
class Plan:
    patches: list[Patch] = field(default_factory=list)
    problems: dict[str, Outcome] = field(default_factory=dict)


def plan(objects: Sequence[Object], pools: Iterable[PoolSpec], nodes: Mapping[str, Mapping[str, str]]) -> Plan:
    """What to change in the live ClusterPolicy and NVIDIADriver `objects`, given every node's labels by name."""
    found = environment.plan([OperatorDriverView.of(each) for each in objects], pools, nodes)
    return Plan(
        [Patch(p.target.api_version, p.target.kind, p.target.name, p.body, p.nodes, p.pools) for p in found.patches],
        {pool: Outcome("failed", error.reason, error.message) for pool, error in found.errors.items()},
    )
