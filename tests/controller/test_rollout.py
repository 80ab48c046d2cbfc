import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_fabric.controller.planning.letting_go import ABANDON_SECONDS
from gpu_fabric.spec import names
from tests.controller.world import World, merged

NODES = ("n1", "n2", "n3", "n4")
FEWER = {"devices": {"ids": ["10de:2330"]}}
DRA = {"devicePlugin": {"enabled": False}, "dra": {"enabled": True}}


def shared(version="595.91.07"):
    return {"fabricManager": {"mode": "shared-nvswitch", "driver": {"version": version, "os": "ubuntu24.04"}}}


def changed(world):
    return [name for name in NODES if "ids" in world.spec(name)["pool"]["devices"]]


@pytest.fixture
def world():
    return World(*NODES).declare({}).settle()


def test_new_nodes_converge_all_at_once_and_then_nothing_is_written():
    world, most = World(*NODES).declare({}), []
    world.settle(lambda: most.append(len(world.unavailable())))
    assert max(most) == 4
    assert (world.status()["phase"], world.status()["progress"], world.status()["gpus"]) == ("Ready", "Settled", 32)
    assert sum(write.name == "n1" for write in world.writes) == 2
    written = len(world.writes)
    world.now += 3600
    assert (world.step(), len(world.writes)) == (False, written)


@pytest.mark.parametrize("limit", [1, 3])
@pytest.mark.parametrize("change", [FEWER, DRA, shared(), {"workload": "container"}, {}])
def test_no_more_than_max_unavailable_nodes_change_at_once(world, limit, change):
    most = []
    world.declare(change | {"maxUnavailable": limit}, image="image:1" if change else "image:2")
    world.settle(lambda: most.append(len(world.unavailable())))
    assert max(most) <= limit
    assert world.status()["nodes"]["ready"] == 4
    assert max(most) == limit or not change


def test_idle_nodes_go_first_and_a_busy_one_names_its_workloads(world):
    world.vms["n1"] = ["tenant/vm-1"]
    world.settle().declare(FEWER).settle()
    assert changed(world) == ["n2", "n3", "n4"]
    assert (world.status()["phase"], world.status()["progress"]) == ("Waiting", "Settled")
    assert world.status()["warnings"] == ["node n1: WorkloadsRunning: tenant/vm-1"]
    world.vms.clear()
    assert changed(world.settle()) == list(NODES)


def test_taking_a_change_back_ends_the_drain(world):
    world.vms = {name: ["tenant/vm"] for name in NODES}
    world.declare(FEWER).settle()
    assert [world.spec(name)["intent"] for name in NODES] == ["Drain", "Serve", "Serve", "Serve"]
    assert world.declare({}).settle().status()["nodes"]["ready"] == 4


def test_a_paused_pool_changes_no_serving_node_but_takes_in_new_ones(world):
    world.declare(FEWER | {"paused": True}).add_node("n5")
    world.settle()
    assert changed(world) == []
    assert world.status()["nodes"] == {"total": 5, "ready": 1, "waiting": 4, "progressing": 0, "failed": 0}
    assert changed(world.declare(FEWER).settle()) == list(NODES)


@pytest.mark.parametrize(("max_failed", "reached"), [(0, 1), (2, 3)])
def test_failures_beyond_max_failed_halt_the_rollout_until_it_is_mended(world, max_failed, reached):
    world.fails = lambda _, pool: "ids" in pool["devices"]
    world.declare(FEWER | {"maxFailed": max_failed}).settle()
    assert len(changed(world)) == reached
    assert world.status()["phase"] == "Failed"
    assert "RolloutHalted" in world.status()["warnings"][0]
    assert world.declare({}).settle().status()["phase"] == "Ready"


def test_a_failure_within_max_failed_is_only_a_warning(world):
    world.fails = lambda node, _: node == "n2"
    world.declare({"maxFailed": 1}).settle()
    assert (world.status()["phase"], world.status()["errors"]) == ("Degraded", [])
    assert world.status()["conditions"][0]["status"] == "True"
    assert world.status()["warnings"] == ["node n2: NoIommu"]


