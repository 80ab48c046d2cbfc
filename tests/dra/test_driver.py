"""Our DRA driver on one node: its slice, and what it makes of claims."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpu_fabric.lab.dra_manager import ClaimError
from gpu_fabric.publish.dra import tracker
from gpu_fabric.spec import own_dra
from tests.agent.rig import BASE, eventually, pool
from tests.dra.rig import PASSTHROUGH, SHARED, DraRig
from tests.publish.cdi_rules import check
from tests.spec.declarations import OWN_DRA

slow = pytest.mark.slow
FOUR, OTHER_FOUR, PAIR = 1, 2, 3


@pytest.fixture
def make_rig():
    with contextlib.ExitStack() as stack:
        yield lambda *machine: stack.enter_context(contextlib.closing(DraRig(*machine)))


@pytest.fixture
def board(make_rig):
    rig = make_rig()
    rig.serve(SHARED)
    return rig


def refusal(rig, pod):
    """Why Prepare fails, once it has waited for as long as it does."""
    with ThreadPoolExecutor(1) as threads:
        attempt = threads.submit(rig.kubelet.prepare, pod)
        eventually(lambda: attempt.done() or rig.clock.skip(2))
    with pytest.raises(ClaimError) as caught:
        attempt.result()
    return str(caught.value)


def test_a_claim_gets_its_partition_and_files_with_no_write_to_sysfs(board):
    listed, table, writes = board.listed(), board.nvidia.partitions(), len(board.host.writes())
    for number, gpus in table.items():
        assert {a for a, each in listed.items() if each[f"partition{len(gpus)}"] == number} == set(gpus)
        assert len(gpus) == 1 or sorted(listed[a][f"seat{len(gpus)}"] for a in gpus) == list(range(len(gpus)))
    last = listed[board.host.layout.gpus[-1].address]
    assert (last["numaNode"], last["pciId"], last["uuid"][:4], last[own_dra.PCIE_ROOT]) == (
        1,
        "10de:2330",
        "GPU-",
        "pci0000:00",
    )

    pod = board.on_partition("vm", PAIR)
    given = board.kubelet.prepare(pod)
    assert (given.addresses, board.nvidia.active()) == (table[PAIR], [PAIR])
    folder = "/var/run/kubernetes.io/dra-device-attributes/resourceclaimtemplates/gpus"
    assert sorted(given.files) == [f"{folder}/gpu{n}/gpu-fabric.io-metadata.json" for n in (0, 1)]
    (cdi_file,) = board.host.path("run/cdi").iterdir()
    check(json.loads(cdi_file.read_text()))

    board.end(pod)
    board.await_active()
    board.serve(SHARED)
    assert not list(board.host.path("run/cdi").iterdir())
    assert len(board.host.writes()) == writes
    board.release()
    assert (board.listed(), board.gpu_drivers()) == ({}, {"nvidia"})


@slow
def test_what_is_no_partition_is_refused_with_the_fix(board):
    table = board.nvidia.partitions()
    apart = {"a": table[FOUR][0], "b": table[OTHER_FOUR][0]}
    assert "matchAttribute: gpu-fabric.io/partition2" in refusal(board, board.allocate("apart", apart))
    assert "ask for one of [1, 2, 4, 8]" in refusal(
        board, board.allocate("three", dict(zip("abc", table[FOUR], strict=False)))
    )
    assert "adminAccess is refused" in refusal(board, board.allocate("admin", {"a": table[FOUR][0]}, adminAccess=True))
    assert (board.nvidia.active(), board.agent.publishing.grants()) == ([], [])


@slow
def test_a_claim_from_an_old_slice_gets_no_gpu_that_has_gone_to_containers(board):
    board.serve(pool(keys=OWN_DRA | {"containerGpus": 4}))
    assert board.seen.share.gpus == set(board.nvidia.partitions()[OTHER_FOUR])
    writes = board.host.writes()
    assert "is not in service now" in refusal(board, board.on_partition("late", OTHER_FOUR))
    assert (board.agent.publishing.grants(), board.host.writes()) == ([], writes)


@slow
def test_a_late_unprepare_leaves_the_next_claim_alone(board):
    first = board.on_partition("first", FOUR)
    board.kubelet.prepare(first)
    second = board.on_partition("second", FOUR)
    assert "is held by tenant/first" in refusal(board, second)

    del board.cluster.claims["first-c"]  # a forced delete
    with board.host.hold(board.nvidia.partitions()[FOUR], pod="tenant/first"):
        assert "is held by tenant/first" in refusal(board, second)
    board.kubelet.prepare(second)
    with board.host.hold(board.nvidia.partitions()[FOUR], pod="tenant/second"):
        board.end(first)
        board.serve(SHARED)
        assert (board.nvidia.active(), board.nvidia.disturbed()) == ([FOUR], [])
    assert [grant.pod for grant in board.agent.publishing.grants()] == ["tenant/second"]


@slow
def test_a_bad_gpu_leaves_the_slice_with_its_partitions_and_is_called_unhealthy(board):
    table = board.nvidia.partitions()
    bad, mate = table[PAIR]
    board.host.remove_from_bus(bad)
    board.serve(SHARED)
    listed = board.listed()
    assert len(listed) == 7
    assert {key for key in listed[mate] if key.startswith("partition")} == {"partition1"}
    assert all("partition4" in listed[each] and "partition8" not in listed[each] for each in table[OTHER_FOUR])
    unhealthy = eventually(lambda: [name for name, ok in board.kubelet.dra.health(own_dra.DRIVER).items() if not ok])
    assert unhealthy == [own_dra.device_name(bad)]
    assert "is not in service now" in refusal(board, board.on_partition("late", PAIR))


@slow
def test_the_slice_lists_gpus_of_broken_partitions_first(board):
    table = board.nvidia.partitions()
    last = max(table)
    board.kubelet.prepare(board.on_partition("vm", last))
    (mate,) = next(set(gpus) - set(table[last]) for gpus in table.values() if len(gpus) == 2 and table[last][0] in gpus)
    eventually(lambda: next(iter(board.listed())) == mate)
    assert set(list(board.listed())[:3]) < set(table[OTHER_FOUR])


@slow
def test_a_claim_is_found_again_after_its_record_is_lost(board):
    pod = board.on_partition("vm", FOUR)
    with board.host.hold(board.kubelet.prepare(pod).addresses, pod="tenant/vm"):
        board.agent.close()
        (board.state_dir / "grants.json").unlink()
        board.start_agent()
        board.serve(SHARED)
        assert [(grant.pod, grant.partition) for grant in board.agent.publishing.grants()] == [("tenant/vm", FOUR)]
        assert board.nvidia.disturbed() == []
    board.end(pod)
    board.await_active()


@slow
def test_a_claim_whose_unprepare_never_comes_is_released_in_the_end(board):
    pod = board.on_partition("vm", FOUR)
    board.kubelet.prepare(pod)
    board.kubelet.remove(pod)
    board.clock.skip(5)
    board.serve(SHARED)
    assert board.nvidia.active() == [FOUR]
    board.clock.skip(tracker.GRACE_SECONDS)
    board.serve(SHARED)
    board.await_active()


@slow
def test_a_slice_that_cannot_be_written_fails_the_node(board):
    board.cluster.up = False
    assert board.settle(SHARED).obstacle.reason == "SliceNotWritten"
    board.cluster.up = True
    board.serve(SHARED)


@slow
def test_the_plugin_takes_over_only_once_the_last_claim_has_ended(board):
    pod = board.on_partition("vm", FOUR)
    board.kubelet.prepare(pod)
    assert "tenant/vm" in board.settle(pool()).obstacle.message
    assert (board.listed(), board.kubelet.allocatable()) == ({}, {})
    board.end(pod)
    board.serve(pool())
    assert board.kubelet.allocatable()[f"{BASE}-x8"] == 8
    board.serve(SHARED)
    assert (len(board.listed()), any(board.kubelet.allocatable().values())) == (8, False)


@slow
def test_a_whole_board_comes_with_its_switches(make_rig):
    rig = make_rig()
    rig.serve(PASSTHROUGH)
    listed = rig.listed()
    assert sorted(each["type"] for each in listed.values()) == ["gpu"] * 8 + ["nvswitch"] * 4
    given = rig.kubelet.prepare(rig.allocate("vm", {f"r{n}": address for n, address in enumerate(listed)}))
    assert sorted(given.addresses) == sorted(listed)


@slow
def test_an_audio_function_goes_only_with_its_card(make_rig):
    rig = make_rig("workstation")
    rig.serve(PASSTHROUGH)
    assert {a: (each["type"], each["card"]) for a, each in rig.listed().items() if a.startswith("0000:3d")} == {
        "0000:3d:00.0": ("gpu", "0000:3d:00.0"),
        "0000:3d:00.1": ("audio", "0000:3d:00.0"),
    }
    crossed = rig.allocate("crossed", {"gpu0": "0000:3d:00.0", "audio0": "0000:3f:00.1"})
    assert "matchAttribute: gpu-fabric.io/card" in refusal(rig, crossed)
    given = rig.kubelet.prepare(rig.allocate("vm", {"gpu0": "0000:3d:00.0", "audio0": "0000:3d:00.1"}))
    assert given.addresses == ("0000:3d:00.0", "0000:3d:00.1")


@slow
def test_a_gpu_leaves_the_slice_while_another_of_its_iommu_group_is_held(make_rig):
    rig = make_rig("hgx-h100-shared-groups")
    rig.serve(PASSTHROUGH)
    rig.kubelet.prepare(rig.allocate("vm", {"gpu0": "0000:11:00.0"}))
    eventually(lambda: "0000:12:00.0" not in rig.listed())
    assert "0000:11:00.0" in rig.listed()
    assert "held by tenant/vm" in refusal(rig, rig.allocate("other", {"gpu0": "0000:12:00.0"}))


@slow
def test_the_driver_stays_for_a_refused_pod_also_after_a_restart(board):
    board.settle(SHARED, "Drain")
    late = board.on_partition("late", FOUR)
    assert "grants no devices now" in refusal(board, late)
    board.restart_agent()
    assert "tenant/late" in board.settle(pool()).obstacle.message
    board.kubelet.dra.sync()
    board.end(late)
    board.serve(pool())
