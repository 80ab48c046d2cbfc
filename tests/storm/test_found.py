"""What storms have found, each as its shortest story."""

import pytest

from gpu_fabric import pci
from gpu_fabric.lab.hardware import SimulatedHost
from gpu_fabric.spec import names
from tests.storm.cluster.api_server import DEFINITION
from tests.storm.faults import FAULTS
from tests.storm.node.containers import RivalPlugin
from tests.storm.storm import started_storm
from tests.storm.truth import Truth


def test_the_holder_of_a_removed_card_does_not_hold_its_successor(tmp_path):
    host = SimulatedHost.create(tmp_path, "workstation")
    gone, kept = (gpu.address for gpu in host.layout.gpus)
    host.hold([gone, kept], command="nvidia-persistenced")
    host.remove_from_bus(gone)
    host.mend(gone)
    assert [holder.address for holder in pci.holders(host, pci.scan(host), [gone, kept])] == [kept]


@pytest.mark.slow
def test_a_lost_partition_is_reported_and_mended_while_a_rival_pauses_the_agent():
    with started_storm(0) as storm:
        world, board = storm.world, storm.world.board
        vm = world.tenants[board].start(2)
        RivalPlugin(board, {"metadata": {"name": "rival"}})
        world.scheduler.sleep(5)
        board.expose(*vm.addresses, why="another client")
        board.nvidia.deactivate_partition(vm.partition)
        world.scheduler.sleep(30)
        (report,) = (each for each in world.reports() if each.startswith("board"))
        assert "ForeignPublisher" in report
        assert f"NvLinkLost: {vm.name}" in report
        assert board.nvidia.active() == [vm.partition]


@pytest.mark.slow
def test_a_dead_gpu_leaves_the_offer_while_the_gpu_node_kind_is_gone():
    with started_storm(0) as storm:
        world, board = storm.world, storm.world.board
        gpu = board.gpus[0]
        definition = DEFINITION, f"gpunodes.{names.GROUP}", ""
        world.stack.withheld.add(definition)
        world.server.delete(*definition)
        world.scheduler.sleep(5)
        assert Truth(board).offers(gpu)
        board.remove_from_bus(gpu)
        world.scheduler.sleep(30)
        assert not Truth(board).offers(gpu)


@pytest.mark.slow
@pytest.mark.parametrize("file", ["module-map.json", "fabric-manager.json"])
def test_lost_nvlink_is_reported_while_a_damaged_file_cannot_be_mended(file):
    with started_storm(1) as storm:
        world, board = storm.world, storm.world.board
        vm = world.tenants[board].start(2)
        (board.state_dir / file).write_text("{")
        next(FAULTS["state_folder_is_full"].throw(board))
        world.scheduler.sleep(20)
        next(FAULTS["fabric_manager_starts_cold"].throw(board))
        world.scheduler.sleep(50)
        (report,) = (each for each in world.reports() if each.startswith("board"))
        assert f"NvLinkLost: {vm.name}" in report


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "change"),  # a node whose driver pod is to go is only observed, so the mode changes on a host driver
    [(0, {"logLevel": "error"}), (1, {"logLevel": "error"}), (0, {"mode": "full-passthrough"})],
    ids=str,
)
@pytest.mark.parametrize("agent_restarts", [False, True])
def test_lost_nvlink_is_reported_while_a_new_gpu_node_has_other_fabric_settings(seed, change, agent_restarts):
    with started_storm(seed) as storm:
        world, board = storm.world, storm.world.board
        vm = world.tenants[board].start(2)
        world.declared("hgx")["fabricManager"] |= change
        world.stack.again()
        world.scheduler.sleep(20)
        next(FAULTS["gpu_node_is_deleted"].throw(board))  # and with it the settings that the VM runs under
        world.scheduler.sleep(20)
        if agent_restarts:
            next(FAULTS["agent_is_killed"].throw(board))
            world.scheduler.sleep(20)
        board.expose(*vm.addresses, why="another client")
        board.nvidia.deactivate_partition(vm.partition)
        world.scheduler.sleep(50)
        (report,) = (each for each in world.reports() if each.startswith("board"))
        assert f"NvLinkLost: {vm.name}" in report
        assert board.nvidia.active() == [vm.partition]
