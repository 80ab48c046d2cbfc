"""Half of CI's faults. Each half has a file, so that two workers can share them."""

import pytest

from tests.storm.command import check_storms


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_every_promise_holds():
    check_storms(seed=10, faults=1000)
