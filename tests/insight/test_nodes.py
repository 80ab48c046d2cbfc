import pytest

from gpu_fabric.controller.plan import Planner
from tests.insight.scenes import Scene


def brief(found):
    return found.state, found.reason


def test_a_ready_node_says_what_it_offers():
    scene = Scene("n1").declare({}).settle()
    assert (brief(scene.node("n1")), scene.node("n1").message) == (("ready", "Ready"), "it offers gpu-fabric.io/a: 8")
    assert scene.pool().message == "1 of 1 nodes are ready, with 8 GPUs"


@pytest.mark.parametrize("change", [{"workload": "kata"}, {"workload": "container", "maxUnavailable": 2}])
def test_status_agrees_with_the_controller_at_every_step_of_a_rollout(change):
    scene = Scene("n1", "n2", "n3").declare({}).settle()
    scene.vms["n2"] = ["team/vm"]
    scene.declare(change)
    phases, changed = set(), True
    while changed:
        (seen,) = scene.overview().pools
        changed = scene.step()
        recorded = scene.status()
        assert (seen.phase, seen.nodes, seen.warnings) == (recorded["phase"], recorded["nodes"], recorded["warnings"])
        phases.add(seen.phase)
    assert phases == {"Progressing", "Waiting"}


def test_a_pool_names_the_node_that_holds_up_the_queue():
    scene = Scene("n1", "n2").declare({}).settle()
    scene.vms = {"n1": ["team/one"], "n2": ["team/two"]}
    scene.settle().declare({"workload": "kata"}).settle()
    assert brief(scene.node("n2")) == ("waiting", "Queued")
    assert (scene.pool().reason, scene.pool().node) == ("WorkloadsRunning", "n1")
    assert "team/one" in scene.pool().message


def test_a_deadline_is_taken_from_the_controller_however_many_nodes_share_it():
    scene = Scene(*(f"n{index}" for index in range(10)))
    scene._run_daemon_sets = lambda node: None
    scene.declare({}).settle()
    assert brief(scene.node("n9")) == ("progressing", "AgentStarting")
    scene.now += 61
    scene.settle()
    assert "and 2 more" in scene.status()["errors"][0]
    assert {(node.state, node.reason) for node in scene.overview().nodes} == {("failed", "AgentNotReady")}
    assert "after 60 s" in scene.node("n9").message


def test_a_refused_write_is_taken_from_the_controller():
    scene = Scene("n1").declare({})
    scene.step()
    plan = Planner(60).plan(scene.cluster().snapshot, {("GpuNode", "n1"): "denied by policy"})
    scene.objects["GpuPool"]["a"]["status"] = plan.reports[0][0].body["status"]
    assert (scene.node("n1").reason, scene.node("n1").message) == ("WriteRefused", "denied by policy")


def test_an_agent_cannot_make_another_node_look_failed():
    scene = Scene("n1", "n2").declare({"maxFailed": 1})
    scene.fails = lambda node, pool: node == "n1"
    scene.settle().status()["warnings"] += ["node n1 and 1 more: AgentNotReady: x", "node n2: WriteRefused: x"]
    assert [node.reason for node in scene.overview().nodes] == ["NoIommu", "Ready"]


def test_a_node_outside_every_pool_is_told_the_nearest_pool_first():
    scene = Scene("n1").declare(
        {"nodeSelector": {"x": "1", "y": "2"}}, {"name": "b", "nodeSelector": {"pool": "a", "z": "3"}}
    )
    found = scene.settle().node("n1")
    assert found.reason == "NotInPool"
    assert "label it: for pool b, `kubectl label node n1 --overwrite z=3`, for pool a" in found.message
    assert brief(scene.pool()) == ("waiting", "NoNodes")
    assert "no pool" in Scene("n1").node("n1").message


def test_a_pool_that_lost_its_nodes_to_an_older_one_says_so():
    scene = Scene("n1").declare({}).declare({}, {"name": "b"}).settle()
    assert scene.pool("b").reason == "Overlap"


def test_without_a_controller_a_node_is_not_said_to_be_under_way():
    scene = Scene("n1").declare({}).settle()
    scene.add_node("n2")
    scene.controller_ready = False
    assert brief(scene.node("n2")) == brief(scene.pool()) == ("failed", "ControllerDown")
    assert scene.node("n1").reason == "Ready"
    assert scene.node("n1").warnings[0].startswith("ControllerDown: ")


def test_a_pool_that_is_held_is_the_reason_for_its_new_nodes():
    scene = Scene("n1").declare({"workload": "container"}, only=["GpuPool"]).settle()
    assert brief(scene.node("n1")) == ("progressing", "AwaitingObjects")
    scene.now += 61
    assert brief(scene.settle().node("n1")) == ("failed", "Incomplete")
    scene.declare({"workload": "container"}).settle().objects["GpuPool"]["a"]["spec"]["devices"] = {
        "ids": ["8086:0001"]
    }
    assert brief(scene.pool()) == ("failed", "InvalidPool")


def test_a_report_from_before_a_reboot_is_marked_and_its_steps_are_not_shown():
    scene = Scene("n1").declare({}).settle()
    scene.objects["GpuNode"]["n1"]["status"]["conditions"] = [{"type": "Bound", "status": "True", "reason": "Bound"}]
    assert (scene.overview().nodes[0].stale, len(scene.node("n1").steps)) == (False, 1)
    scene.objects["Node"]["n1"]["status"]["nodeInfo"]["bootID"] = "later"
    assert (scene.overview().nodes[0].stale, scene.node("n1").steps) == (True, [])
