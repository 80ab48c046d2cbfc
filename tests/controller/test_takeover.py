import pytest

from gpu_fabric.spec import names
from tests.controller.world import World

DEPLOY = "nvidia.com/gpu.deploy."
OPERANDS = {
    "ClusterPolicy": ["driver", "container-toolkit", "device-plugin", "dcgm-exporter"],
    "GPUCluster": ["driver", "dra-driver", "dra-validator", "dcgm-dra", "dcgm-exporter-dra"],
}
DRA = {"devicePlugin": {"enabled": False}, "dra": {"enabled": True}}


def operator_world(kind, *nodes):
    world = World()
    version = "nvidia.com/v1" if kind == "ClusterPolicy" else "nvidia.com/v1alpha1"
    world.put({"apiVersion": version, "kind": kind, "metadata": {"name": "operator"}, "spec": {}})
    for node in nodes:
        world.add_node(node, **{DEPLOY + operand: "true" for operand in OPERANDS[kind]})
        world.foreign_pods[node] = [
            {
                "metadata": {"namespace": "gpu-operator", "name": operand},
                "spec": {"nodeSelector": {DEPLOY + operand: "true"}, "containers": [{}]},
            }
            for operand in OPERANDS[kind]
        ]
    return world


def running(world, node):
    return {key.removeprefix(DEPLOY) for key, value in world.labels(node).items() if value == "true" and DEPLOY in key}


@pytest.mark.parametrize("kind", OPERANDS)
def test_a_node_is_taken_over_in_the_safe_order_and_handed_back(kind):
    world = operator_world(kind, "n1", "n2")
    before = dict(world.labels("n1"))
    world.vms = {"n1": ["team/training"], "n2": ["team/serving"]}

    world.declare({}).settle()
    assert running(world, "n1") == set(OPERANDS[kind])
    assert (world.taints("n1"), world.taints("n2")) == ([names.DRAINING_TAINT], [])

    del world.vms["n1"]
    world.settle()
    assert (running(world, "n1"), world.spec("n1")["intent"]) == (set(), "Observe")
    assert "n1: OperatorLeaving" in world.status()["progress"]
    assert running(world, "n2") == set(OPERANDS[kind])

    world.foreign_pods.clear(), world.vms.clear()
    assert world.settle().status()["nodes"]["ready"] == 2
    assert world.taints("n1") == []

    world.delete("GpuPool", "a")
    assert world.settle().labels("n1") == before
    assert not world.objects["Node"]["n1"]["metadata"].get("annotations")


def test_labels_that_the_operator_removes_are_not_fought_over():
    world = operator_world("ClusterPolicy", "n1")
    world.foreign_pods.clear()
    world.declare({}).settle()
    for operand in OPERANDS["ClusterPolicy"]:
        del world.labels("n1")[DEPLOY + operand]
    assert not world.step()


def test_a_pool_that_needs_the_operators_driver_keeps_it():
    world = operator_world("ClusterPolicy", "n1")
    world.foreign_pods["n1"] = world.foreign_pods["n1"][:2]
    pool = DRA | {"fabricManager": {"mode": "shared-nvswitch", "driver": {"source": "gpu-operator"}}}
    world.vms["n1"] = ["team/training"]
    assert world.declare(pool).settle().objects["ClusterPolicy"]["operator"]["spec"] == {}

    world.vms.clear()
    assert "n1: DriverRestarting" in world.settle().status()["progress"]
    environment = world.objects["ClusterPolicy"]["operator"]["spec"]["driver"]["env"]
    assert {"name": "NVFM_CONFIG_FABRIC_MODE", "value": "1"} in environment
    world.foreign_pods["n1"][0]["spec"]["containers"] = [{"env": environment}]
    assert world.settle().status()["phase"] == "Ready"
    assert running(world, "n1") == {"driver", "container-toolkit"}

    world.delete("GpuPool", "a")
    assert world.settle().objects["GpuPool"] == {}
    assert not world.objects["ClusterPolicy"]["operator"]["spec"]["driver"]


def test_an_administrators_own_opt_out_outlives_us():
    world = World()
    world.add_node("n1", **{DEPLOY + "operands": "false", DEPLOY + "driver": "pre-installed"})
    before = dict(world.labels("n1"))
    world.declare({}).settle().delete("GpuPool", "a")
    assert world.settle().labels("n1") == before


def test_a_takeover_that_is_called_off_waits_for_nobody():
    world = operator_world("ClusterPolicy", "n1")
    before = dict(world.labels("n1"))
    world.vms["n1"] = ["team/training"]
    world.declare({}).settle().delete("GpuPool", "a")
    assert (world.settle().objects["GpuPool"], world.labels("n1"), world.taints("n1")) == ({}, before, [])


def test_nodes_that_share_the_operators_driver_keep_serving_while_one_of_them_is_dead():
    world = operator_world("ClusterPolicy", "n1", "n2")
    world.foreign_pods.clear()
    policy = {"mode": "shared-nvswitch", "driver": {"source": "gpu-operator"}}
    world.declare(DRA | {"fabricManager": policy}).settle().set_ready("n2", False)
    world.declare(DRA | {"fabricManager": policy | {"logLevel": "error"}}).settle()
    assert (world.spec("n1")["intent"], len(world.pods("n1", "dra-driver"))) == ("Serve", 1)
    assert "n1: SharedDriver: its driver restarts together with that of n2" in str(world.status()["warnings"])
