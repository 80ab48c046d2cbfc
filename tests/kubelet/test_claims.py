"""The contract of our DRA driver, under a real kubelet and containerd. The tests run in order."""

import pytest

from tests.dra.contract import Contract, board  # noqa: F401
from tests.kubelet.claims import ClaimsBoard
from tests.kubelet.installation import make_board
from tests.kubelet.namespaces import running_node

pytestmark = [pytest.mark.kubelet, pytest.mark.xdist_group("kubelet")]


@pytest.fixture(scope="module")
def cluster():
    with running_node(make_board) as node:
        cluster = ClaimsBoard(node)
        yield cluster
        print(cluster.log("agent")[-6000:], node.logs())  # shown if the last test has failed


class TestUnderKubelet(Contract):
    pass
