"""What a faulty GPU, a silent agent or a deleted CRD makes of a pool."""

import pytest

from gpu_fabric.controller.evaluation import evaluate
from tests.controller.world import World, snapshot_of

FEWER = {"devices": {"ids": ["10de:2330"]}}
DRA = {"devicePlugin": {"enabled": False}, "dra": {"enabled": True}}
FAULT = "GpuMissing: 0000:3b:00.0 is gone from the PCI bus"


def set_agent_ready(world, node, ready):
    world.pods(node, "agent")[0]["status"]["conditions"] = [{"type": "Ready", "status": str(ready)}]


@pytest.mark.parametrize("keys", [{}, DRA], ids=["our plugin", "DRA"])
def test_a_node_with_no_gpu_in_service_fails_no_update_and_holds_up_no_rollout_or_destroy(keys):
    world = World("n1", "n2").declare(keys).settle()
    world.out_of_service.add("n1")
    world.warnings["n1"] = [FAULT]
    publisher = world.pods("n1", "dra-driver")
    assert world.settle().pods("n1", "dra-driver") == publisher

    status = world.declare(keys | FEWER, image="image:2").settle().status()
    assert (status["progress"], status["errors"], status["nodes"]["ready"]) == ("Settled", [], 1)
    assert f"node n1: {FAULT}" in status["warnings"]
    assert all("ids" in world.spec(node)["pool"]["devices"] for node in ("n1", "n2"))
    world.delete("GpuPool", "a")
    assert world.settle().objects["GpuNode"] == {}


def test_a_node_whose_last_gpu_fails_during_its_change_gives_its_turn_back():
    world = World("n1", "n2").declare({}).settle()
    world.vms |= {"n1": ["tenant/one"], "n2": ["tenant/two"]}
    assert world.declare(FEWER).settle().spec("n2")["intent"] == "Serve"
    world.out_of_service.add("n1")
    del world.vms["n1"]
    assert world.settle().spec("n2")["intent"] == "Drain"


def test_a_pause_also_holds_a_node_with_no_gpu_in_service():
    world = World("n1").declare({}).settle()
    world.out_of_service.add("n1")
    assert world.settle().declare(FEWER | {"paused": True}).settle().intents["n1"] == ["Serve"]


def test_a_status_counts_only_while_its_agent_is_ready():
    world = World("n1").declare({}).settle()
    set_agent_ready(world, "n1", False)
    status = world.settle().status()
    assert (status["nodes"]["ready"], status["gpus"], status["conditions"][0]["status"]) == (0, 0, "Unknown")
    assert evaluate(snapshot_of(world.objects, world.now)).nodes["n1"].stale
    world.now += 61
    (error,) = world.settle().status()["errors"]
    assert error.startswith("node n1: AgentNotReady")
    assert "`kubectl -n gpu-fabric logs gpu-fabric-agent-n1`" in error
    set_agent_ready(world, "n1", True)
    assert world.settle().status()["phase"] == "Ready"


def test_no_change_goes_on_by_the_word_of_an_agent_that_has_stopped():
    world = World("n1").declare(DRA).settle().declare(DRA | FEWER)
    while world.objects["GpuNode"]["n1"]["status"]["phase"] != "Idle":
        world.step()
    set_agent_ready(world, "n1", False)
    assert world.settle().pods("n1", "dra-driver")
    assert "ids" not in world.spec("n1")["pool"]["devices"]


def test_a_destroy_that_waits_for_a_silent_agent_names_the_way_out():
    world = World("n1").declare({}).settle()
    world.silent.add("n1")
    world.delete("GpuPool", "a")
    world.settle().now += 61
    assert "`kubectl delete gpunode NODE` lets the node go" in world.settle().status()["errors"][0]


@pytest.mark.parametrize("kind", ["DraDriver", "FabricManagerPolicy", "GpuNode"])
def test_without_one_of_our_crds_a_pool_fails_and_changes_no_node(kind):
    world = World("n1").declare({}).settle()
    world.missing_kinds, written = (kind,), len(world.writes)
    world.objects[kind].clear()
    status = world.declare(FEWER).settle().status()
    assert status["errors"] == [f"CrdMissing: the CRD of {kind} has been deleted; `pulumi up --refresh` restores it"]
    assert {write.kind.name for write in world.writes[written:]} == {"GpuPool"}
    world.missing_kinds = ()
    assert world.settle().status()["phase"] == "Ready"


def test_no_node_is_released_because_the_pools_cannot_be_listed():
    world = World("n1").declare({}).settle()
    world.missing_kinds = ("GpuPool",)
    world.objects["GpuPool"].clear()
    assert world.settle().intents["n1"] == ["Serve"]