def test_a_node_that_dies_during_its_change_keeps_its_turn(world):
    world.declare(FEWER).step()
    world.set_ready("n1", False)
    world.settle()
    assert changed(world) == []
    assert world.status()["progress"] == "Settled"
    del world.objects["Node"]["n1"]
    assert world.settle().status()["nodes"] == {"total": 3, "ready": 3, "waiting": 0, "progressing": 0, "failed": 0}


def test_only_a_change_of_driver_or_binder_releases_the_node(world):
    world.declare(FEWER).settle()
    assert world.intents["n1"] == ["Serve", "Drain", "Serve"]
    world.declare(FEWER | shared()).settle()
    assert world.intents["n1"][3:] == ["Drain", "Release", "Serve"]
    patient = {"fabricManager": shared()["fabricManager"] | {"driverTimeoutSeconds": 5}}
    world.declare(FEWER | patient, image="image:2").settle()
    assert world.intents["n1"][6:] == []


def test_nothing_moves_until_every_object_of_an_update_has_arrived():
    world = World(*NODES).declare(shared()).settle()
    for kind in ("DaemonSet", "FabricManagerPolicy"):
        world.declare(shared("610.57.04"), only=[kind]).settle()
        assert (world.intents["n1"], world.status()["phase"]) == (["Serve"], "Progressing")
    world.now += 61
    assert "Incomplete: FabricManagerPolicy a" in world.settle().status()["errors"][0]
    world.declare(shared("610.57.04")).settle()
    assert world.intents["n1"] == ["Serve", "Drain", "Release", "Serve"]


def test_a_status_from_before_a_reboot_does_not_count(world):
    world.silent.add("n1")
    world.objects["Node"]["n1"]["status"]["nodeInfo"]["bootID"] = "next"
    assert world.settle().status()["progress"] == "3 of 4 nodes ready; n1: AgentStarting"
    world.now += 61
    assert "node n1: AgentNotReady" in world.settle().status()["errors"][0]


def test_a_dead_node_holds_a_destroy_up_only_for_a_while(world):
    world.set_ready("n1", False)
    world.delete("GpuPool", "a")
    assert list(world.settle().objects["GpuNode"]) == ["n1"]
    assert "node n1: Unreachable" in world.status()["warnings"][0]
    world.now += ABANDON_SECONDS + 1
    assert world.settle().objects["GpuPool"] == {}
    assert (world.labels("n1"), world.objects["Pod"]) == ({"pool": "a"}, {})


def test_a_dead_node_that_stays_in_a_pool_is_drained_when_it_returns():
    world = World("n1").declare({"fabricManager": {"mode": "shared-nvswitch"}}).settle()
    world.vms["n1"] = ["tenant/vm"]
    world.set_ready("n1", False)
    world.declare({"name": "b", "workload": "container"}).delete("GpuPool", "a")
    world.settle().now += ABANDON_SECONDS + 1
    assert list(world.settle().objects["GpuPool"]) == ["b"]
    world.set_ready("n1", True)
    assert (world.settle().intents["n1"], world.pods("n1", "device-plugin")) == (["Serve", "Drain"], [])


def test_a_destroy_after_a_failed_upgrade_keeps_the_agents_that_work(world):
    world.vms["n1"] = ["tenant/vm"]
    agent = world.pods("n1", "agent")
    world.declare({}, image="mistyped:1", only=["DaemonSet"]).settle().delete("GpuPool", "a")
    assert world.settle().pods("n1", "agent") == agent


def test_a_node_where_our_plugin_is_paused_holds_no_turn(world):
    world.blocked.add("n1")
    world.objects["Node"]["n1"]["status"]["allocatable"]["nvidia.com/theirs"] = "8"
    assert changed(world.settle().declare(FEWER, image="image:2").settle()) == list(NODES)


