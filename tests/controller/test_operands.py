"""The GPU Operator's pods that a pool keeps. They start and stop by the lab's rules, on a host's files."""

import json
import shutil

import pytest

from gpu_fabric.host import Host
from gpu_fabric.lab.publishers import operands
from gpu_fabric.spec import names
from tests.controller.world import World, merged

DEPLOY = "nvidia.com/gpu.deploy."
MONITORS = {"dcgm", "dcgm-exporter", "gpu-feature-discovery"}
KEPT = {"driver", "container-toolkit", "operator-validator", "device-plugin", *MONITORS}
ALL = {*KEPT, "node-status-exporter"}
VGPU = {"vgpu-manager", "vgpu-device-manager", "sandbox-validator"}
CONTAINERS = {"workload": "container"}
DRA = {"devicePlugin": {"enabled": False}, "dra": {"enabled": True}}
DRIVER = {"version": "595.91.07", "os": "ubuntu24.04"}


class Operator(World):
    """`running` has each node's operands that have started. A pod takes a pass to stop, and the kubelet another."""

    def __init__(self, folder, *nodes, placed=ALL):
        super().__init__()
        self.hosts, self.running, self.starts, self._stopping, self._offered = {}, {}, [], {}, {}
        self.jobs = []  # pods that no agent has reported
        for node in nodes:
            self.add_node(node, **{DEPLOY + each: "true" for each in placed})
            (folder / node / "sys/module/nvidia").mkdir(parents=True)
            self.hosts[node], self.running[node], self._stopping[node] = Host(folder / node), set(), set()
        self.configure({})
        self.settle()

    def configure(self, spec):
        policy = {"apiVersion": "nvidia.com/v1", "kind": "ClusterPolicy", "metadata": {"name": "operator"}}
        self.put(self.objects["ClusterPolicy"].get("operator", policy) | {"spec": spec})
        return self

    def reboot(self, node):
        shutil.rmtree(self.hosts[node].path("run"))
        self.running[node].clear()
        return self.settle()

    def as_first_release_left_it(self, pool, off):
        """Takes the nodes over with no operator in sight, and then gives them that release's labels."""
        policy = self.objects["ClusterPolicy"].pop("operator")
        self.declare(pool).settle()
        for node in self.hosts:
            self.labels(node).update({DEPLOY + each: "false" for each in off})
            remembered = json.dumps({DEPLOY + each: "true" for each in sorted(off)})
            self.annotate(node, {names.OPERATOR_LABELS_ANNOTATION: remembered})
            for _ in range(2):
                self._run_publishers(node)
        self.put(policy)
        self.intents.clear()
        return self

    def step(self):
        before = repr((self.running, self._stopping, self._offered))
        changed = super().step()
        for node, running in self.running.items():
            ours = self.pods(node, "device-plugin", "dra-driver")
            assert len(ours) + ("device-plugin" in running) <= 1, f"{node} has two publishers"
        return changed or before != repr((self.running, self._stopping, self._offered))

    def _other_pods(self, node):
        return [*super()._other_pods(node), *self.jobs]

    def _run_publishers(self, node):
        super()._run_publishers(node)
        host, running = self.hosts[node], self.running[node]
        placed = {
            key.removeprefix(DEPLOY) for key, value in self.labels(node).items() if DEPLOY in key and value == "true"
        }
        policy = self.objects["ClusterPolicy"].get("operator", {"spec": {}})
        if policy["spec"].get("devicePlugin") == {"enabled": False}:
            placed.discard("device-plugin")
        for operand in self._stopping[node]:
            operands.stop_pod(operand, host)
        running -= self._stopping[node]
        self._stopping[node] = running - placed
        for operand in sorted(placed - running):
            if operands.start_pod(operand, host) is None:
                running.add(operand)
                self.starts.append(operand)
        self.foreign_pods[node] = [
            {"metadata": {"name": each}, "spec": {"nodeSelector": {DEPLOY + each: "true"}, "containers": [{}]}}
            for each in running | placed
        ]
        offered = "8" if "device-plugin" in running or self.pods(node, "device-plugin") else "0"
        self.objects["Node"][node]["status"]["allocatable"]["nvidia.com/gpu"] = self._offered.get(node, offered)
        self._offered[node] = offered


def warnings(world):
    return str(world.status().get("warnings"))


def test_a_container_pool_keeps_the_operators_plugin_and_all_of_it_outlives_a_reboot(tmp_path):
    world = Operator(tmp_path, "n1")
    before = dict(world.labels("n1"))
    world.starts.clear()
    world.declare(CONTAINERS).settle()
    assert (world.running["n1"], world.starts, world.pods("n1", "device-plugin")) == (KEPT, [], [])
    assert (world.reboot("n1").running["n1"], world.status()["phase"]) == (KEPT, "Ready")

    world.delete("GpuPool", "a")
    assert (world.settle().labels("n1"), world.objects["GpuPool"]) == (before, {})


