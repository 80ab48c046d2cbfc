import pytest

from tests.agent.reporting import ReportingNode
from tests.agent.rig import pool


@pytest.fixture
def reporting(make_node):
    """Makes a node whose agent has not run yet."""
    made = []

    def make(spec=None, *machine, **options):
        made.append(ReportingNode(make_node(*machine, **options), spec or pool(None)))
        return made[-1]

    yield make
    for each in made:
        each.agent.close()


@pytest.fixture
def serving(reporting):
    """Makes a node that is Ready."""

    def make(*arguments, **options):
        node = reporting(*arguments, **options)
        assert node.settle() == "Ready", node.status
        return node

    return make
