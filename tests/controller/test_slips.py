"""One slip of an administrator's hand, or of a clock, under a running VM."""

import pytest

from gpu_fabric.controller.evaluation import evaluate
from gpu_fabric.controller.planning.letting_go import ABANDON_SECONDS
from gpu_fabric.controller.snapshot import Snapshot
from gpu_fabric.kube import timestamps
from gpu_fabric.spec import names
from tests.controller import world as worlds
from tests.controller.world import World, snapshot_of

SHARED = {"fabricManager": {"mode": "shared-nvswitch", "driver": {"version": "595.91.07", "os": "ubuntu24.04"}}}
DRA = {"devicePlugin": {"enabled": False}, "dra": {"enabled": True}}
DRIVER = "gpu-fabric-driver-a"
YEAR = 365 * 86_400


def busy(keys=SHARED):
    world = World("n1").declare(keys).settle()
    world.vms["n1"] = ["tenant/vm"]
    return world.settle()


def held_pods(world):
    return [pod["metadata"]["uid"] for pod in world.pods("n1", "driver", "dra-driver", "device-plugin")]


def is_gone_without_trace(world):
    return (world.objects["GpuPool"], world.objects["Pod"], world.labels("n1"), world.taints("n1")) == (
        {},
        {},
        {"pool": "a"},
        [],
    )


@pytest.mark.parametrize("during", ["service", "drain", "destroy"])
@pytest.mark.parametrize("slip", ["label removed", "label changed", "registered again"])
def test_the_driver_stays_when_its_label_is_lost(slip, during):
    world = busy()
    before = held_pods(world)
    if during == "drain":
        world.declare(SHARED | {"workload": "kata"})
    elif during == "destroy":
        world.delete("GpuPool", "a")
    world.settle()
    if slip == "registered again":
        del world.objects["Node"]["n1"]
        world.settle().add_node("n1")
    else:
        del world.labels("n1")[names.DRIVER_LABEL]
        world.labels("n1").update({names.DRIVER_LABEL: "another"} if slip == "label changed" else {})
    assert (held_pods(world.settle()), world.labels("n1")[names.DRIVER_LABEL]) == (before, DRIVER)
    assert world.intents["n1"] == (["Serve"] if during == "service" else ["Serve", "Drain"])
    assert "a" in world.objects["GpuPool"]


def test_a_publishers_label_is_put_back_during_a_drain():
    world = busy(DRA).declare(DRA | {"devices": {"ids": ["10de:2330"]}}).settle()
    del world.labels("n1")[names.PUBLISHER_LABEL]
    assert (world.settle().spec("n1")["intent"], len(world.pods("n1", "dra-driver"))) == ("Drain", 1)


@pytest.mark.parametrize(
    ("keys", "kind", "name"),
    [
        (SHARED, "DaemonSet", DRIVER),
        (DRA, "DaemonSet", "gpu-fabric-dra-a"),
        ({"workload": "container"}, "DaemonSet", "gpu-fabric-plugin-a"),
        (SHARED, "FabricManagerPolicy", "a"),
        (DRA, "DraDriver", "a"),
    ],
)
def test_what_is_deleted_by_hand_makes_way_for_its_successor_and_leaves_its_pods(keys, kind, name):
    world = busy(keys)
    before = held_pods(world)
    world.delete(kind, name)
    assert name not in world.settle().objects[kind]
    assert world.status()["progress"].endswith("if it was deleted, `pulumi up --refresh` restores it")
    assert world.declare(keys).settle().status()["phase"] == "Ready"
    assert (held_pods(world), world.intents["n1"]) == (before, ["Serve"])
    assert before


def test_a_destroy_takes_the_pods_that_have_lost_their_daemon_set():
    world = World("n1").declare(SHARED | DRA).settle()
    for name in (DRIVER, "gpu-fabric-dra-a"):
        world.delete("DaemonSet", name)
    world.settle().delete("GpuPool", "a")
    assert is_gone_without_trace(world.settle())


@pytest.mark.parametrize("how", ["GpuNode deleted", "unreachable"])
def test_a_node_is_let_go_only_once_no_vm_needs_its_driver(how):
    world = busy()
    before = held_pods(world)
    world.delete("GpuPool", "a")
    world.settle()
    if how == "unreachable":
        world.set_ready("n1", False)
    else:
        del world.objects["GpuNode"]["n1"]
    world.settle().now += ABANDON_SECONDS + 1
    assert (held_pods(world.settle()), world.taints("n1")) == (before, [names.DRAINING_TAINT])
    assert world.status()["warnings"][0].startswith("node n1: WorkloadsRunning: it is let go once tenant/vm")
    world.vms.clear()
    assert is_gone_without_trace(world.settle())


