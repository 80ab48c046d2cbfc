"""How often a failing API server is asked, in time that passes only by waiting."""

import itertools
import math
import threading

import pytest

from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import ApiError
from gpu_fabric.kube.informer import Informer
from gpu_fabric.kube.retries import AGENT_WATCH_RETRY_SECONDS, Gate, HeldBackError, Retries
from tests.clock import WaitingClock


def times_of_lists(*, list_fails=lambda now: False, watch_lasts=0.0, list_takes=0.0, longest=None):
    """When an informer lists in ten minutes. Each of its watches breaks."""
    clock, times, over = WaitingClock(), [], threading.Event()

    class Failing:
        def pages(self, *_, **__):
            if clock.now > 600:
                informer.stop()
                over.set()
            else:
                times.append(clock.now)
            clock.now += list_takes
            if list_fails(clock.now):
                raise ApiError(0, "no answer")
            yield {"metadata": {"resourceVersion": "1"}, "items": []}

        def watch(self, *_, **__):
            clock.now += watch_lasts
            raise ApiError(429, "too many requests")

    informer = Informer(Failing(), kinds.NODE, lambda: None, clock=clock)
    informer.longest_retry_seconds = longest or informer.longest_retry_seconds
    informer.start()
    assert over.wait(30)
    return times


def gaps(times):
    return [later - earlier for earlier, later in itertools.pairwise(times)]


@pytest.mark.parametrize("failing", ["lists", "watches"])
@pytest.mark.parametrize(("longest", "bound"), [(None, 5), (AGENT_WATCH_RETRY_SECONDS, 30)])
def test_an_informer_asks_again_at_once_and_then_less_and_less_often(failing, longest, bound):
    times = times_of_lists(list_fails=lambda now: failing == "lists", longest=longest)
    late = gaps([each for each in times if each >= bound])
    assert times[1] <= 0.2
    assert bound / 2 <= min(late) < max(late) <= bound


def test_a_timeout_counts_as_a_long_failure():
    times = times_of_lists(list_fails=lambda now: True, list_takes=20, longest=60)
    assert gaps(times)[1] >= 20 + 10


def test_an_outage_that_is_over_does_not_slow_the_next_recovery():
    times = times_of_lists(list_fails=lambda now: now < 100, watch_lasts=20, longest=60)
    assert max(gaps([each for each in times if each >= 100])) <= 20.2


def test_those_who_failed_together_do_not_come_back_together():
    pauses = [Retries(WaitingClock(), 10, 60).failed() for _ in range(200)]
    assert {math.floor(each) for each in pauses} >= {5, 6, 7, 8, 9}


def attempt(gate, code=None):
    """Whether the request was sent."""
    try:
        with gate.request():
            if code is not None:
                raise ApiError(code, "the cause")
    except ApiError as error:
        if isinstance(error, HeldBackError):
            return False
    return True


@pytest.mark.parametrize("code", [0, 429, 500, 503, 504])
def test_a_gate_holds_requests_back_with_the_cause_until_the_server_answers(code):
    clock, times = WaitingClock(), []
    gate = Gate(clock)
    while clock.now < 600:
        times += [clock.now] * attempt(gate, code)
        clock.now += 0.25
    late = gaps([each for each in times if each >= 15])
    assert times[1] <= 1
    assert 7.5 <= min(late) < max(late) <= 15

    clock.now += 15
    attempt(gate, code)
    with pytest.raises(HeldBackError, match="the cause") as held, gate.request():
        pass
    assert held.value.code == code

    clock.now += 15
    assert [attempt(gate), attempt(gate), attempt(gate, code)] == [True] * 3
    assert 0.5 <= gate.seconds_closed <= 1


@pytest.mark.parametrize("code", [403, 404, 409, 422])
def test_a_refusal_holds_nothing_back(code):
    gate = Gate(WaitingClock())
    assert [attempt(gate, code), attempt(gate, code), gate.seconds_closed] == [True, True, 0]
