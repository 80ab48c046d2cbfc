"""What our DRA driver asks of an API server that is overloaded."""

from unittest import mock

import pytest

from gpu_fabric.agent.dra_access import DraAccess
from gpu_fabric.kube.api import Api, ApiError
from gpu_fabric.kube.retries import Gate
from gpu_fabric.publish.errors import ClusterError
from tests.clock import WaitingClock

SLICE = {"metadata": {"name": "slice", "uid": "1"}}


@pytest.mark.parametrize(
    ("verb", "ask", "sent", "holds_reports"),
    [
        ("pages", lambda access: access.slices(), 1, True),
        ("replace", lambda access: access.write_slice(SLICE), 1, False),
        ("delete", lambda access: access.delete_slice(SLICE), 1, False),
        ("get", lambda access: access.claim("tenant", "claim"), 3, False),  # a pod waits for it
    ],
)
def test_only_the_read_of_a_claim_is_never_held_back(verb, ask, sent, holds_reports):
    api, clock = mock.create_autospec(Api, instance=True), WaitingClock()
    request, reports = getattr(api, verb), Gate(clock)
    request.side_effect = ApiError(429, "too many requests")
    access = DraAccess(api, "node", lambda: "uid", clock, reports)
    for _ in range(3):
        with pytest.raises(ClusterError, match="too many requests"):
            ask(access)
    assert (request.call_count, reports.seconds_closed > 0) == (sent, holds_reports)
    clock.now += 1
    with pytest.raises(ClusterError):
        ask(access)
    assert request.call_count == sent + 1
