"""One publisher at every moment, through `pulumi up`."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpu_fabric.kube import kinds
from gpu_fabric.lab.nvidia import SimulatedNvidia
from gpu_fabric.lab.processes import wait_for
from gpu_fabric.manifests.guest.vm import virtual_machine_objects
from gpu_fabric.spec.guest.vm import VirtualMachineSpec
from tests.e2e.stacks import diagnostics, node_status, pool, pool_status
from tests.e2e.witness import Witness, publishers, slices
from tests.manifests.schemas import launcher_pod
from tests.spec.declarations import DRA, SHARED

pytestmark = pytest.mark.lab

OWN_DRIVER = """
    import pulumi
    from pulumi_gpu_fabric import DraDriver

    pulumi.export("pool", DraDriver("dra", pool="own", enabled=True, timeout_seconds=240).pool)
"""


@pytest.fixture
def cluster(lab, stacks, request):
    stack = stacks.new(request.node.name[:60])
    yield stack
    for pod in lab.api.items(kinds.POD, "default"):
        lab.stop_workload(pod["metadata"]["name"])
    stack.destroy()


def gpu_drivers(node):
    drivers = node.host.drivers()
    return {drivers[gpu.address] for gpu in node.host.layout.gpus}


def await_running(lab, name):
    wait_for(lambda: lab.workload_phase(name) == "Running", f"{name} to run")


def await_reason(lab, node, reason):
    wait_for(lambda: node_status(lab, node).get("reason") == reason, f"{node} to report {reason}")
    return node_status(lab, node)["message"]


def start_vm(lab, pool_output, name, gpus):
    spec = VirtualMachineSpec.parse({"pool": pool_output, "gpus": gpus, "image": "disk", "namespace": "default"})
    objects = virtual_machine_objects(spec, name)
    if "claim-template" in objects:
        lab.api.create(objects["claim-template"])
    pod = lab.api.create(launcher_pod(objects["virtual-machine"], "default"))["metadata"]["name"]
    await_running(lab, pod)
    return pod


def test_pools_go_to_dra_and_back_and_never_have_two_publishers(lab, cluster):
    board = lab.add_node("board", "hgx-h100", {"example.com/pool": "vms"})
    desk = lab.add_node("desk", "workstation", {"example.com/pool": "jobs"})
    nvidia = SimulatedNvidia(board.host)

    def up(**keys):
        return cluster.declare([pool("vms", **SHARED, **keys), pool("jobs", workload="container", **keys)]).up()

    with Witness(lab, "board") as vms, Witness(lab, "desk") as jobs:
        both_on = up(dra={"enabled": True})
        assert "the device plugin is on too, and wins" in diagnostics(both_on.stdout)
        vms.awaits("ours")
        jobs.awaits("nvidia")
        first = start_vm(lab, both_on.outputs["pools"].value["vms"], "first", 2)
        lab.start_workload("job", {"nvidia.com/gpu": 1})
        await_running(lab, "job")

        to_dra = up(**DRA)
        assert f"default/{first}" in diagnostics(to_dra.stdout)
        assert "default/job" in diagnostics(to_dra.stdout)
        assert (vms.history, jobs.history, gpu_drivers(board)) == ([{"ours"}], [{"nvidia"}], {"vfio-pci"})
        lab.stop_workload(first)
        lab.stop_workload("job")
        wait_for(lambda: slices(lab, "board") and slices(lab, "desk"), "the DRA driver's slices")
        assert (gpu_drivers(board), gpu_drivers(desk), nvidia.active()) == ({"nvidia"}, {"nvidia"}, [])
        assert pool_status(lab, "vms")["publisher"] == "dra"

        second = start_vm(lab, to_dra.outputs["pools"].value["vms"], "second", 2)
        (claim,) = lab.api.items(kinds.RESOURCE_CLAIM, "default")
        given = [result["device"] for result in claim["status"]["allocation"]["devices"]["results"]]
        devices = {each["name"]: each["attributes"] for each in slices(lab, "board")[0]["spec"]["devices"]}
        addresses = sorted(devices[name]["resource.kubernetes.io/pciBusID"]["string"] for name in given)
        assert tuple(addresses) in nvidia.partitions().values()

        # Without the `dra` key its DaemonSet is to be deleted, which has to wait for the VM.
        (driver,) = lab.pods("dra-driver", "board")
        with ThreadPoolExecutor() as background:
            back = background.submit(up)
            try:
                assert f"default/{second}" in await_reason(lab, "board", "WorkloadsRunning")
                wait_for(
                    lambda: "deletionTimestamp" in lab.api.get(kinds.DRA_DRIVER, "vms")["metadata"], "the deletion"
                )
                assert (lab.pods("dra-driver", "board"), gpu_drivers(board)) == ([driver], {"nvidia"})
                assert driver.process.poll() is None
            finally:
                lab.stop_workload(second)
            back.result()
        vms.awaits("ours")
        jobs.awaits("nvidia")

    assert vms.history == [{"ours"}, {"dra"}, {"ours"}]
    assert jobs.history == [{"nvidia"}, {"dra"}, {"nvidia"}]
    assert (gpu_drivers(board), board.host.unplug_requests(), nvidia.disturbed()) == ({"vfio-pci"}, [], [])
    assert lab.api.items(kinds.DEVICE_CLASS) == []


def test_a_dra_driver_from_another_stack_follows_its_pool(lab, stacks, cluster):
    node = lab.add_node("own", "hgx-h100", {"example.com/pool": "own"})
    off = {"devicePlugin": {"enabled": False}}
    assert "nothing offers this pool's GPUs" in diagnostics(cluster.declare([pool("own", **off)]).up().stdout)
    assert (pool_status(lab, "own")["publisher"], publishers(lab, "own")) == ("none", set())

    def types():
        return {
            device["attributes"]["type"]["string"] for each in slices(lab, "own") for device in each["spec"]["devices"]
        }

    driver = stacks.new("driver", OWN_DRIVER)
    output = driver.up().outputs["pool"].value
    assert (output["publisher"], output["deviceClass"]) == ("dra", "own.gpu-fabric.io")
    wait_for(lambda: types() == {"gpu", "vfio"}, "slices for VMs")
    assert gpu_drivers(node) == {"nvidia"}

    changed = cluster.declare([pool("own", workload="container", **off)]).up()
    assert "run `pulumi up` in the stack that declares the DraDriver" in diagnostics(changed.stdout)
    assert types() == {"gpu", "vfio"}
    driver.up()
    wait_for(lambda: types() == {"gpu"}, "slices for containers")

    driver.destroy()
    assert publishers(lab, "own") == set()


def test_a_foreign_publisher_is_named_and_we_stand_back(lab, cluster):
    node = lab.add_node("taken", "workstation", {"example.com/pool": "taken"})
    command = [sys.executable, "-m", "gpu_fabric.lab.publishers.plugin_pod"]
    env = os.environ | {"LAB_HOST_ROOT": str(node.host.root)}

    with Witness(lab, "taken") as witness:
        foreign = lab.plane.processes.start(command, lab.folder / "foreign.log", env)
        witness.awaits("nvidia")
        said = diagnostics(cluster.declare([pool("taken")]).up().stdout)
        assert "NVIDIA's device plugin (it offers nvidia.com/gpu), so gpu-fabric has paused" in said
        assert node.host.writes() == []

        foreign.terminate()
        foreign.wait()
        witness.awaits("ours")
        assert (witness.history, gpu_drivers(node)) == ([{"nvidia"}, {"ours"}], {"vfio-pci"})

        # The witness does notice two at once.
        spec = {"driver": "gpu.nvidia.com", "nodeName": "taken", "pool": {"name": "taken", "resourceSliceCount": 1}}
        lab.api.create(
            {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice", "metadata": {"name": "stray"}, "spec": spec}
        )
        witness.awaits("ours", "dra")
        lab.api.delete(kinds.RESOURCE_SLICE, "stray")


def test_a_pool_moves_between_our_dra_driver_and_each_other_publisher(lab, cluster):
    board = lab.add_node("moving", "hgx-h100", {"example.com/pool": "moving"})
    ours = DRA | {"dra": {"enabled": True, "driver": "gpu-fabric"}}
    steps = [("ours", {}), ("own-dra", ours), ("dra", DRA), ("own-dra", ours), ("ours", {})]
    vm = None
    with Witness(lab, "moving") as witness, ThreadPoolExecutor() as background:
        for number, (publisher, keys) in enumerate(steps):
            update = background.submit(cluster.declare([pool("moving", **SHARED, **keys)]).up)
            if vm:
                try:
                    assert f"default/{vm}" in await_reason(lab, "moving", "WorkloadsRunning")
                finally:
                    lab.stop_workload(vm)
            output = update.result().outputs["pools"].value["moving"]
            witness.awaits(publisher)
            vm = start_vm(lab, output, f"moving-{number}", 2)
    assert witness.history == [{publisher} for publisher, _ in steps]
    assert (board.host.unplug_requests(), SimulatedNvidia(board.host).disturbed()) == ([], [])
