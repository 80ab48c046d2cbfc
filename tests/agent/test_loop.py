"""The agent's reports, its readiness and its metrics."""

import copy
import threading

import pytest
from prometheus_client import generate_latest

from gpu_fabric import pci
from gpu_fabric.host import HostError
from tests.agent.reporting import GPU, OTHER
from tests.agent.rig import BASE, eventually, pod, pool
from tests.pci.rigs import Killed, intercept

GRACE = "0009:01:00.0"


def test_an_idle_agent_writes_nothing(serving):
    node = serving(None, "gh200")
    record = node.rig.state_dir / "gpus.json"
    before = node.writes, record.stat().st_mtime_ns
    assert node.watch(600) == [("Ready", "Published")]
    assert (node.writes, record.stat().st_mtime_ns) == before


def test_it_is_working_only_while_its_passes_are_reported(reporting):
    node = reporting(None, "gh200")
    assert not node.agent.working
    node.settle()
    assert node.agent.working
    node.clock.skip(30)  # as if a pass hung
    assert not node.agent.working
    node.one_pass()
    assert node.agent.working

    node.refused = {"replace"}
    node.host.remove_from_bus(GRACE)
    assert node.seconds_until(lambda: not node.agent.working) <= 30
    node.refused = set()
    node.one_pass()
    assert (node.agent.working, node.phase) == (True, ("Blocked", "NoGpuInService"))


def test_an_overloaded_api_server_is_seldom_asked_while_the_gpus_are_looked_after(serving):
    node = serving()
    node.refused, node.refusal = {"replace", "patch", "create"}, 429
    node.host.remove_from_bus(GPU)
    node.watch(20)
    eventually(lambda: node.rig.kubelet.allocatable()[BASE] == 7)
    node.failures.clear()
    node.host.remove_from_bus(OTHER)
    node.watch(60)
    eventually(lambda: node.rig.kubelet.allocatable()[BASE] == 6)
    assert node.failures.keys() == {"replace", "patch"}
    assert max(node.failures.values()) <= 10

    node.refused = set()
    assert node.seconds_until(lambda: node.out_of_service().keys() == {GPU, OTHER}) <= 16


def test_a_broken_webhook_on_nodes_does_not_silence_the_reports(serving):
    node = serving()
    node.refused, node.refusal = {"patch"}, 500
    node.host.remove_from_bus(GPU)
    node.watch(30)
    assert (list(node.out_of_service()), node.agent.working) == ([GPU], True)
    assert any("into the Node's status: refused" in each for each in node.warnings)


def test_an_event_that_was_refused_is_sent_later_and_a_state_has_a_metric(serving):
    node = serving(None, "gh200")
    node.refused = {"create"}
    node.declare(cordons={GRACE: "noisy"})
    node.refused = set()
    node.watch(10)
    assert node.events_about(GRACE) == [("Warning", "NoGpuInService"), ("Normal", "GpuCordoned")]
    assert node.device(GRACE)["uuid"] in node.events[-1]["message"]
    labels = f'address="{GRACE}",kind="gpu",node="node",reason="GpuCordoned",state="cordoned"'
    assert f"gpu_fabric_node_gpu_state{{{labels}}} 1.0" in generate_latest(node.agent.metrics.registry).decode()


@pytest.mark.slow
def test_after_a_restore_of_etcd_it_serves_the_older_spec_and_corrects_the_status(serving):
    node = serving()
    backup = copy.deepcopy(node.gpu_node)
    node.declare(pool(None, {"devicePlugin": {"resourceName": "example.com/later"}}))
    node.admit("vm", {"example.com/later": 1})
    node.rig.kubelet.remove(pod("vm"))
    node.gpu_node = backup
    node.seconds_until(lambda: node.rig.kubelet.allocatable().get(BASE) == 8 and node.phase[0] == "Ready", at_most=60)
    assert (node.status["observedGeneration"], node.offered(), node.status.get("workloads", [])) == (1, 8, [])


@pytest.mark.slow
def test_a_hung_fabric_manager_is_named_soon_and_steadily(serving, monkeypatch):
    def hang(script, arguments, *, timeout):
        assert threading.current_thread() is not threading.main_thread(), "the loop itself waits for Fabric Manager"
        end = node.clock.monotonic() + timeout
        while node.clock.monotonic() < end:  # slowly enough for a pass to stop waiting
            threading.Event().wait(0.02)
            node.clock.skip(4)
        raise HostError("no answer")

    node = serving(pool(driverTimeoutSeconds=90))
    node.seconds_until(lambda: True)
    with monkeypatch.context() as patched:
        patched.setattr(node.host, "run_helper", hang)
        assert node.seconds_until(lambda: node.phase[0] != "Ready") < 45  # and it may hang 15 s before a pass
        assert node.offered("-x1") == 0
        phases = node.watch(200)
        assert phases[-2:] == [("Converging", "WaitingForFabricManager"), ("Failed", "FabricManagerTimeout")]
        assert phases[:-2] in ([], [("Converging", "FabricManagerBusy")])
        assert "Fabric Manager gave no answer" in node.status["message"]
        writes = node.writes
        assert (node.watch(200), node.writes, node.agent.working) == (phases[-1:], writes, True)
    node.seconds_until(lambda: node.phase[0] == "Ready", at_most=120)


def test_a_bad_gpu_leaves_the_offer_while_there_is_no_gpu_node(serving):
    node = serving()
    node.host.remove_from_bus(GPU)
    assert node.agent.reconcile(None) <= 15
    eventually(lambda: node.rig.kubelet.allocatable()[BASE] == 7)


@pytest.mark.parametrize("intent", ["Serve", "Drain"])
def test_a_killed_move_is_ended_by_a_pass_that_does_not_bind(reporting, intent):
    node = reporting(pool(None, {"devices": {"ids": ["10de:1eb8"]}}))  # no card matches, so the pass stops early

    def die_after_the_unbind(path, text, write):
        if node.host.drivers()[GPU] is None:
            raise Killed
        write()

    binder = pci.Binder(intercept(node.host, die_after_the_unbind), node.rig.state_dir)
    with pytest.raises(Killed):
        binder.bind(pci.Selection(addresses=[GPU]))
    assert node.host.drivers()[GPU] is None
    node.declare(intent=intent)
    assert node.host.drivers()[GPU] == "nvidia"
