import json

import pytest

from gpu_fabric.api.gpu_pool import PoolStatus
from gpu_fabric.insight.presenting import status_text
from tests.insight.scenes import GPU, SHARED, Scene


def brief(found):
    return found.state, found.reason


def test_a_ready_node_says_what_it_offers():
    scene = Scene("n1").declare({}).settle()
    assert (brief(scene.node("n1")), scene.node("n1").message) == (("ready", "Ready"), "it offers gpu-fabric.io/a: 8")
    assert scene.pool().message == "1 of 1 nodes are ready, with 8 GPUs"


def test_an_offer_of_partitions_names_its_unit():
    assert Scene("n1").declare(SHARED).settle().node("n1").message.endswith(": 8 (in GPUs, not VMs)")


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
        assert (seen.phase, seen.nodes.to_data(), seen.warnings) == (
            recorded["phase"],
            recorded["nodes"],
            recorded["warnings"],
        )
        phases.add(seen.phase)
    assert phases == {"Progressing", "Waiting"}


def test_the_shared_counter_is_listed_with_what_is_offered():
    scene = Scene("n1").declare(SHARED).settle()
    scene.allocatable = {f"{GPU}-x4": 8, f"{GPU}-slots": 6}
    assert scene.overview().nodes[0].offered == scene.allocatable
    assert status_text(scene.overview(), devices=True).splitlines()[-1].split() == ["n1", f"{GPU}-slots", "6"]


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


def test_deadlines_hold_for_more_nodes_than_the_status_has_lines():
    scene = Scene(*(f"n{index:02}" for index in range(25)))
    scene.silent |= set(scene.objects["Node"])
    scene.declare({}).settle().now += 61
    assert scene.settle().status()["errors"][20:] == ["and 5 more; see `gpu-fabric status`"]
    assert scene.overview().pools[0].nodes.failed == 25
    assert brief(scene.node("n24")) == ("failed", "AgentNotReady")
    assert status_text(scene.overview()).endswith("describe pod gpu-fabric-agent-n24`")
    scene.silent.clear()
    assert "record" not in scene.settle().status()


def test_a_passed_deadline_halts_the_queue_as_it_does_for_the_controller():
    scene = Scene("n1", "n2", "n3").declare({}).settle()
    scene.silent.add("n1")
    scene.declare({}, image="image:2").settle().now += 61
    (seen,), recorded = scene.settle().overview().pools, scene.status()
    assert (seen.nodes.to_data(), seen.errors, seen.warnings) == (
        recorded["nodes"],
        recorded["errors"],
        recorded["warnings"],
    )
    assert [node.reason for node in scene.overview().nodes] == ["AgentNotReady", "RolloutHalted", "RolloutHalted"]
    writes = len(scene.writes)
    scene.now += 600
    assert len(scene.settle().writes) == writes


def test_a_deadline_on_record_does_not_count_against_a_new_pod():
    scene = Scene("n1")
    scene.silent.add("n1")
    scene.declare({}).settle().now += 61
    scene.settle().pods("n1", "agent")[0]["metadata"]["name"] = "successor"
    assert brief(scene.node("n1")) == ("progressing", "AgentStarting")


def test_refused_writes_are_taken_from_the_controller_and_a_thousand_fit_its_status():
    nodes = [f"n{index:04}.{'x' * 240}" for index in range(1000)]
    scene = Scene(*nodes).declare({})
    scene._run_agent = scene._run_daemon_sets = scene._run_publishers = lambda node: None
    scene.refused = {("GpuNode", name): f"denied: {name}" for name in nodes} | {("KubeVirt", "kubevirt"): "not yours"}
    record = scene.settle().status()["record"]
    assert PoolStatus.parse(scene.status()).record.refusals[0].answer == "not yours"
    assert len(json.dumps(record)) < 30_000
    seen = scene.overview()
    assert {(node.state, node.reason) for node in seen.nodes} == {("failed", "WriteRefused")}
    assert seen.nodes[0].message == f"denied: {nodes[0]}"
    assert "controller's log" in seen.nodes[-1].message
    assert seen.pools[0].warnings == scene.status()["warnings"] == ["WriteRefused: KubeVirt kubevirt: not yours"]


def test_a_pool_keeps_its_warnings_while_a_node_lags():
    scene = Scene("n1").declare({}).declare({}, {"name": "b"})
    scene.fails = lambda node, pool: True
    found = scene.settle().pool()
    assert (found.reason, found.warnings) == (
        "NoIommu",
        ["Overlap: pools a and b both select n1; the older, a, keeps them"],
    )
    assert found.message.endswith("see its agent's log")


@pytest.mark.parametrize(("manage", "reasons"), [(True, ["SecondPublisher"]), (False, [])])
def test_kubevirt_is_warned_of_only_where_the_controller_looks_at_it(manage, reasons):
    scene = Scene("n1").declare({}).settle()
    permitted = {"pciHostDevices": [{"pciVendorSelector": "10DE:2330", "resourceName": "theirs"}]}
    scene.kubevirts["kubevirt"] = {
        "apiVersion": "kubevirt.io/v1",
        "kind": "KubeVirt",
        "metadata": {"name": "kubevirt", "namespace": "kubevirt", "resourceVersion": "1"},
        "spec": {"configuration": {"permittedHostDevices": permitted}},
    }
    scene.manage_kubevirt = manage
    assert [note.partition(":")[0] for note in scene.overview().pools[0].warnings] == reasons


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
    assert (scene.overview().pools[0].phase, *brief(scene.pool())) == ("Ready", "ready", "NoNodes")
    assert "no pool" in Scene("n1").node("n1").message


def test_a_pool_that_lost_its_nodes_to_an_older_one_says_so():
    scene = Scene("n1").declare({}).declare({}, {"name": "b"}).settle()
    assert brief(scene.pool("b")) == ("ready", "Overlap")
    assert "the older a keeps n1" in scene.pool("b").message


def test_without_a_controller_a_node_is_not_said_to_be_under_way():
    scene = Scene("n1").declare({}).settle()
    scene.add_node("n2")
    scene.controller_ready = False
    assert brief(scene.node("n2")) == brief(scene.pool()) == ("failed", "ControllerDown")
    assert scene.node("n1").reason == "Ready"
    assert scene.node("n1").warnings[0].startswith("ControllerDown: ")


def test_a_frozen_pool_is_the_reason_for_its_new_nodes():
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
