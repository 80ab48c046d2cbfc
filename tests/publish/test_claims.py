"""`Claims` by itself, as any front end would use it, on a board that the agent has set up."""

import subprocess
import sys

import pytest

from gpu_fabric import pci
from gpu_fabric.publish.claims.devices import devices_of
from gpu_fabric.publish.claims.record import Owner
from gpu_fabric.publish.errors import RefusedError
from gpu_fabric.publish.publisher import Services
from tests.publish.rig import SHARED

FIRST, SECOND = Owner("board", "first"), Owner("board", "second")


@pytest.fixture
def made(rig):
    node = rig(**SHARED)
    node.publish()
    node.agent.close()
    services = Services.build(node.host, node.state_dir, None, None, lambda: None)
    services.file.load()
    groups = pci.usable_groups(node.host, pci.scan(node.host), node.gpus)
    services.partitions.use_board(node.agent.fabric.board())
    services.claims.use_devices(devices_of(node.host, groups, by_cdev=False), partitioned={"board"})
    yield node, services.claims, {number: frozenset(gpus) for number, gpus in node.board.table.items()}
    services.partitions.close()


def test_prepare_is_repeatable_and_a_gpu_has_one_owner(made):
    node, claims, gpus = made
    prepared = claims.prepare(FIRST, gpus[1])
    assert (prepared.partition, len(set().union(*prepared.nodes_by_address.values()))) == (1, 9)  # with vfio's own
    assert claims.prepare(FIRST, gpus[1]) == prepared
    with pytest.raises(RefusedError, match="is held by"):
        claims.prepare(SECOND, gpus[3])
    with pytest.raises(RefusedError, match=r"holds .* already"):
        claims.prepare(FIRST, gpus[2])
    assert (claims.held(), node.board.log) == ({FIRST: gpus[1]}, [("activate", 1)])


def test_a_late_release_frees_nothing_that_the_next_owner_holds(made):
    node, claims, gpus = made
    claims.prepare(FIRST, gpus[1])
    claims.reserve(SECOND, gpus[1], has_ended=lambda owner: owner == FIRST)
    claims.prepare(SECOND, gpus[1])
    claims.release(FIRST)
    assert (claims.held(), node.board.active) == ({SECOND: gpus[1]}, {1})
    claims.release(SECOND)
    node.until(lambda: not node.board.active)
    assert node.board.log == [("activate", 1), ("deactivate", 1)] * 2


@pytest.mark.slow
def test_claims_load_no_kubelet_protocol():
    imports = "import sys, gpu_fabric.publish.claims.ledger; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", imports], capture_output=True, text=True, check=True).stdout.split()
    assert "gpu_fabric.publish.claims.partitions" in loaded
    assert [name for name in loaded if any(word in name for word in ("grpc", "kubelet", "device_plugin"))] == []
