"""What the agent remembers is compared with Fabric Manager, the Node and the disk on every pass."""

import json
import os
import shutil
import subprocess
import sys
import threading

import pytest

from gpu_fabric.fabric import paths
from gpu_fabric.kube.api import ApiError
from gpu_fabric.lab.device_manager import AdmissionError
from tests.agent.rig import BASE, DRA, eventually, pod
from tests.publish.rig import SHARED, PoolRig, pool

X1, X2, X4, X8, SLOTS = (f"{BASE}-{suffix}" for suffix in ("x1", "x2", "x4", "x8", "slots"))
slow = pytest.mark.slow


def test_a_partition_that_someone_deactivates_comes_back_and_its_vm_is_named_until_it_ends(board):
    vm = board.run_vm("a", 4)
    board.run_vm("b", 2)
    board.nvidia.deactivate_partition(1)
    board.passes_until(lambda: board.board.active == {1, 5}, 15)
    board.restart_agent()
    assert board.publish().done
    (warning,) = board.seen.warnings
    assert warning.startswith("NvLinkLost: tenant/a lost NVLink")
    assert warning.endswith("Restart the VM to get its links back.")
    assert (board.seen.lost_nvlink, board.nvidia.disturbed()) == ({"tenant/a"}, [1])

    vm.release()
    board.kubelet.pre_start(pod("a"))  # its container starts again
    assert (board.publish().done, board.seen.warnings, board.board.active) == (True, (), {1, 5})


@slow
def test_a_lost_partition_is_found_in_a_minute_though_no_file_shows_it(board, monkeypatch):
    board.run_vm("a", 4)
    monkeypatch.setattr("gpu_fabric.fabric.node.NodeFabric._change_token", lambda *_: "unchanged")
    board.publish()
    board.nvidia.deactivate_partition(1)
    board.passes_until(lambda: board.board.active == {1}, 45)


@slow
def test_a_partition_that_no_vm_had_open_comes_back_with_no_warning(board):
    board.run_partition("a", 4)
    board.nvidia.deactivate_partition(1)
    board.passes_until(lambda: board.board.active == {1}, 15)
    board.nvidia.lose_state_file()
    board.nvidia.crash_fabric_manager()
    board.passes_until(lambda: not any(each.interrupted for each in board.agent.fabric.board().activations()), 15)
    with board.host.hold(board.board.table[1]):
        assert (board.publish().done, board.seen.warnings, board.board.active) == (True, (), {1})


@slow
def test_a_draining_node_mends_a_partition_too(board):
    board.run_vm("a", 4)
    board.nvidia.deactivate_partition(1)
    board.until(lambda: board.workloads("Drain") and board.board.active == {1})
    assert board.seen.lost_nvlink == {"tenant/a"}


@slow
def test_an_emptied_record_costs_no_link_while_the_agent_remembers(board):
    board.run_vm("a", 4)
    board.nvidia.crash_fabric_manager()
    board.nvidia.empty_partition_record()
    assert board.publish().done
    assert (board.board.active, board.nvidia.disturbed(), board.seen.warnings) == ({1}, [], ())
    assert json.loads(board.host.read(paths.ACTIVE_RECORD))["partitions"][0]["id"] == 1


@slow
@pytest.mark.parametrize("loss", ["empty_partition_record", "lose_state_file"])
def test_a_restart_that_cannot_resume_is_mended_and_reported(board, loss):
    board.run_vm("a", 4)
    board.restart_agent()
    board.nvidia.crash_fabric_manager()
    getattr(board.nvidia, loss)()
    board.passes_until(lambda: board.board.active == {1}, 15)
    assert (len(board.seen.warnings), board.seen.lost_nvlink, board.nvidia.disturbed()) == (1, {"tenant/a"}, [1])


@slow
def test_a_partition_that_cannot_come_back_is_reported_and_not_tried_without_pause(board):
    board.run_vm("a", 2)
    board.nvidia.fail_activation(board.board.table[3][0])
    board.nvidia.deactivate_partition(3)
    board.passes_until(lambda: len(board.board.log) == 2, 15)
    for _ in range(5):
        board.publish()
    assert "It is still down" in board.warnings("NvLinkLost")[0]
    assert board.board.log == [("activate", 3)] * 2
    board.nvidia.mend_fabric()
    board.passes_until(lambda: board.board.active == {3}, 45)


