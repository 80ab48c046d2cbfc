import contextlib

import pytest

from tests.publish.rig import SHARED, PoolRig


@pytest.fixture
def rig():
    """Makes a node in a pool with these keys."""
    with contextlib.ExitStack() as stack:
        yield lambda machine="hgx-h100", **keys: stack.enter_context(contextlib.closing(PoolRig(machine, keys)))


@pytest.fixture
def board(rig):
    """An idle H100 board in shared mode."""
    made = rig(**SHARED)
    assert made.publish().reason == "Published"
    return made
