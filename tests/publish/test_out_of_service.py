"""One GPU that is cordoned, dead, gone or refused by Fabric Manager costs that GPU and its partitions."""

import json

import pytest

from gpu_fabric.lab.device_manager import PreStartError
from gpu_fabric.publish.claims import cdi
from gpu_fabric.publish.kubelet.device_ids import device_id
from tests.agent.rig import BASE, pod
from tests.publish.rig import SHARED

X1, X2, X4, X8, SLOTS = (f"{BASE}-{suffix}" for suffix in ("x1", "x2", "x4", "x8", "slots"))
WHOLE = {X1: 8, X2: 8, X4: 8, X8: 8, SLOTS: 8}
ONE_OUT = {X1: 7, X2: 6, X4: 4, X8: 0, SLOTS: 7}
slow = pytest.mark.slow


def on_node(node):
    """What the scheduler sees, after one more pass."""
    node.publish()
    return dict.fromkeys(WHOLE, 0) | node.kubelet.allocatable() | {SLOTS: int(node.status["allocatable"][SLOTS])}


def take_out(node, how, address):
    if how == "cordon":
        node.cordoned = [address]
    else:
        getattr(node.host, how)(address)
    node.passes_until(lambda: node.seen.gpus[address].state in ("faulty", "cordoned"), 90)


@pytest.mark.parametrize(
    "how", ["cordon", *(pytest.param(how, marks=slow) for how in ("make_unreachable", "remove_from_bus"))]
)
def test_a_held_gpu_that_leaves_service_costs_nothing_until_its_pod_ends(board, how):
    vm = board.run_vm("a", 2)
    before, bad = on_node(board), board.board.table[3][0]
    take_out(board, how, bad)
    assert on_node(board) == before == {X1: 6, X2: 8, X4: 4, X8: 0, SLOTS: 8}
    board.restart_agent()
    assert on_node(board) == before
    assert (board.seen.phase, board.seen.holders[bad]) == ("Ready", "tenant/a")
    if how == "cordon":
        board.kubelet.pre_start(pod("a"))  # its container may start again
    assert (board.board.log, board.nvidia.disturbed(), board.seen.lost_nvlink) == ([("activate", 3)], [], set())

    vm.release()
    board.end("a")
    board.until(lambda: not board.board.active)
    assert on_node(board) == ONE_OUT


@slow
def test_a_held_partition_keeps_its_place_in_a_layout(rig):
    fixed = rig(**SHARED, devicePlugin={"partitions": [4, 2, 1, 1]})
    fixed.publish()
    fixed.cordoned = [fixed.run_partition("a", 4).addresses[0]]
    assert fixed.publish().warnings == ()
    assert fixed.kubelet.allocatable() == {X4: 4, X2: 2, X1: 2}


@slow
def test_a_cordoned_card_keeps_its_audio_and_its_cdi_devices_while_it_is_held(rig):
    kata = rig("workstation", workload="kata")
    kata.publish()
    before = kata.kubelet.allocatable()
    kata.run("a", {BASE: 1, f"{BASE}-audio": 1})
    (held,) = kata.cordoned = sorted(kata.publishing.held())
    kata.publish()
    defined = [json.loads(path.read_text()) for path in kata.host.path(cdi.FOLDER).iterdir()]
    assert device_id(held) in {device["name"] for spec in defined for device in spec["devices"]}
    assert kata.kubelet.allocatable() == before
    kata.kubelet.pre_start(pod("a"))


def fail_to_start(node, name, size):
    addresses = node.admit(name, {f"{BASE}-x{size}": size}).addresses
    with pytest.raises(PreStartError, match=r"NVLINK_ERROR.*delete the pod"):
        node.kubelet.pre_start(pod(name))
    return addresses


def test_a_failed_activation_of_the_whole_board_is_blamed_on_one_gpu(board):
    bad = board.gpus[5]
    board.nvidia.fail_activation(bad)
    fail_to_start(board, "a", 8)
    board.until(lambda: board.publish() and board.publishing.faults())
    assert {address: fault.reason for address, fault in board.publishing.faults().items()} == {bad: "ActivationFailed"}
    asked = len(board.board.log)
    with pytest.raises(PreStartError, match=f"has just failed to activate {bad}"):
        board.kubelet.pre_start(pod("a"))
    assert (len(board.board.log), board.board.active) == (asked, set())
    board.end("a")
    assert on_node(board) == ONE_OUT
    assert (board.seen.phase, board.seen.gpus[bad].reason) == ("Ready", "ActivationFailed")


