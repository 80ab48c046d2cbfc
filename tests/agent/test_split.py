"""Containers beside VMs on one node: which GPUs each side gets, and how GPUs change sides."""

import contextlib
import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_fabric.agent.steps.split import RETRY_SECONDS
from gpu_fabric.lab.publishers.slices import gpu_uuid
from gpu_fabric.publish.containers import choice
from gpu_fabric.publish.kubelet.plugin_server import PluginServer
from gpu_fabric.publish.kubelet.sockets import KubeletPaths
from gpu_fabric.spec import names
from tests.agent.rig import BASE, eventually, pod, pool
from tests.publish.test_foreign import Anything

slow = pytest.mark.slow
PLUGIN_POD = pod("gpu-fabric-share-hgx-abcde", namespace="gpu-fabric")
FOUR, OTHER_FOUR = 1, 2


def split(count, mode="shared-nvswitch", **keys):
    return pool(mode, {"containerGpus": count, **keys})


def on(rig, driver):
    drivers = rig.host.drivers()
    return tuple(gpu.address for gpu in rig.host.layout.gpus if drivers[gpu.address] == driver)


def is_open(rig):
    assert rig.host.exists(names.PLUGIN_GATE) == bool(rig.seen.share and rig.seen.share.offered)
    return rig.host.exists(names.PLUGIN_GATE)


def until(rig, spec, reason):
    def reached():
        rig.run_pass(spec)
        rig.clock.skip(0.5)
        return rig.seen.obstacle and rig.seen.obstacle.reason == reason and rig.seen.obstacle

    return eventually(reached)


@contextlib.contextmanager
def nvidia_plugin(rig, plugin_pod=PLUGIN_POD):
    rig.kubelet.admit(plugin_pod)
    server = PluginServer(KubeletPaths.of(rig.host), "nvidia-gpu.sock", "nvidia.com/gpu", Anything(), rig.clock)
    server.offer({gpu_uuid(rig.host, each): True for each in on(rig, "nvidia")})
    server.maintain()
    eventually(lambda: rig.kubelet.allocatable().get("nvidia.com/gpu"))
    try:
        with rig.host.holding_gpus("nvidia-device-plugin"):
            yield
    finally:
        server.stop()
        rig.kubelet.remove(plugin_pod)
        eventually(lambda: not rig.kubelet.allocatable()["nvidia.com/gpu"])


@given(st.lists(st.tuples(st.integers(1, 3), st.integers(-5, 5)), min_size=1, max_size=5))
def test_each_share_is_the_cheapest_of_its_size(shapes):
    groups = [frozenset(f"{n}.{each}" for each in range(size)) for n, (size, _) in enumerate(shapes)]

    def cost(address):
        return shapes[int(address[0])][1]

    every = [frozenset().union(*some) for n in range(len(groups)) for some in itertools.combinations(groups, n)]
    chosen = choice.by_groups(groups, cost)
    assert chosen.keys() == set(map(len, every))
    for size, share in chosen.items():
        assert share in every
        assert sum(map(cost, share)) == min(sum(map(cost, each)) for each in every if len(each) == size)


def test_half_a_board_serves_containers_on_a_partition_that_stays_active(node):
    node.serve(split(4))
    table = node.nvidia.partitions()
    assert (on(node, "vfio-pci"), on(node, "nvidia")) == (table[FOUR], table[OTHER_FOUR])
    assert (node.nvidia.active(), is_open(node)) == ([OTHER_FOUR], True)
    with nvidia_plugin(node):
        node.serve(split(4))
        assert node.seen.offered == {f"{BASE}-x1": 4, f"{BASE}-x2": 4, f"{BASE}-x4": 4}
        node.nvidia.lose_state_file()
        node.nvidia.crash_fabric_manager()
        eventually(lambda: node.settle(split(4)).phase == "Ready" and node.nvidia.active() == [OTHER_FOUR])
    node.release()
    assert (node.gpu_drivers(), node.nvidia.active(), node.seen.share) == ({"nvidia"}, [], None)


@slow
def test_after_a_reboot_the_plugin_is_let_in_only_once_the_vms_gpus_are_gone(node):
    node.serve(split(2))
    share = on(node, "nvidia")
    node.reboot()
    node.kubelet.admit(PLUGIN_POD)  # its label is still on the Node
    assert not node.host.exists(names.PLUGIN_GATE)

    def opened():
        node.run_pass(split(2))
        node.clock.skip(0.5)
        return is_open(node)

    eventually(opened)
    assert on(node, "nvidia") == share


