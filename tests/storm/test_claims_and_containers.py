"""Storms on the other set-ups: our DRA driver, and containers beside VMs under each of our publishers."""

import pytest

from tests.storm.command import check_storms


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(("setup", "seed"), [("dra", 0), ("split", 2), ("split-dra", 5)])
def test_every_promise_holds(setup, seed):
    check_storms(seed=seed, faults=200, setup=setup)