@slow
def test_a_hung_fabric_manager_stops_the_offer_and_never_holds_up_a_pass(board):
    board.run_vm("a", 2)
    board.board.gate.clear()
    board.clock.skip(30)
    for _ in range(3):
        passing = threading.Thread(target=board.step, args=["Published"], daemon=True)
        passing.start()
        board.until(lambda passing=passing: not passing.is_alive())
        assert (board.seen.obstacle.reason, board.seen.warnings) == ("FabricManagerBusy", ())
    assert not any(board.kubelet.allocatable().values())
    board.board.gate.set()
    assert (board.publish().done, board.board.log) == (True, [("activate", 3)])


@slow
def test_the_wait_for_a_hung_fabric_manager_says_how_to_end_it(board):
    board.nvidia.hang_fabric_manager()
    board.clock.skip(30)
    eventually(lambda: board.step("Published") or board.seen.obstacle.reason == "WaitingForFabricManager")
    assert f"no answer in 30 s at {paths.SOCKET}" in board.seen.obstacle.message
    assert "systemctl restart nvidia-fabricmanager" in board.seen.obstacle.message
    board.nvidia.mend_fabric()
    assert board.publish().done


@slow
def test_a_partition_activated_by_hand_is_reported_until_something_holds_it(board):
    board.activate_by_hand(3)
    board.publish()
    (warning,) = board.warnings("PartitionUnclaimed")
    assert "`gpu-fabric fabric deactivate 3`" in warning
    with board.host.hold(board.board.table[3]):
        assert (board.publish().done, board.seen.warnings) == (True, ())


def claim_of(count):
    results = [{"driver": "gpu.nvidia.com", "pool": "node", "device": f"gpu-{n}"} for n in range(count)]
    return {
        "metadata": {"name": "c", "namespace": "tenant"},
        "status": {"allocation": {"devices": {"results": results}}},
    }


def test_in_a_dra_pool_a_partition_that_nobody_holds_is_reported_and_left_alone(rig):
    dra = rig(**SHARED, **DRA)
    dra.publish()

    def unclaimed():
        dra.publish()
        return [warning.partition(" is active")[0].partition(" are active")[0] for warning in dra.seen.warnings]

    dra.activate_by_hand(3)
    assert unclaimed() == ["PartitionUnclaimed: partition 3 (0000:52:00.0, 0000:61:00.0)"]
    dra.kubelet.admit(pod("idle-container"), [claim_of(2)])
    assert unclaimed() == []
    dra.activate_by_hand(4)
    assert unclaimed() == ["PartitionUnclaimed: partitions 3, 4"]
    dra.host.hold(dra.board.table[3], "train.py")
    assert unclaimed() == ["PartitionUnclaimed: partition 4 (0000:1b:00.0, 0000:43:00.0)"]
    assert (dra.board.active, dra.board.log) == ({3, 4}, [])


@slow
def test_in_a_dra_pool_a_vm_without_its_partition_is_named(rig):
    dra = rig(**SHARED, **DRA)
    dra.publish()
    dra.host.load_module("vfio_pci")
    for address in dra.board.table[3]:  # as NVIDIA's driver prepares a claim
        dra.host.write(f"sys/bus/pci/devices/{address}/driver_override", "vfio-pci")
        dra.host.write("sys/bus/pci/drivers/nvidia/unbind", address)
        dra.host.write("sys/bus/pci/drivers/vfio-pci/bind", address)
    dra.start_vm(3, "tenant/a")
    assert (dra.publish().done, dra.seen.warnings) == (True, ())
    dra.nvidia.deactivate_partition(3)
    dra.publish()
    assert (len(dra.warnings("NvLinkLost")), dra.seen.lost_nvlink) == (1, {"tenant/a"})


def test_a_counter_that_someone_changes_is_written_again(board):
    for damage in ({"capacity": {SLOTS: "0"}, "allocatable": {SLOTS: "8"}}, {"capacity": {}, "allocatable": {}}):
        board.status, patches = damage, len(board.patches)
        board.publish()
        board.publish()
        assert (board.status["capacity"][SLOTS], board.status["allocatable"][SLOTS]) == ("8", "8")
        assert len(board.patches) == patches + 1


