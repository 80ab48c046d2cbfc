"""Rules about Fabric Manager that involve other keys of the pool."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from gpu_fabric.spec.problems import Problem

if TYPE_CHECKING:
    from gpu_fabric.spec.pool import PoolSpec


def problems(pool: "PoolSpec") -> Iterator[Problem]:
    return iter(())


def warnings(pool: "PoolSpec") -> Iterator[Problem]:
    return iter(())
