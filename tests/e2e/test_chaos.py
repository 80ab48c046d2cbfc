"""Upgrades and pool changes under running VMs, while our processes and the API server are killed at random."""

import contextlib
import random
import signal
import threading
import time

import pytest

from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import ApiError
from gpu_fabric.lab.nvidia import SimulatedNvidia
from gpu_fabric.lab.processes import wait_for
from tests.e2e.stacks import apply_cluster, on_vfio, pool, pool_status, settled

pytestmark = pytest.mark.lab

SEED = 20261225
NODES = ("n1", "n2", "n3")
SHARED = {"fabricManager": {"mode": "shared-nvswitch", "driver": {"version": "595.91.07", "os": "ubuntu24.04"}}}
BY_DRA = SHARED | {"devicePlugin": {"enabled": False}, "dra": {"enabled": True}}


def declare(lab, image, keys):
    apply_cluster(lab, [pool("hgx", **keys)], image)


class Witness(threading.Thread):
    """Looks at every node twenty times a second."""

    def __init__(self, lab):
        super().__init__(daemon=True)
        self.lab = lab
        self.done = threading.Event()
        self.changing, self.publishers = set(), set()

    def run(self):
        while not self.done.wait(0.05):
            with contextlib.suppress(ApiError):
                # What was seen both before and after the list was so while it was taken.
                before = self._on_nodes()
                gpu_nodes = self.lab.api.items(kinds.GPU_NODE)
                slices = {each["spec"]["nodeName"] for each in self.lab.api.items(kinds.RESOURCE_SLICE)}
                seen = before & self._on_nodes()
                drained = {
                    each["metadata"]["name"]
                    for each in gpu_nodes
                    if each["spec"]["intent"] != "Serve"
                    or each["status"]["observedGeneration"] != each["metadata"]["generation"]
                }
                self.changing.add(frozenset(drained | {node for node, fact in seen if fact == "no agent"}))
                seen |= {(node, "dra") for node in slices}
                self.publishers |= {frozenset(fact for n, fact in seen if n == node) - {"no agent"} for node in NODES}

    def _on_nodes(self):
        facts = {(node, "no agent") for node in NODES if not self.lab.pods("agent", node)}
        facts |= {(pod.node.name, "dra") for pod in self.lab.pods("dra-driver")}
        return facts | {(node, "ours") for node in NODES if any(self.lab.nodes[node].devices.allocatable().values())}


def wreak_havoc(lab, dice, kills, *, api_server=False):
    victims = [dice.choice([("controller", None), *(("agent", node) for node in NODES)]) for _ in range(kills)]
    victims[dice.randrange(kills)] = ("controller", None)
    restart_at = dice.randrange(kills) if api_server else None
    for index, (component, node) in enumerate(victims):
        time.sleep(dice.uniform(0.3, 2.5))
        for pod in lab.pods(component, node):
            pod.signal(signal.SIGKILL)
        if index == restart_at:
            lab.plane.kill_api_server()
            lab.plane.start_api_server()


def test_running_vms_survive_everything(lab):
    dice = random.Random(SEED)
    hosts = {
        name: lab.add_node(name, "hgx-h100", {"example.com/pool": "hgx"}, nvidia_driver=False).host for name in NODES
    }
    declare(lab, "gpu-fabric:1", SHARED)
    settled(lab, "hgx", ready=3)
    for node, size in (("n1", 4), ("n2", 2)):
        lab.start_workload(f"vm-{node}", {f"gpu-fabric.io/hgx-x{size}": size, "gpu-fabric.io/hgx-slots": size}, node)
        wait_for(lambda node=node: lab.workload_phase(f"vm-{node}") == "Running", "a VM")
    writes = {name: host.writes() for name, host in hosts.items()}
    partitions = {name: SimulatedNvidia(host).active() for name, host in hosts.items()}
    assert [len(partitions[name]) for name in NODES] == [1, 1, 0]
    witness = Witness(lab)
    witness.start()

    def assert_undisturbed(*nodes):
        for name in nodes:
            assert hosts[name].writes() == writes[name]
            assert SimulatedNvidia(hosts[name]).active() == partitions[name]

    declare(lab, "gpu-fabric:2", SHARED)
    wreak_havoc(lab, dice, 6)
    images = lambda: [pod.obj["spec"]["containers"][0]["image"] for pod in lab.pods("agent")]  # noqa: E731
    wait_for(lambda: images() == ["gpu-fabric:2"] * 3, "the new agents")
    settled(lab, "hgx", ready=3)
    assert_undisturbed(*NODES)

    declare(lab, "gpu-fabric:2", BY_DRA)
    wreak_havoc(lab, dice, 6, api_server=True)
    settled(lab, "hgx", ready=1, waiting=2)
    assert "default/vm-n1" in str(pool_status(lab, "hgx")["warnings"])
    assert on_vfio(lab, "n3") == []
    assert_undisturbed("n1", "n2")

    lab.stop_workload("vm-n1")
    wreak_havoc(lab, dice, 5)
    settled(lab, "hgx", ready=2, waiting=1)
    assert_undisturbed("n2")

    declare(lab, "gpu-fabric:2", SHARED)
    wreak_havoc(lab, dice, 6)
    wait_for(lambda: all(len(on_vfio(lab, name)) == 8 for name in NODES), "every GPU to be back on vfio", 240)
    settled(lab, "hgx", ready=3)

    driver = lab.pods("driver", "n2")
    declare(lab, "gpu-fabric:2", {"fabricManager": {"mode": "full-passthrough"}})
    lab.api.delete(kinds.DAEMON_SET, "gpu-fabric-driver-hgx", "gpu-fabric")  # as Pulumi does with what was dropped
    wait_for(lambda: all(len(on_vfio(lab, name)) == 12 for name in ("n1", "n3")), "the idle boards to change mode")
    settled(lab, "hgx", ready=2, waiting=1)
    assert lab.pods("driver") == driver
    witness.done.set()
    witness.join()

    assert_undisturbed("n2")
    assert lab.workload_phase("vm-n2") == "Running"
    assert [(host.unplug_requests(), SimulatedNvidia(host).disturbed()) for host in hosts.values()] == [([], [])] * 3
    assert witness.changing == {frozenset(each) for each in ([], ["n1"], ["n2"], ["n3"])}
    assert witness.publishers == {frozenset(each) for each in ([], ["ours"], ["dra"])}
