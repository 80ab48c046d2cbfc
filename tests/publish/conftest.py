import contextlib

import pytest

from tests.publish.rig import PoolRig


@pytest.fixture
def rig():
    """Makes a node in a pool with these keys."""
    with contextlib.ExitStack() as stack:
        yield lambda machine="hgx-h100", **keys: stack.enter_context(contextlib.closing(PoolRig(machine, keys)))