@slow
def test_growing_waits_only_for_the_vm_that_is_in_the_way(node):
    node.serve(split(2))
    table = node.nvidia.partitions()
    first, second = node.grant("small", 2), node.grant("large", 4)
    assert (set(table[first]) < set(table[OTHER_FOUR]), second) == (True, FOUR)
    with node.host.hold(table[FOUR], pod="tenant/large"):
        with nvidia_plugin(node):
            message = until(node, split(4), "ChangingSides").message
            assert ("tenant/small" in message, "tenant/large" in message, is_open(node)) == (True, False, True)
            node.kubelet.remove(pod("small"))
            until(node, split(4), "StoppingPlugin")
            assert (len(on(node, "nvidia")), is_open(node)) == (2, False)
        eventually(lambda: node.settle(split(4)).phase == "Ready")
        assert (on(node, "nvidia"), node.nvidia.active()) == (table[OTHER_FOUR], [FOUR, OTHER_FOUR])
        assert (node.nvidia.disturbed(), node.host.unplug_requests(), is_open(node)) == ([], [], True)


@slow
def test_another_partition_waits_for_every_container(node):
    node.serve(split(4))
    with nvidia_plugin(node):
        node.kubelet.admit(pod("job", {"nvidia.com/gpu": 1}))
        until(node, split(2), "StoppingPlugin")
    assert "tenant/job" in until(node, split(2), "ChangingSides").message
    assert node.nvidia.active() == [OTHER_FOUR]
    assert node.grant("vm", 4) == FOUR
    node.kubelet.remove(pod("job"))
    node.serve(split(2))
    assert sorted(len(node.nvidia.partitions()[each]) for each in node.nvidia.active()) == [2, 4]


@slow
def test_without_a_fabric_the_containers_that_stay_keep_running(make_node):
    rig = make_node("pcie-l40s")
    rig.serve(split(3, None))
    before = on(rig, "nvidia")
    with rig.host.hold([before[0]], "python", pod="tenant/job"):
        with nvidia_plugin(rig):
            until(rig, split(1, None), "StoppingPlugin")
            assert on(rig, "nvidia") == before
        rig.serve(split(1, None))
        assert (on(rig, "nvidia"), is_open(rig)) == (before[:1], True)
        assert "tenant/job" in until(rig, split(0, None), "ChangingSides").message
    rig.serve(split(0, None))
    rig.serve(split(0, None))
    assert (on(rig, "nvidia"), rig.seen.share, "SidesSettled" in rig.seen.steps) == ((), None, False)


@slow
def test_a_count_that_the_node_cannot_split_is_refused_with_those_that_it_can(make_node):
    rig = make_node("hgx-h100")
    assert "needs fabricManager.mode shared-nvswitch" in until(rig, split(4, None), "SplitImpossible").message
    assert rig.gpu_drivers() == {"nvidia"}

    desk = make_node("workstation")
    desk.serve(split(1, None))
    assert "it can be 0, 1." in until(desk, split(2, None), "SplitImpossible").message
    assert (desk.seen.offered[BASE], is_open(desk)) == (1, True)
    assert {desk.host.drivers()[f"0000:3f:00.{n}"] for n in range(4)}.isdisjoint({"vfio-pci"})


@slow
def test_a_share_never_splits_an_iommu_group(make_node):
    rig = make_node("hgx-h100-shared-groups")
    rig.serve(split(1))
    (address,) = on(rig, "nvidia")
    group = next(gpu.group for gpu in rig.host.layout.gpus if gpu.address == address)
    assert sum(gpu.group == group for gpu in rig.host.layout.gpus) == 1


@slow
def test_a_dead_gpu_costs_only_its_own_side(node):
    node.serve(split(4))
    table = node.nvidia.partitions()
    node.host.remove_from_bus(table[FOUR][0])
    node.serve(split(4))
    assert is_open(node)
    node.host.remove_from_bus(table[OTHER_FOUR][0])
    node.serve(split(4))
    assert (is_open(node), node.seen.offered[f"{BASE}-x1"]) == (False, 3)
    assert node.seen.steps["ContainersServed"].reason == "ContainersUnserved"


@slow
def test_a_plugin_is_a_rival_only_for_gpus_that_the_pool_takes(make_node):
    desk = make_node("workstation")
    one, both = pool(None, {"devices": {"addresses": ["0000:3d:00.0"]}}), pool(None)
    desk.serve(one)
    with nvidia_plugin(desk, pod("theirs")):
        desk.serve(one)
        assert desk.settle(both).obstacle.reason == "ForeignPublisher"
        assert on(desk, "nvidia") == ("0000:3f:00.0",)


