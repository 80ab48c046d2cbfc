"""Each of the witness's checks can fail: here the truth is broken, or the agent is made to stop looking."""

import contextlib

import pytest

from gpu_fabric.agent.gpus.roster import Roster
from gpu_fabric.agent.node import Node
from gpu_fabric.controller.planning import transition
from gpu_fabric.kube import kinds
from gpu_fabric.publish.device_plugin.offer import Offer
from gpu_fabric.spec import names
from tests.storm.faults import FAULTS
from tests.storm.node.containers import ForeignPlugin
from tests.storm.runtime import disk
from tests.storm.storm import started_storm
from tests.storm.witness import BrokenPromiseError

pytestmark = pytest.mark.slow


@pytest.fixture
def storm():
    with started_storm(0) as started:
        yield started


@pytest.fixture
def board(storm):
    return storm.world.board


@pytest.fixture
def vm(storm, board):
    return storm.world.tenants[board].start(2)


@pytest.fixture
def stop_looking(storm, monkeypatch):
    """Once it is called, each agent repeats what its last pass came to."""

    def stop():
        storm.world.scheduler.sleep(5)
        real, last = Node.converge, {}
        monkeypatch.setattr(
            Node, "converge", lambda node, spec: last.get(node) or last.setdefault(node, real(node, spec))
        )
        storm.world.scheduler.sleep(20)

    return stop


@pytest.fixture
def breaks(storm):
    """The block must break this promise, and the witness must say so after about that many seconds."""

    @contextlib.contextmanager
    def expect(promise, after):
        scheduler = storm.world.scheduler
        began = scheduler.now
        with pytest.raises(BrokenPromiseError) as raised:  # noqa: PT012
            yield
            scheduler.sleep(after + 20)
        assert raised.value.promise == promise, raised.value
        assert scheduler.now - began >= after

    return expect


@pytest.fixture
def throw():
    """Throws a fault that is never mended."""
    thrown = []

    def begin(name, *arguments):
        thrown.append(FAULTS[name].throw(*arguments))
        return next(thrown[-1])

    return begin


def test_a_calm_world_breaks_no_promise(storm, vm):
    storm.world.scheduler.sleep(200)
    assert vm.partition in storm.world.board.nvidia.active()
    storm.calm()
    storm.destroy()


def test_a_cut_that_no_fault_explains(board, vm, breaks):
    with breaks("no VM disturbed", 0):
        board.nvidia.deactivate_partition(vm.partition)


def test_a_function_taken_from_under_a_vm(board, vm, breaks):
    with breaks("no VM disturbed", 0), contextlib.suppress(Exception):
        board.host.write("sys/bus/pci/drivers/vfio-pci/unbind", next(iter(vm.drivers)))


def test_a_cut_that_is_not_reported(board, vm, stop_looking, breaks, throw):
    stop_looking()
    with breaks("lost NVLink is reported", 60):
        throw("partition_is_lost", board)


def test_two_publishers_of_ours(storm, board, breaks, monkeypatch):
    plugin = ForeignPlugin(board, {"metadata": {"name": "plugin"}})
    real = board.kubelet.containers
    with breaks("one publisher", 0):
        monkeypatch.setattr(board.kubelet, "containers", lambda kind: [plugin] if "plugin" in kind else real(kind))


def test_publishing_beside_a_rival(board, stop_looking, breaks, throw):
    stop_looking()
    with breaks("one publisher", 30):
        throw("rival_publishes", board)


def test_two_holders(storm, board, breaks, monkeypatch):
    tenants = storm.world.tenants[board]
    tenants.start(8)
    # The kubelet counts each resource alone, so only our plugin keeps a GPU from going out under two.
    with breaks("one holder", 0):
        second = {"metadata": {"name": "second", "namespace": "tenant"}, "spec": {"containers": []}}
        board.kubelet.devices.admit(second)
        board.kubelet.devices._pods["tenant/second"].ids["compute", "other"] = ["pci-0000-1b-00.0"]


def test_a_driverless_function(board, stop_looking, breaks):
    stop_looking()
    with breaks("no driverless function", 30):
        board.host.write_in_child(
            "sys/bus/pci/drivers/vfio-pci/unbind", board.gpus[0], marker=board.state_dir / "m", timeout=1
        )


