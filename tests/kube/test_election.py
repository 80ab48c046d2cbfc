import pytest

from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import Api, ApiError
from gpu_fabric.kube.election import Election
from gpu_fabric.lab.processes import wait_for

pytestmark = pytest.mark.lab


class Severable(Api):
    severed = False

    def get(self, *arguments):
        if self.severed:
            raise ApiError(0, "cut off")
        return super().get(*arguments)


def test_one_leads_at_a_time_through_a_partition_and_a_resignation(control_plane):
    apis = {name: Severable(control_plane.kubeconfig) for name in "ab"}
    elections = {
        name: Election(api, "default", "election-test", name, lambda: None, seconds=3) for name, api in apis.items()
    }

    def leaders():
        found = [name for name, election in elections.items() if election.leading]
        assert len(found) <= 1
        return found

    for election in elections.values():
        election.start()
    (first,) = wait_for(leaders, "a leader")
    apis[first].severed = True
    (second,) = wait_for(lambda: set(leaders()) - {first}, "a successor")
    elections[second].resign()
    assert control_plane.api.get(kinds.LEASE, "election-test", "default")["spec"]["holderIdentity"] == ""
    apis[first].severed = False
    assert wait_for(leaders, "the first to lead again") == [first]
    elections[first].resign()