@slow
def test_a_gpu_that_fails_is_tested_ever_more_slowly_and_is_never_offered_meanwhile(board):
    bad = board.board.table[7][0]
    board.nvidia.fail_activation(bad)
    fail_to_start(board, "a", 1)
    board.until(lambda: board.publish() and board.publishing.faults())
    board.end("a")
    board.restart_agent()
    board.publish()
    board.run_vm("b", 4)
    board.board.requests.clear()
    for _ in range(40):
        board.passes_until(lambda: True, 15)
        assert device_id(bad) not in board.publishing._services.kubelet.allocatable()[X1]
    assert set(board.board.log) == {("activate", 7)}
    assert 3 <= len(board.board.log) <= 5  # in ten minutes

    board.nvidia.mend_fabric(bad)
    board.passes_until(lambda: ("deactivate", 7) in board.board.log, 315)
    assert bad in board.publishing.faults(), "one success is not enough"
    board.passes_until(lambda: not board.publishing.faults(), 45)
    board.passes_until(lambda: board.kubelet.allocatable()[X1] == 4, 120)
    assert (board.board.active, board.nvidia.disturbed()) == ({2}, [])


@slow
def test_a_link_that_only_a_pair_needs_costs_no_gpu(board):
    board.nvidia.fail_activation(board.board.table[3][0], alone=False)
    fail_to_start(board, "a", 4)
    board.until(lambda: board.publish() and board.warnings("ActivationFailed"))
    assert ", ".join(board.board.table[3]) in board.warnings("ActivationFailed")[0]
    board.end("a")
    assert (on_node(board), board.publishing.faults()) == (ONE_OUT | {X1: 8}, {})


@slow
def test_the_pod_that_waits_starts_once_its_partition_works_again(board):
    board.nvidia.fail_activation(board.board.table[3][0])
    fail_to_start(board, "a", 2)
    board.until(lambda: board.publish() and board.publishing.faults())
    board.nvidia.mend_fabric()
    board.passes_until(lambda: not board.publishing.faults(), 90)
    board.kubelet.pre_start(pod("a"))
    assert (board.board.active, board.publish().warnings) == ({3}, ())


@slow
def test_a_failure_that_does_not_happen_again_blames_nobody(board, monkeypatch):
    relay = board.host.run_helper

    def once(script, arguments, **keys):
        done = relay(script, arguments, **keys)
        if "activate" in arguments:
            board.nvidia.mend_fabric()
        return done

    board.nvidia.fail_activation(board.board.table[3][0])
    monkeypatch.setattr(board.host, "run_helper", once)
    fail_to_start(board, "a", 2)
    board.until(lambda: board.publish() and "failed" not in json.loads((board.state_dir / "grants.json").read_text()))
    board.kubelet.pre_start(pod("a"))
    assert board.board.log == [("activate", 3), ("activate", 3), ("deactivate", 3), ("activate", 3)]


@slow
@pytest.mark.parametrize("keys", [{}, {"devicePlugin": {"partitions": [4, 4]}}], ids=["flexible", "layout"])
def test_a_gpu_that_fabric_manager_drops_costs_only_its_partitions(rig, keys):
    node = rig(**SHARED, **keys)
    node.publish()
    node.run_vm("a", 4)
    bad = node.board.table[2][0]
    node.nvidia.drop_from_fabric(bad)
    assert node.publish().done
    assert {address: fault.reason for address, fault in node.agent.fabric.faults().items()} == {bad: "NotInFabric"}
    assert node.kubelet.allocatable() == ({X4: 4} if keys else {X1: 3, X2: 2, X4: 4, X8: 0})
    node.nvidia.mend_fabric(bad)
    node.passes_until(lambda: node.kubelet.allocatable()[X4] == 8, 120)
    assert (node.board.active, node.nvidia.disturbed()) == ({1}, [])


@slow
def test_a_restart_beside_a_dead_gpu_resumes_every_other_vm(board):
    for name, size in {"a": 4, "b": 2, "c": 1}.items():
        board.run_vm(name, size)
    before = board.board.active
    board.host.make_unreachable(board.board.table[5][0])
    board.nvidia.crash_fabric_manager()
    assert board.publish().done
    assert (board.board.active, board.nvidia.disturbed(), board.seen.lost_nvlink) == (before - {5}, [5], {"tenant/b"})