@pytest.mark.parametrize("operator", [False, True])
def test_without_our_driver_a_vm_keeps_a_node_only_from_the_gpu_operator(operator):
    world = busy({})
    if operator:
        world.put({"kind": "ClusterPolicy", "metadata": {"name": "theirs"}, "spec": {}})
    world.delete("GpuPool", "a")
    del world.settle().objects["GpuNode"]["n1"]
    assert bool(world.settle().objects["GpuPool"]) == operator


@pytest.mark.parametrize(
    ("pod", "waits"),
    [
        ({"spec": {"resourceClaims": [{"name": "gpu"}]}}, True),
        ({"spec": {"containers": [{"resources": {"limits": {"nvidia.com/gpu": "1"}}}]}}, True),
        ({"spec": {"containers": [{"resources": {"limits": {"example.com/h100-x2": "2"}}}]}}, True),
        ({"spec": {"containers": [{"resources": {"limits": {"example.com/nic": "1", "cpu": "1"}}}]}}, False),
        ({"spec": {"resourceClaims": [{"name": "gpu"}]}, "status": {"phase": "Succeeded"}}, False),
        ({"spec": {"resourceClaims": [{"name": "gpu"}]}, "metadata": {"deletionTimestamp": "evicted"}}, False),
    ],
)
def test_only_a_pod_that_may_have_a_gpu_keeps_an_unreachable_node(pod, waits):
    world = World("n1").declare(SHARED | {"devicePlugin": {"resourceName": "example.com/h100"}}).settle()
    world.foreign_pods["n1"] = [pod]
    world.set_ready("n1", False)
    world.delete("GpuPool", "a")
    world.settle().now += ABANDON_SECONDS + 1
    assert bool(world.settle().objects["GpuPool"]) == waits


@pytest.mark.parametrize("skew", [-YEAR, YEAR])
def test_an_outage_is_timed_by_the_controllers_clock_alone(skew):
    world = World("n1").declare({}).settle()
    world.set_ready("n1", False)
    world.objects["Node"]["n1"]["status"]["conditions"][0]["lastTransitionTime"] = timestamps.stamp(world.now + skew)
    world.delete("GpuPool", "a")
    world.settle().now += ABANDON_SECONDS - 1
    assert "n1" in world.settle().objects["GpuNode"]
    assert evaluate(snapshot_of(world.objects, world.now + YEAR)).nodes["n1"].status.reason == "Unreachable"
    world.now += 2
    assert is_gone_without_trace(world.settle())


def test_a_jump_of_the_controllers_own_clock_ends_no_wait(monkeypatch):
    world = World("n1", "n2").declare({}).settle()
    world.silent.add("n1")
    world.set_ready("n2", False)
    world.delete("GpuPool", "a")
    before = world.settle().status()
    monkeypatch.setattr(worlds, "Snapshot", lambda now, *more, **views: Snapshot(now + YEAR, *more, **views))
    assert world.settle().status() == before


def test_a_node_that_is_let_go_keeps_the_names_of_resources_that_are_still_to_be_taken_back():
    world = World("n1").declare({"devicePlugin": {"resourceName": "example.com/h100"}}).settle()
    world.objects["Node"]["n1"]["status"]["allocatable"]["example.com/h100"] = "8"
    world.silent.add("n1")
    world.delete("GpuPool", "a")
    del world.settle().objects["GpuNode"]["n1"]

    def listed():
        return world.settle().objects["Node"]["n1"]["metadata"]["annotations"].get(names.RESOURCES_ANNOTATION)

    assert (listed(), world.objects["GpuPool"]) == ("example.com/h100", {})
    world.declare({"name": "b"})
    assert listed() == "example.com/h100"
    world.silent.clear()
    assert listed() is None


def test_a_generation_that_a_restore_of_etcd_hands_out_again_is_read_anew():
    world = World("n1").declare({}).settle()
    world.spec("n1")["pool"] = world.spec("n1")["pool"] | {"workload": "kata"}
    assert world.settle().intents["n1"] == ["Serve", "Drain", "Serve"]