@pytest.mark.parametrize("fault", ["fabric_manager_crashes", "fabric_manager_hangs", "counter_is_zeroed"])
def test_ready_although_no_vm_could_start(board, stop_looking, breaks, throw, fault, monkeypatch):
    stop_looking()
    monkeypatch.setattr("gpu_fabric.publish.device_plugin.status_patcher.StatusPatcher.write", lambda _: None)
    with breaks("Ready only if a VM could start", 60):
        throw(fault, board)


def test_ready_without_an_agent(board, breaks, throw, monkeypatch):
    monkeypatch.setattr(transition, "node_status", lambda *_: transition.NodeStatus("ready", "Ready"))
    with breaks("Ready only if a VM could start", 60):
        throw("agent_cannot_run", board)


def test_ready_while_real_starts_fail(storm, board, stop_looking, breaks):
    stop_looking()
    disk.fill(board.state_dir)
    tenants = storm.world.tenants[board]
    tenants.arriving = True
    assert storm.world.scheduler.wait_for(lambda: tenants.failure, 600)
    with breaks("Ready only if a VM could start", 59):
        pass


@pytest.mark.parametrize("fault", ["gpu_reads_all_ones", "gpu_leaves_the_bus", "fatal_aer_error", "kernel_refuses_gpu"])
def test_a_bad_gpu_on_offer(board, stop_looking, breaks, throw, fault):
    stop_looking()
    with breaks("a bad GPU is off offer", 90):
        throw(fault, board, board.gpus[3])


def test_a_partition_of_a_bad_gpu_on_offer(board, breaks, throw, monkeypatch):
    real, mates = Offer.health, next(each for each in board.partitions.values() if len(each) == 2)
    monkeypatch.setattr(Offer, "health", lambda *given: real(*given) | {mates[1]: True})
    with breaks("a bad GPU is off offer", 90):
        throw("gpu_leaves_the_bus", board, mates[0])


def test_a_bad_gpu_that_is_not_named(board, breaks, throw, monkeypatch):
    monkeypatch.setattr("gpu_fabric.agent.gpus.states.record_states", lambda *_, **__: None)
    with breaks("a bad GPU is named", 90):
        throw("gpu_leaves_the_bus", board, board.gpus[3])


def test_a_cordoned_gpu_on_offer(board, stop_looking, breaks, throw):
    stop_looking()
    with breaks("a cordoned GPU is off offer", 60):
        throw("gpu_is_cordoned", board)


def test_a_sound_gpu_that_is_withheld(board, breaks):
    with breaks("a sound GPU is on offer", 90):
        board.host.remove_from_bus(board.gpus[3])  # the witness is not told


def test_a_bad_gpu_that_fails_its_node(storm, board, breaks, throw, monkeypatch):
    storm.witness.only_gpus_fail = True
    monkeypatch.setattr(
        Roster, "update", lambda *given, real=Roster.update, **new: real(*given, **new | {"served_by": None})
    )
    with breaks("a bad GPU fails no update", 0):
        throw("gpu_leaves_the_bus", board, board.gpus[3])


def test_a_rollout_that_halts(storm, breaks, throw):
    storm.witness.only_gpus_fail = storm.world.declared("hgx")["paused"] = True
    with breaks("a bad GPU fails no update", 120):
        throw("image_is_updated", storm.world)


def test_an_internal_error(board, breaks, monkeypatch):
    with breaks("no internal error", 0):
        monkeypatch.setattr(Node, "converge", lambda *_: 1 / 0)


def test_no_convergence(storm, board, breaks, throw):
    throw("gpu_leaves_the_bus", board, board.gpus[3])
    with breaks("convergence", 1800):
        storm.calm()


def test_a_destroy_that_leaves_a_function_behind(storm, board, breaks, monkeypatch):
    monkeypatch.setattr("gpu_fabric.agent.steps.bind.Bind.undo_condition", None)
    with breaks("a clean destroy", 120):
        storm.destroy()


def test_a_failure_gives_its_seed_and_last_steps():
    def fail():
        with started_storm(4) as storm:
            storm.world.server.delete(kinds.GPU_NODE, "board")
            storm.world.scheduler.sleep(5)
            raise BrokenPromiseError("some promise", "some detail")

    with pytest.raises(BrokenPromiseError) as raised:
        fail()
    (note,) = raised.value.__notes__
    assert note.startswith("Seed 4, hgx-h100, driver source host:")
    assert "create GpuNode board" in note.rpartition(f"{names.GROUP}/hgx-x8 with the kubelet")[2]
