"""Containers and VMs on one board, with the real controller and scheduler. The tests run in order."""

import threading

import pytest

from gpu_fabric.cli.insight import explain, status
from gpu_fabric.kube import kinds
from gpu_fabric.lab.nvidia import SimulatedNvidia
from gpu_fabric.lab.processes import wait_for
from tests.e2e.stacks import diagnostics, node_status, on_vfio, our_marks, pool, settled
from tests.e2e.test_own_dra import run

pytestmark = pytest.mark.lab

NODES = ("hgx-1", "hgx-2")
BASE = "gpu-fabric.io/hgx"


def pools(count):
    return [pool("hgx", fabricManager={"mode": "shared-nvswitch"}, containerGpus=count)]


def allocatable(lab, node, name="nvidia.com/gpu"):
    return int(lab.api.get(kinds.NODE, node)["status"]["allocatable"].get(name, 0))


def start(lab, name, limits, node="hgx-1"):
    lab.start_workload(name, limits, node)
    wait_for(lambda: lab.workload_phase(name) == "Running", f"{name} to run")


@pytest.fixture(scope="module")
def stack(lab, stacks):
    for name in NODES:
        lab.add_node(name, "hgx-h100", {"example.com/pool": "hgx"})
    return stacks.new("split").declare(pools(4))


@pytest.fixture(scope="module")
def nvidia(lab, stack):
    return SimulatedNvidia(lab.nodes["hgx-1"].host)


def test_containers_and_vms_run_at_once(lab, stack, nvidia):
    assert stack.up().outputs["pools"].value["hgx"]["resources"]["containerGpus"] == "nvidia.com/gpu"
    host = lab.nodes["hgx-1"].host
    assert [host.drivers()[gpu.address] for gpu in host.layout.gpus] == ["vfio-pci"] * 4 + ["nvidia"] * 4
    assert [allocatable(lab, name) for name in NODES] == [4, 4]
    start(lab, "job", {"nvidia.com/gpu": 3})
    start(lab, "vm", {f"{BASE}-x4": 4, f"{BASE}-slots": 4})
    assert nvidia.active() == [1, 2]

    def holders():
        node = run(lab, status, "--json")["nodes"][0]
        found = [each["holder"] for each in node["devices"] if each["kind"] == "gpu"]
        return (found.count("default/vm"), found.count("default/job"), len(node["containerGpus"]))

    wait_for(lambda: holders() == (4, 3, 4), "status to name both")


def test_explain_counts_only_the_side_that_is_asked_for(lab, stack):
    lab.start_workload("large", {"nvidia.com/gpu": 5})
    found = run(lab, explain, "pod", "large", "--json")
    assert (found["reason"], "has 4 for containers" in found["message"]) == ("RequestTooLarge", True)
    lab.stop_workload("large")


def test_both_partitions_outlive_a_crash_of_fabric_manager(lab, stack, nvidia):
    nvidia.crash_fabric_manager()
    wait_for(lambda: nvidia.mode() is not None, "Fabric Manager to start again")
    settled(lab, "hgx", ready=2)
    assert (nvidia.active(), nvidia.disturbed()) == ([1, 2], [])


def test_after_a_reboot_nvidias_plugin_never_sees_the_vms_gpus(lab, stack):
    seen, done = set(), threading.Event()

    def watch():
        while not done.wait(0.02):
            seen.add(lab.nodes["hgx-2"].devices.allocatable().get("nvidia.com/gpu", 0))

    threading.Thread(target=watch, daemon=True).start()
    lab.reboot("hgx-2")
    wait_for(
        lambda: len(on_vfio(lab, "hgx-2")) == 4 and lab.nodes["hgx-2"].devices.allocatable().get("nvidia.com/gpu"),
        "both sides",
    )
    settled(lab, "hgx", ready=2)
    done.set()
    assert seen <= {0, 4}


def test_a_new_count_waits_for_the_containers_and_leaves_the_vm_alone(lab, stack, nvidia):
    assert "default/job" in diagnostics(stack.declare(pools(2)).up().stdout)
    wait_for(lambda: node_status(lab, "hgx-1").get("reason") == "ChangingSides", "the node to wait")
    assert "default/job" in node_status(lab, "hgx-1")["message"]
    assert not lab.api.get(kinds.NODE, "hgx-1")["spec"]["taints"][1:]
    assert sum(allocatable(lab, name) > 0 for name in NODES) == 1  # one node at a time
    lab.stop_workload("job")
    wait_for(lambda: [allocatable(lab, name) for name in NODES] == [2, 2], "both nodes to offer two")
    settled(lab, "hgx", ready=2)
    assert (lab.workload_phase("vm"), nvidia.disturbed(), len(on_vfio(lab, "hgx-1"))) == ("Running", [], 6)


def test_without_the_key_every_gpu_goes_to_vms(lab, stack, nvidia):
    stack.declare(pools(None)).up()
    assert [len(on_vfio(lab, name)) for name in NODES] == [8, 8]
    assert (lab.pods("device-plugin"), nvidia.active(), nvidia.disturbed()) == ([], [1], [])


def test_a_destroy_gives_everything_back(lab, stack, nvidia):
    stack.declare(pools(1)).up()
    lab.stop_workload("vm")
    stack.destroy()
    assert [(on_vfio(lab, name), our_marks(lab, name), allocatable(lab, name)) for name in NODES] == [([], [], 0)] * 2
    assert nvidia.active() == []
