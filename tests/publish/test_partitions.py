"""Shared mode, through the gRPC APIs."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpu_fabric.lab.device_manager import AdmissionError, PreStartError
from tests.agent.rig import BASE, eventually, pod
from tests.publish.rig import SHARED, pool

X1, X2, X4, X8, SLOTS = (f"{BASE}-{suffix}" for suffix in ("x1", "x2", "x4", "x8", "slots"))
slow = pytest.mark.slow


def test_each_pod_gets_one_active_partition_and_freed_gpus_change_size(board):
    got = {name: board.run_partition(name, size) for name, size in {"a": 4, "b": 2, "c": 1, "d": 1}.items()}
    assert board.board.active_sets() == {admission.addresses for admission in got.values()}
    assert board.publishing.held() == set(board.gpus)
    assert got["b"].env == {"PCI_RESOURCE_GPU-FABRIC_IO_HGX-X2": ",".join(board.board.table[5])}
    groups = sorted(gpu.group for gpu in board.host.layout.gpus if gpu.address in board.board.table[5])
    cdevs = board.cdevs(*board.board.table[5])
    assert got["b"].device_paths == (*(f"/dev/vfio/{group}" for group in groups), *cdevs, "/dev/vfio/vfio")
    assert {(g.pod, g.partition) for g in board.publishing.grants()} >= {("tenant/a", 1), ("tenant/b", 5)}
    board.until(lambda: board.status["allocatable"] == {X1: "2", X2: "2", X4: "4", X8: "0", SLOTS: "8"})

    board.end("a")
    board.until(lambda: got["a"].addresses not in board.board.active_sets())
    assert set(board.run_partition("e", 2).addresses) < set(got["a"].addresses)


def test_a_partition_is_activated_before_the_start_and_not_on_allocation(board):
    board.admit("a", {X2: 2})
    assert not board.board.active
    board.kubelet.pre_start(pod("a"))
    board.kubelet.pre_start(pod("a"))
    assert board.board.log == [("activate", 3)]


def test_a_partition_is_reset_between_tenants_though_no_release_was_seen(board):
    board.run_partition("a", 8)
    board.kubelet.remove(pod("a"))
    board.run_partition("b", 8)
    assert board.board.log == [("activate", 0), ("deactivate", 0), ("activate", 0)]


@slow
def test_a_partition_that_was_left_active_is_reset_for_its_first_tenant(board):
    board.activate_by_hand(0)
    board.run_partition("a", 8)
    assert board.board.log == [("deactivate", 0), ("activate", 0)]


def test_a_wrong_count_is_refused_with_the_lines_to_write(board):
    with pytest.raises(AdmissionError, match=f"not {X2}: 4; ask for one of .*{X4}: 4"):
        board.admit("a", {X2: 4})
    assert not board.publishing.held()


@slow
def test_an_init_container_passes_its_partition_on(board):
    first = {"name": "init", "resources": {"limits": {X2: 2}}}
    admission = board.kubelet.admit(pod("a", {X2: 2}, initContainers=[first]))
    board.kubelet.pre_start(pod("a"))
    assert board.board.active_sets() == {admission.addresses}
    assert len(board.publishing.grants()) == 1


def test_a_fixed_layout_lists_each_gpu_under_one_size_and_has_no_counter(rig):
    fixed = rig(**SHARED, devicePlugin={"partitions": [4, 2, 1, 1]})
    assert fixed.publish().done
    assert fixed.kubelet.capacity() == {X4: 4, X2: 2, X1: 2}
    for name, size in {"a": 1, "b": 1, "c": 2, "d": 4}.items():
        fixed.run_partition(name, size)
    assert fixed.patches == [dict.fromkeys(("capacity", "allocatable"), {X4: "4", X2: "2", X1: "2"})]  # noqa: RUF024


@slow
def test_a_layout_that_the_board_cannot_hold_fails_and_one_with_a_gpu_out_warns(rig):
    fixed = rig(**SHARED, devicePlugin={"partitions": [4, 4]})
    fixed.publish()
    fixed.break_gpu(fixed.gpus[0])
    short = fixed.publish()
    assert short.done
    assert "only [4] is offered" in short.warnings[0]

    fixed.board.unlisted.add(2)
    fixed.restart_agent()
    outcome = fixed.publish()
    assert (outcome.state, outcome.reason) == ("failed", "LayoutDoesNotFit")
    assert "has room for [4]" in outcome.message


@slow
def test_partitions_that_would_split_an_iommu_group_are_not_offered(rig):
    shared_groups = rig("hgx-h100-shared-groups", **SHARED)
    outcome = shared_groups.publish()
    assert shared_groups.kubelet.allocatable() == {X1: 4, X2: 8, X4: 8, X8: 8}
    assert "Partitions 7, 9, 11, 13 are not offered" in outcome.warnings[0]


@slow
def test_an_unusable_gpu_takes_its_partitions_with_it_and_brings_them_back(board):
    board.break_gpu(board.gpus[0])
    board.publish()
    assert board.kubelet.allocatable() == {X1: 7, X2: 6, X4: 4, X8: 0}
    assert board.status["capacity"][SLOTS] == "7"
    board.host.clear_faults()
    board.clock.skip(60)  # past the binder's back-off
    board.publish()
    assert board.kubelet.allocatable() == dict.fromkeys((X1, X2, X4, X8), 8)


def test_an_idle_pass_asks_fabric_manager_nothing_and_writes_nothing(board):
    def activity():
        return len(board.board.requests), len(board.patches), (board.state_dir / "grants.json").stat().st_mtime_ns

    before = activity()
    for _ in range(3):
        assert board.step("Published").done
    assert activity() == before
    assert len(board.patches) == 1


@slow
def test_with_fabric_manager_down_no_container_starts_and_nothing_is_offered(board):
    board.admit("a", {X2: 2})
    board.nvidia.stall_fabric_manager()
    with pytest.raises(PreStartError, match=r"cannot activate .* still starting"):
        board.kubelet.pre_start(pod("a"))
    assert (board.step("Published"), board.seen.obstacle.reason) == (None, "WaitingForFabricManager")
    assert not any(board.kubelet.allocatable().values())
    assert board.status["capacity"][SLOTS] == "2"

    board.nvidia.stall_fabric_manager(False)
    board.publish()
    board.kubelet.pre_start(pod("a"))
    assert board.board.active == {3}
    assert not board.publish().warnings


@slow
def test_a_release_that_fails_is_tried_again(board):
    board.run_partition("a", 2)
    board.publish()
    board.nvidia.stall_fabric_manager()
    asked = len(board.board.requests)
    board.end("a")
    board.until(lambda: ["list"] in board.board.requests[asked:])
    assert board.board.active == {3}
    board.nvidia.stall_fabric_manager(False)
    board.until(lambda: not board.board.active)


@slow
def test_a_partition_activated_by_hand_gives_way_only_if_nobody_uses_it(board):
    board.activate_by_hand(1)
    with board.host.hold(board.board.table[4], "qemu-by-hand"):
        board.admit("a", {X2: 2})
        with pytest.raises(PreStartError, match="overlaps partition 1, which is active and in use"):
            board.kubelet.pre_start(pod("a"))
    board.kubelet.pre_start(pod("a"))
    assert board.board.active == {3}


@slow
def test_the_step_is_not_done_until_the_counter_is_on_the_node(rig):
    unlucky = rig(**SHARED)
    unlucky.patch_error = RuntimeError("forbidden")
    outcome = unlucky.publish()
    assert (outcome.state, outcome.reason) == ("working", "CounterNotPublished")
    unlucky.patch_error = None
    assert unlucky.publish().done
    assert unlucky.status["capacity"][SLOTS] == "8"


@slow
def test_kata_has_its_partition_before_the_sandbox_and_keeps_it_at_the_start(rig):
    kata = rig(**SHARED, workload="kata")
    kata.publish()
    admission = kata.admit("a", {X2: 2})
    assert kata.board.active_sets() == {admission.addresses}
    with kata.host.hold(admission.addresses):
        kata.kubelet.pre_start(pod("a"))
    assert kata.board.log == [("activate", 3)]


@slow
def test_a_hung_fabric_manager_neither_blocks_admission_nor_loses_the_grant(rig):
    kata = rig(**SHARED, workload="kata")
    kata.publish()
    kata.board.gate.clear()
    with ThreadPoolExecutor(1) as thread:
        admitting = thread.submit(kata.admit, "a", {X2: 2})
        eventually(kata.publishing.held)
        for _ in range(3):  # longer than a grant lasts that the kubelet does not list
            kata.clock.skip(3)
            kata.workloads()
        kata.until(admitting.done)
    admission = admitting.result()
    assert kata.publishing.grants()[0].addresses == admission.addresses
    threading.Timer(0.05, kata.board.gate.set).start()
    kata.kubelet.pre_start(pod("a"))
    assert kata.board.log == [("activate", 3)]


@slow
def test_a_renamed_pool_keeps_serving_the_old_name_to_the_pod_that_has_it(board):
    old = board.run_partition("a", 4)
    board.pool = pool(**SHARED, name="new")
    assert board.publish().done
    assert board.kubelet.allocatable()["gpu-fabric.io/new-x4"] == 4
    assert all(key.startswith("gpu-fabric.io/new-") for key in board.status["capacity"])
    board.kubelet.pre_start(pod("a"))
    assert set(board.run("b", {"gpu-fabric.io/new-x4": 4}).addresses).isdisjoint(old.addresses)