def test_a_stored_pool_that_cannot_be_read_is_released_and_replaced():
    world = World("n1").declare(shared()).settle()
    gpu_node = world.objects["GpuNode"]["n1"]
    world.put(gpu_node | {"spec": merged(gpu_node["spec"], {"pool": {"keyOfALaterVersion": 1}})})
    assert world.settle().status()["phase"] == "Ready"
    assert world.intents["n1"] == ["Serve", "Drain", "Release", "Serve"]


@pytest.mark.parametrize("keys", [DRA, {"workload": "container"}])
def test_a_publisher_that_runs_but_offers_nothing_is_not_ready(keys):
    world = World("n1")
    world.mute_publishers.add("n1")
    assert "PublisherStarting" in world.declare(keys).settle().status()["progress"]
    world.now += 61
    assert "PublisherNotReady" in world.settle().status()["errors"][0]


@pytest.mark.parametrize(
    ("resource", "ready"),
    [("hostdev", 0), ("rdma_shared_device_a", 0), ("gpu", 1), ("gpu.shared", 1), ("mig-1g.10gb", 1)],
)
def test_a_container_pool_is_ready_only_with_a_resource_that_is_a_gpu(resource, ready):
    world = World("n1")
    world.mute_publishers.add("n1")
    world.objects["Node"]["n1"]["status"]["allocatable"][f"nvidia.com/{resource}"] = "8"
    assert world.declare({"workload": "container"}).settle().status()["nodes"]["ready"] == ready


def test_a_slice_without_devices_makes_no_node_ready():
    world = World("n1").declare(DRA).settle()
    world.publish_slice("n1", None)
    assert "n1: PublisherStarting" in world.settle().status()["progress"]


@pytest.mark.parametrize(
    ("keys", "tainted"),
    [({}, False), ({"devicePlugin": {"enabled": False}}, True), (DRA, True), ({"workload": "container"}, True)],
)
def test_a_drain_taints_the_node_unless_our_own_plugin_publishes(keys, tainted):
    world = World("n1").declare(keys).settle()
    world.vms["n1"] = ["tenant/vm"]
    world.settle().delete("GpuPool", "a")
    assert (world.settle().spec("n1")["intent"], world.taints("n1")) == ("Drain", [names.DRAINING_TAINT] * tainted)
    world.vms.clear()
    assert world.settle().taints("n1") == []


def test_a_drain_keeps_other_taints_as_they_are():
    theirs = {"key": "example.com/k", "value": "v", "effect": "NoExecute", "timeAdded": "2026-01-01T00:00:00Z"}
    world = World("n1").declare(DRA).settle()
    world.objects["Node"]["n1"]["spec"]["taints"] = [theirs]
    world.vms["n1"] = ["tenant/vm"]
    taints = world.declare({}).settle().objects["Node"]["n1"]["spec"]["taints"]
    assert taints == [theirs, {"key": names.DRAINING_TAINT, "effect": "NoSchedule"}]


def test_a_paused_pool_does_not_let_kubernetes_roll_nvidias_plugin():
    def daemon_set(paused):
        world = World().declare({"workload": "container", "paused": paused})
        return world.objects["DaemonSet"]["gpu-fabric-plugin-a"]["spec"]

    paused, running = daemon_set(True), daemon_set(False)
    assert (paused["updateStrategy"], running["updateStrategy"]["type"]) == ({"type": "OnDelete"}, "RollingUpdate")
    assert paused["template"] == running["template"]


def test_dropping_an_inline_policy_does_not_wait_for_vms():
    world = World("n1").declare(shared()).settle()
    world.vms["n1"] = ["tenant/vm"]
    world.declare({}).delete("FabricManagerPolicy", "a")
    assert world.settle().objects["FabricManagerPolicy"] == {}
    assert world.pods("n1", "driver")


