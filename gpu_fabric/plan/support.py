"""The rows of the support table that one node answers for."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from gpu_fabric.problems import Problem
from gpu_fabric.spec.node_image import NodeImageSettings
from gpu_fabric.spec.pool_keys import PoolKeys
from gpu_fabric.spec.support import table
from gpu_fabric.spec.support.row import Check, Row
from gpu_fabric.spec.support.setup import setup_of


class NodeCheck(NamedTuple):
    """One check, and what to say if the node does not pass it."""

    check: Check
    row: Row
    problem: Problem


@dataclass(frozen=True)
class SupportPlan:
    """What a pool leaves for its nodes to check."""

    pool: PoolKeys

    @property
    def has_known_dra_driver(self) -> bool:
        """Whether the DRA driver is a release of NVIDIA's whose source the table was read from."""
        dra = self.pool.dra
        return dra is not None and dra.image is None and not dra.is_newer_than_known

    def checks(self, system: NodeImageSettings | None, ids: Collection[str]) -> list[NodeCheck]:
        """The checks of a node that runs `system` and has these GPUs. What preview has said is not said again."""
        declared, shown = setup_of(self.pool), setup_of(self.pool, system, ids)
        return [
            NodeCheck(row.check, row, table.problem_of(row, shown))
            for row in table.rows_of(shown)
            if row.check and not (row.check is Check.SHOWN and row.verdict == "needs" and row.when.matches(declared))
        ]