def test_nodes_of_the_first_release_are_mended_in_turn_under_their_workloads(tmp_path):
    world = Operator(tmp_path, "n1", "n2", "n3")
    before = dict(world.labels("n1"))
    world.as_first_release_left_it(CONTAINERS, {"device-plugin", "operator-validator", "node-status-exporter"})
    world.vms = {node: ["team/job"] for node in world.hosts}
    assert world.declare(CONTAINERS | {"paused": True}).settle().pods("n1", "device-plugin")

    def one_at_a_time():
        nodes = world.objects["Node"]
        assert sum(each["status"]["allocatable"]["nvidia.com/gpu"] == "0" for each in nodes.values()) <= 1
        assert not any(map(world.taints, nodes))

    world.declare(CONTAINERS).settle(one_at_a_time)
    assert world.running == dict.fromkeys(world.hosts, KEPT)
    assert (world.intents, world.status()["phase"]) == ({node: ["Serve"] for node in world.hosts}, "Ready")

    world.vms.clear(), world.delete("GpuPool", "a")
    assert world.settle().labels("n1") == before


def test_a_plugin_that_may_slice_gpus_waits_until_no_pod_has_a_whole_one(tmp_path):
    world = Operator(tmp_path, "n1").configure({"devicePlugin": {"config": {"name": "time-slicing"}}})
    world.as_first_release_left_it(CONTAINERS, {"device-plugin", "operator-validator", "node-status-exporter"})
    world.jobs = [{"spec": {"containers": [{"resources": {"limits": {"nvidia.com/gpu": "1"}}}]}}]
    assert (world.settle().running["n1"], world.taints("n1")) == (KEPT - {"device-plugin"}, [])
    assert "once no pod has a GPU there" in warnings(world)
    world.jobs = []
    assert (world.settle().running["n1"], world.status()["phase"]) == (KEPT, "Ready")


def test_our_plugin_stands_in_while_the_operators_is_off_and_the_pool_says_what_that_needs(tmp_path):
    pool = CONTAINERS | {"devicePlugin": {"runtimeClassName": "nvidia"}}
    world = Operator(tmp_path, "n1").declare(pool).settle()
    assert "leaves devicePlugin.runtimeClassName without effect" in warnings(world)

    off = {"devicePlugin": {"enabled": False}}
    assert world.configure(off).settle().pods("n1", "device-plugin")
    assert "gives GPUs only through CDI" in warnings(world)
    assert "OperatorPlugin" not in warnings(world.configure(off | {"cdi": {"enabled": False}}).settle())
    assert (world.configure({}).settle().running["n1"], world.status()["phase"]) == (KEPT, "Ready")


def test_a_container_pool_goes_to_dra_and_back_and_keeps_its_monitors(tmp_path):
    world = Operator(tmp_path, "n1").declare(CONTAINERS).settle()
    assert world.declare(CONTAINERS | DRA).settle().pods("n1", "dra-driver")
    assert world.reboot("n1").running["n1"] == KEPT - {"device-plugin"}
    assert (world.declare(CONTAINERS).settle().running["n1"], world.status()["phase"]) == (KEPT, "Ready")


def test_the_toolkit_of_a_vm_pool_starts_anew_once_the_validator_has_taken_its_file(tmp_path):
    world = Operator(tmp_path, "n1").declare(DRA).settle()
    assert (world.running["n1"], world.status()["phase"]) == ({"driver", "container-toolkit"}, "Ready")
    assert operands.start_container("container-toolkit", world.hosts["n1"]) is None


def test_the_operands_let_go_of_our_driver_while_it_is_changed(tmp_path):
    def pool(version):
        return CONTAINERS | {"fabricManager": {"driver": DRIVER | {"version": version}}}

    world = Operator(tmp_path, "n1").declare(pool("595.91.07")).settle()
    without_driver = []
    world.declare(pool("610.57.04")).settle(
        lambda: world.pods("n1", "driver") or without_driver.append(set(world.running["n1"]))
    )
    assert (without_driver[0], world.running["n1"], world.status()["phase"]) == (set(), KEPT - {"driver"}, "Ready")


def test_the_startup_taint_does_not_keep_the_operators_plugin_away(tmp_path):
    world = Operator(tmp_path, "n1", placed={"device-plugin"})  # it waits for a validator for ever
    taints = [{"key": names.STARTUP_TAINT, "effect": "NoSchedule"}]
    world.put(merged(world.objects["Node"]["n1"], {"spec": {"taints": taints}}))
    assert world.declare(CONTAINERS).settle().taints("n1") == []
    world.now += 61
    assert "the GPU Operator's device plugin publishes this node" in str(world.settle().status())


VGPU_POOL = {"fabricManager": {"mode": "vgpu"}}


def test_a_vgpu_pool_keeps_the_vgpu_manager(tmp_path):
    world = Operator(tmp_path, "n1", placed={*VGPU, "sandbox-device-plugin"}).declare(VGPU_POOL).settle()
    assert (world.running["n1"], world.status()["phase"]) == (VGPU, "Ready")


@pytest.mark.parametrize(("reason", "running"), [("DriverTimeout", VGPU), ("NothingPublished", set())])
def test_the_vgpu_manager_comes_back_only_to_a_node_that_has_no_driver(tmp_path, reason, running):
    world = Operator(tmp_path, "n1", placed=VGPU).as_first_release_left_it(VGPU_POOL, VGPU)
    world.silent.add("n1")
    world.objects["GpuNode"]["n1"]["status"]["reason"] = reason
    assert world.settle().running["n1"] == running