def test_a_destroy_needs_no_agent_that_never_ran():
    world = World("n1")
    world.silent.add("n1")
    world.declare({}).settle().delete("GpuPool", "a")
    assert (world.settle().objects["GpuPool"], world.labels("n1")) == ({}, {"pool": "a"})


def test_a_deleted_gpu_node_cannot_pull_the_driver_from_under_a_vm():
    world = World("n1").declare(shared()).settle()
    world.vms["n1"] = ["tenant/vm"]
    driver = world.pods("n1", "driver")
    world.declare({}).settle()
    del world.objects["GpuNode"]["n1"]
    assert world.settle().pods("n1", "driver") == driver


def test_a_driver_that_an_update_dropped_outlives_its_last_vm():
    world = World("n1", "n2").declare(shared()).settle()
    world.vms["n1"] = ["tenant/vm"]
    driver = world.settle().pods("n1", "driver")
    world.declare({"fabricManager": {"mode": "shared-nvswitch"}}).settle().delete("DaemonSet", "gpu-fabric-driver-a")
    assert world.settle().pods("n1", "driver") == driver != []
    world.vms.clear()
    assert world.settle().status()["nodes"]["ready"] == 2
    assert list(world.objects["DaemonSet"]) == [names.AGENT]


def test_what_an_agent_reports_changes_no_other_node(world):
    world.silent.add("n1")
    written = len(world.writes)
    for phase in ("Released", "Idle", "Failed", "Blocked"):
        world.objects["GpuNode"]["n1"]["status"] |= {"phase": phase, "offered": {"cpu": 1}, "workloads": ["n2"]}
        world.settle()
    assert {write.name for write in world.writes[written:]} == {"a"}


_CHANGES = [{}, FEWER, DRA, shared(), shared("610.57.04"), DRA | shared(), {"workload": "container"}]
_ACTIONS = st.one_of(
    st.tuples(st.just("declare"), st.sampled_from(_CHANGES), st.sampled_from(["image:1", "image:2"])),
    st.tuples(st.sampled_from(["start", "stop"]), st.sampled_from(NODES[:2])),
    st.tuples(st.just("steps"), st.integers(1, 6)),
    st.tuples(st.just("new leader")),
)


@pytest.mark.slow
@settings(max_examples=25)
@given(st.lists(_ACTIONS, min_size=4, max_size=14))
def test_under_any_history_vms_keep_their_pods_and_no_node_has_two_publishers(actions):
    world = World(*NODES[:2]).declare(shared()).settle()
    needed = {}

    def pods_of(node):
        return {pod["metadata"]["uid"] for pod in world.pods(node, "driver", "dra-driver")}

    def invariant():
        assert len(world.unavailable()) <= 1
        for node, obj in world.objects["GpuNode"].items():
            publishers = world.pods(node, "dra-driver", "device-plugin")
            ours = world.spec(node)["pool"]["workload"] != "container" and "dra" not in world.spec(node)["pool"]
            assert len(publishers) + ours <= 1, obj["spec"]
            assert needed.get(node, set()) <= pods_of(node)

    for action, *arguments in actions:
        if action == "declare":
            world.declare(arguments[0], image=arguments[1])
        elif (
            action == "start"
            and arguments[0] not in world.unavailable()
            and world.spec(arguments[0])["intent"] == "Serve"
        ):
            world.vms[arguments[0]], needed[arguments[0]] = ["tenant/vm"], pods_of(arguments[0])
        elif action == "stop":
            world.vms.pop(arguments[0], None), needed.pop(arguments[0], None)
        elif action == "new leader":
            world.reconciler = World().reconciler
        for _ in range(arguments[0] if action == "steps" else 1):
            world.step()
            invariant()
    world.settle(invariant)
    world.vms.clear(), needed.clear()
    assert world.settle(invariant).status()["nodes"]["ready"] == 2
    assert all(names.DRAINING_TAINT not in world.taints(node) for node in NODES[:2])