@slow
@pytest.mark.parametrize("plugin_runs", [True, False])
def test_the_last_gpu_waits_for_a_container_that_has_it_but_not_open(make_node, plugin_runs):
    rig = make_node("pcie-l40s")
    rig.serve(split(1, None))
    with nvidia_plugin(rig):
        rig.kubelet.admit(pod("notebook", {"nvidia.com/gpu": 1}))
    if not plugin_runs:
        rig.host.path(names.PLUGIN_GATE).unlink()
    for _ in range(3):
        assert "tenant/notebook" in until(rig, split(0, None), "ChangingSides").message
        rig.restart_agent()
    assert len(on(rig, "nvidia")) == 1
    rig.kubelet.remove(pod("notebook"))
    rig.serve(split(0, None))
    assert on(rig, "nvidia") == ()


@slow
def test_containers_are_served_while_vms_are_awaited_on_another_partition(node):
    node.serve(split(2))
    node.grant("beside", 2)
    node.grant("one", 1)
    eventually(lambda: "tenant/one" in node.settle(split(2)).workloads)
    with nvidia_plugin(node):
        assert "tenant/one" in until(node, split(4), "ChangingSides").message
        assert is_open(node)


@slow
def test_a_gpu_that_cannot_leave_nvidia_seldom_stops_the_plugin(make_node):
    rig, spec = make_node("pcie-l40s"), split(1, None)
    rig.serve(spec)
    stuck = on(rig, "vfio-pci")[0]
    rig.host.reserve_region(stuck)
    rig.reboot()
    rig.serve(spec)
    with nvidia_plugin(rig):
        for _ in range(3):
            rig.serve(spec)
            assert (is_open(rig), rig.seen.gpus[stuck].state) == (True, "faulty")
        rig.host.mend(stuck)
        rig.clock.skip(RETRY_SECONDS)
        until(rig, spec, "StoppingPlugin")
    rig.serve(spec)
    assert len(on(rig, "vfio-pci")) == 3


@slow
def test_a_refused_count_keeps_the_last_split_through_a_reboot(make_node):
    desk = make_node("workstation")
    desk.serve(split(1, None))
    desk.reboot()
    eventually(lambda: until(desk, split(2, None), "SplitImpossible") and is_open(desk))
    assert len(on(desk, "vfio-pci")) == 1


@slow
def test_the_share_outlives_the_loss_of_the_grant_record(node):
    node.serve(split(2))
    (partition,), events = node.nvidia.active(), node.nvidia.events()
    node.agent.close()
    (node.state_dir / "grants.json").unlink()
    node.start_agent()
    node.serve(split(2))
    assert (node.nvidia.active(), node.nvidia.events()) == ([partition], events)


@slow
def test_a_new_share_waits_also_for_a_pod_whose_gpus_a_reboot_has_put_on_nvidia(node):
    node.serve(split(2))
    node.grant("beside", 2)
    node.grant("large", 4)
    until(node, split(4), "ChangingSides")
    node.agent.close()
    node.host.reboot()
    node.kubelet.restart()  # with its pods
    node.start_agent()
    assert "tenant/beside" in eventually(
        lambda: "tenant" in (said := until(node, split(4), "ChangingSides").message) and said
    )
    assert (is_open(node), on(node, "vfio-pci")) == (False, node.nvidia.partitions()[FOUR])


@slow
def test_a_gpu_that_answers_again_leaves_nvidia_only_after_the_plugin(make_node):
    rig, spec = make_node("pcie-l40s"), split(1, None)
    rig.serve(spec)
    silent = on(rig, "vfio-pci")[0]
    rig.reboot()
    rig.host.make_unreachable(silent)
    eventually(lambda: rig.settle(spec) and is_open(rig))
    rig.kubelet.admit(PLUGIN_POD)
    rig.clock.skip(120)
    rig.serve(spec)
    rig.host.mend(silent)
    until(rig, spec, "StoppingPlugin")
    assert silent in on(rig, "nvidia")


@slow
def test_a_gpu_that_returns_to_the_bus_leaves_nvidia_before_it_is_trusted(make_node):
    rig, spec = make_node("pcie-l40s"), split(1, None)
    rig.serve(spec)
    gone = on(rig, "vfio-pci")[0]
    rig.host.remove_from_bus(gone)
    rig.serve(spec)
    rig.host.mend(gone)
    assert gone in on(rig, "nvidia")
    rig.serve(spec)
    assert (gone in on(rig, "vfio-pci"), rig.seen.gpus[gone].state, is_open(rig)) == (True, "faulty", True)
