"""Virtual time, and what a seed decides."""

import threading

import pytest

from gpu_fabric.publish import worker
from tests.storm.faults import FAULTS
from tests.storm.runtime import virtual_runtime
from tests.storm.runtime.scheduler import Process
from tests.storm.storm import started_storm


def test_our_own_threads_run_in_virtual_time():
    with virtual_runtime(0) as scheduler:
        runs = []
        worker.Worker("hourly", scheduler.clock, lambda: runs.append(scheduler.now) or 3600).run_soon()
        scheduler.sleep(8000)
    assert runs == [0, 3600, 7200]
    assert worker.threading is threading


def test_a_killed_process_takes_no_further_step():
    steps = []

    def work():
        try:
            scheduler.sleep(2)
        finally:
            steps.append("cleaned up")

    with virtual_runtime(0) as scheduler:
        scheduler.spawn(work, process := Process("victim"))
        scheduler.sleep(1)
        process.kill()
        scheduler.sleep(10)
        assert steps == []


def test_a_thread_that_fails_ends_the_run():
    with virtual_runtime(0) as scheduler:
        scheduler.spawn(lambda: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            scheduler.sleep(1)


@pytest.mark.slow
def test_a_seed_gives_the_same_steps_again():
    def steps(seed):
        with started_storm(seed) as storm:
            storm.rage(10, FAULTS)
            return list(storm.world.steps)

    assert steps(1) == steps(1) != steps(5)