@slow
def test_older_counts_from_the_kubelet_are_corrected_between_passes(board):
    board.run_partition("a", 4)
    board.until(lambda: board.status["allocatable"][X2] == "4")
    board.status["allocatable"][X2] = "8"
    board.until(lambda: board.status["allocatable"][X2] == "4")


@slow
def test_the_counter_falls_to_zero_when_a_new_agent_has_nothing_to_offer(board):
    board.restart_agent()
    board.cordoned = board.gpus
    assert not board.publish().done
    assert board.status["allocatable"][SLOTS] == "0"


@slow
@pytest.mark.parametrize("intent", ["Serve", "Release"])
def test_a_resource_name_that_the_agent_may_no_longer_remove_blocks_nothing(rig, intent):
    old = "example.com/old"
    node = rig("workstation", devicePlugin={"resourceName": old})
    node.publish()
    apply = node._patch

    def admission(patch):
        if old in patch["capacity"]:
            raise ApiError(403, "a gpu-fabric agent may change only our resources")
        apply(patch)

    node._patch, node.pool = admission, pool()
    node.restart_agent()
    outcome = node.settle(node.pool, intent).steps["Published" if intent == "Serve" else "Withdrawn"]
    assert outcome.done
    assert any(f"still shows {old}" in warning for warning in outcome.warnings)
    node.status["allocatable"][old] = "0"  # as the kubelet does to a plugin that has gone
    assert node.settle(node.pool, "Release").phase == "Released"
    assert (node.gpu_drivers(), node.seen.steps["Withdrawn"].warnings) == ({"nvidia"}, ())


@slow
def test_keys_that_cannot_be_removed_for_another_cause_are_not_given_up(rig):
    node = rig("workstation", devicePlugin={"resourceName": "example.com/old"})
    node.publish()
    node.patch_error = ApiError(0, "no answer")
    node.until(lambda: (outcome := node.step("Withdrawn", "Release")) and outcome.reason == "NodeStatusNotCleared")
    assert "reaches the API server" in node.seen.obstacle.message
    node.patch_error = None
    assert (node.settle(node.pool, "Release").phase, node.status["capacity"]) == ("Released", {})


def test_a_grant_that_cannot_be_recorded_stops_the_offer_until_one_can(board):
    obstacle = board.state_dir / ".grants.json.new"
    obstacle.mkdir()
    with pytest.raises(AdmissionError, match="Cannot write"):
        board.admit("a", {X2: 2})
    assert (board.publish().reason, board.seen.phase) == ("StateNotWritable", "Failed")
    assert (set(board.kubelet.allocatable().values()), board.status["allocatable"][SLOTS]) == ({0}, "0")
    obstacle.rmdir()
    assert board.publish().done
    assert board.run_partition("a", 2)


@slow
def test_a_wiped_grant_record_is_written_again(board):
    board.run_partition("a", 2)
    before = (board.state_dir / "grants.json").read_text()
    shutil.rmtree(board.state_dir)
    board.step("Published")
    assert (board.state_dir / "grants.json").read_text() == before


def on_a_small_file_system():
    """In a mount namespace of its own: no pod has to fail for the agent to notice."""
    node = PoolRig("hgx-h100", SHARED)
    folder = str(node.state_dir)
    node.state_dir.mkdir(parents=True, exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256k", "state", folder], check=True)
    try:
        node.publish()
        node.run_vm("a", 2)
        for spoil, mend, cause in (
            (f"cat /dev/zero > {folder}/filler; true", f"rm {folder}/filler", "No space left"),
            (f"mount -o remount,ro {folder}", f"mount -o remount,rw {folder}", "Read-only"),
        ):
            node.publish()
            subprocess.run(spoil, shell=True, check=True)
            outcome = node.publish()
            assert (node.seen.phase, outcome.reason) == ("Failed", "StateNotWritable"), node.seen.obstacle
            assert cause in outcome.message
            assert not any(node.kubelet.allocatable().values())
            node.kubelet.pre_start(pod("a"))
            subprocess.run(mend, shell=True, check=True)
            assert (node.publish().done, node.kubelet.allocatable()[X1], node.board.active) == (True, 6, {3})
    finally:
        subprocess.run(["umount", "-l", folder], check=True)
        node.close()


@slow
def test_a_full_or_read_only_state_folder_offers_nothing_and_recovers():
    unshare = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    program = "import tests.publish.test_read_back as test; test.on_a_small_file_system()"
    done = subprocess.run([*unshare, sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
