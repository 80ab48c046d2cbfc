"""A pool: a set of nodes, and what is done with their GPUs."""

from collections.abc import Iterator

from gpu_fabric.problems import Problem
from gpu_fabric.spec.pool_keys import PoolKeys
from gpu_fabric.spec.rules import fabric as fabric_rules
from gpu_fabric.spec.rules import node_image as node_image_rules
from gpu_fabric.spec.rules import publishing as publishing_rules
from gpu_fabric.spec.support import table as support


class PoolSpec(PoolKeys):
    """A whole pool, as declared in a cluster or assembled from its three objects."""

    def problems(self) -> Iterator[Problem]:
        for rules in (support, publishing_rules, node_image_rules):
            yield from rules.problems(self)

    def warnings(self) -> Iterator[Problem]:
        """What is allowed but may surprise."""
        for rules in (support, fabric_rules, publishing_rules, node_image_rules):
            yield from rules.warnings(self)
