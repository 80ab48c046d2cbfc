"""One host's convergence, on simulated hardware and the lab's kubelet."""

import tempfile
from pathlib import Path

import pytest

from gpu_fabric.agent import binding, loop
from gpu_fabric.agent import node as node_module
from gpu_fabric.api.gpu_node import GpuNodeSpec
from gpu_fabric.lab.device_manager import DeviceManager
from gpu_fabric.lab.hardware import SimulatedHost
from gpu_fabric.lab.processes import wait_for
from gpu_fabric.spec import SpecError

POOL = {"name": "p", "nodeSelector": {"a": "b"}}
AGENT_POD = {"metadata": {"namespace": "ns", "name": "agent", "uid": "1"}, "spec": {"containers": [{"name": "agent"}]}}


class Bench:
    def __init__(self, root, machine):
        self.host = SimulatedHost.create(root, machine)
        self.kubelet = DeviceManager(root)
        self.kubelet.start()
        self.kubelet.admit(AGENT_POD)
        self.node = node_module.Node(
            self.host, root / "state", pod="ns/agent", patch_status=lambda _: None, wake=lambda: None
        )

    def once(self, intent="Serve", **keys):
        return self.node.converge(GpuNodeSpec.parse({"pool": POOL | keys, "intent": intent}))

    def settled(self, intent="Serve", **keys):
        def finished():
            seen = self.once(intent, **keys)
            return seen if all(outcome.state != "working" for outcome in seen.steps.values()) else None

        return wait_for(finished, "the node to settle")


@pytest.fixture
def make():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # short, for the sockets below it
        made = []
        yield lambda machine: made.append(Bench(Path(folder), machine)) or made[0]
        made[0].node.close()
        made[0].kubelet.stop()


@pytest.mark.parametrize(
    ("machine", "gpus", "functions"), [("hgx-a100", 8, 14), ("hgx-h100", 8, 12), ("hgx-b200", 8, 12), ("gh200", 1, 1)]
)
def test_each_machine_converges_in_order(make, machine, gpus, functions):
    bench = make(machine)
    seen = bench.settled()
    assert list(seen.steps) == ["HostReady", "SolePublisher", "FabricReady", "Bound", "Validated", "Published"]
    assert (seen.phase, seen.offered["gpu-fabric.io/p"]) == ("Ready", gpus)
    assert sum("vfio" in (driver or "") for driver in bench.host.drivers().values()) == functions


def test_a_badly_grouped_card_fails_the_node_and_is_not_touched(make):
    bench = make("desktop")
    before = bench.host.drivers()
    seen = bench.settled(devices={"addresses": ["06:00.0"], "allowBootDisplay": True})
    assert (seen.phase, seen.obstacle.reason) == ("Failed", "ForeignDevice")
    assert bench.host.drivers() == before


def test_a_failing_card_leaves_the_others_offered_and_is_not_reset_in_a_tight_loop(make, monkeypatch):
    monkeypatch.setattr(binding, "_FIRST_RETRY_SECONDS", 1000)
    bench = make("hgx-h100")
    bench.host.fail_probe("0000:1b:00.0", "vfio-pci")
    seen = bench.settled()
    assert (seen.phase, seen.obstacle.reason, seen.offered["gpu-fabric.io/p"]) == ("Failed", "MoveFailed", 7)
    writes = bench.host.writes()
    assert (bench.once().phase, bench.host.writes()) == ("Failed", writes)


def test_a_wait_for_the_kubelet_ends_in_a_failure_that_says_where_to_look(make, monkeypatch):
    bench = make("gh200")
    bench.kubelet.stop()
    assert bench.once().phase == "Converging"
    monkeypatch.setattr(node_module, "_KUBELET_SECONDS", 0)
    seen = bench.once()
    assert seen.phase == "Failed"
    assert "/var/lib/kubelet" in seen.obstacle.message


@pytest.mark.slow
def test_a_pool_that_cannot_be_read_is_never_served_but_is_released(make):
    bench = make("gh200")
    before = bench.host.drivers()
    bench.settled()
    later = {"pool": POOL | {"keyOfALaterVersion": 1}}
    with pytest.raises(SpecError):
        loop._understood(later | {"intent": "Serve"})
    spec = loop._understood(later | {"intent": "Release"})
    wait_for(lambda: bench.node.converge(spec).phase == "Released", "the release")
    assert bench.host.drivers() == before
