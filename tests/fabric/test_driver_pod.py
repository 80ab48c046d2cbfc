"""What the driver's pod needs of its host in order to start, and in order to stop."""

import os
import subprocess

import pytest

from gpu_fabric.fabric import paths
from gpu_fabric.host import LAB_FOLDER
from gpu_fabric.lab.nvidia.container import DriverContainer
from gpu_fabric.manifests.driver import driver_objects
from gpu_fabric.spec.cluster import DeploymentOptions
from tests.agent.rig import IMAGE, container_of, environment_of, eventually, pool
from tests.fabric.test_container_source import SHARED, probe, start_in_process

PODS = pool("full-passthrough", {"workload": "container"}, driver=IMAGE)
IN_USE = "could not unload the kernel modules, because the driver is in use"


@pytest.mark.parametrize(
    ("machine", "spec"),
    [("workstation", PODS), pytest.param("hgx-h100", SHARED, marks=pytest.mark.slow)],
    ids=["gpus open", "only nvidiactl open"],
)
def test_a_release_waits_for_monitors_and_names_them(make_node, machine, spec):
    node = make_node(machine, nvidia_driver=False)
    container = start_in_process(node, spec)
    node.serve(spec)
    mode = node.nvidia.mode()
    with node.nvidia.start_monitor(), node.nvidia.start_monitor("nv-hostengine", None) as on_host:
        assert node.settle(spec, "Release").phase == "Blocked"
        waiting = node.seen.obstacle
        assert (waiting.reason, node.nvidia.mode()) == ("WaitingForWorkloads", mode)
        for words in ("pod gpu-operator/dcgm)", f"nv-hostengine (pid {on_host.pid})", "Stop them until"):
            assert words in waiting.message
        assert not any(daemon in waiting.message for daemon in ("persistenced", "fabricmanager"))
    node.release()
    assert (container.stop(), node.host.is_loaded("nvidia")) == (None, False)


def test_the_pods_own_processes_are_told_by_their_pod(make_node):
    node = make_node("workstation", nvidia_driver=False)
    start_in_process(node, PODS)
    node.serve(PODS)
    for pid in node.host.processes():
        node.host.end_process(pid)
    gpu, uid = [node.host.layout.gpus[0].address], "11111111-2222-3333-4444-555555555555"
    node.host.path(paths.ENTRY_POINT_PID).write_text(f"{node.host.hold([], 'nvidia-driver', uid).pid}\n")
    node.host.hold(gpu, "nvidia-smi", uid)
    with node.host.hold(gpu, "nvidia-persistenced", pod="other/daemon"):
        message = node.settle(PODS, "Release").obstacle.message
        assert ("other/daemon" in message, "nvidia-smi" in message) == (True, False)
    node.release()


def test_a_monitor_that_came_after_the_release_is_named_too(make_node):
    node = make_node("workstation", nvidia_driver=False)
    newer = pool("full-passthrough", {"workload": "container"}, driver=IMAGE | {"version": "610.57.04"})
    old = start_in_process(node, PODS)
    node.serve(PODS)
    node.release()
    new = DriverContainer(node.host, container_of(newer)["image"], environment_of(newer))
    with node.nvidia.start_monitor():
        assert (old.stop(), new.start()) == (IN_USE, IN_USE)
        assert "pod gpu-operator/dcgm)" in node.run_pass(newer).message
    assert (new.start(), node.serve(newer).reason) == (None, "DriverReady")


def test_nova_is_named_where_it_has_the_gpus(make_node):
    node = make_node("workstation", nvidia_driver=False)
    node.host.load_module("nova_core")
    assert "No such device" in DriverContainer(node.host, "driver:595.91.07", {}).start()
    assert "modprobe.blacklist=nova_core" in node.run_pass(PODS).message


@pytest.mark.slow
def test_the_pod_waits_for_the_nodes_without_which_a_container_fails_on_b200(make_node):
    node = make_node("hgx-b200", nvidia_driver=False)
    daemon_set = driver_objects("hgx", SHARED.fabric_manager, DeploymentOptions())["daemonset"]
    (init,) = daemon_set["spec"]["template"]["spec"]["initContainers"]
    environment = {"PATH": os.defpath, "GPU_FABRIC_ROOT": str(node.host.root)}
    too_early = DriverContainer(node.host, init["image"], environment_of(SHARED))
    with subprocess.Popen(init["command"], env=environment, stdout=subprocess.PIPE) as waiting:
        assert b"waiting for /dev/infiniband/umad" in waiting.stdout.readline()
        with pytest.raises(subprocess.TimeoutExpired):
            waiting.wait(0.1)
        node.run_pass(SHARED)
        assert waiting.wait(30) == 0
    assert too_early.start() == "nvlsm cannot open /dev/infiniband/umad0"


@pytest.mark.slow
def test_b200_builds_its_driver_once_though_the_pod_comes_before_the_agent(make_node):
    node = make_node("hgx-b200", nvidia_driver=False)
    node.start_pod(SHARED)
    eventually(lambda: node.host.exists(f"{LAB_FOLDER}/driver-image/rmmod"))
    with pytest.raises(subprocess.TimeoutExpired):
        node.driver_pod.wait(3)  # longer than the entry point takes to start
    node.serve(SHARED)
    assert [event for event in node.nvidia.events() if "driver" in event] == ["driver 595.91.07 loaded"]


def test_the_adapters_vpd_is_read_once(make_node):
    node = make_node("workstation", nvidia_driver=False)
    start_in_process(node, PODS)
    vpd = node.host.path("sys/class/infiniband/mlx5_0/device/vpd")
    vpd.parent.mkdir(parents=True)
    vpd.write_text("an adapter")
    assert probe(node, PODS) == (0, "")
    vpd.write_text("SW_MNG")  # a second reading would now ask for Fabric Manager
    assert probe(node, PODS) == (0, "")


def test_the_gpu_operators_validator_is_told_while_the_driver_is_ready(make_node):
    node, ready = make_node("workstation", nvidia_driver=False), "run/nvidia/validations/.driver-ctr-ready"
    assert (probe(node, PODS)[0], node.host.exists(ready)) == (1, False)
    start_in_process(node, PODS)
    assert (probe(node, PODS)[0], node.host.exists(ready)) == (0, True)
    stop = container_of(PODS)["lifecycle"]["preStop"]["exec"]["command"]
    subprocess.run(stop, env={"PATH": os.defpath, "GPU_FABRIC_ROOT": str(node.host.root)}, check=True)
    assert (probe(node, PODS)[0], node.host.exists(ready)) == (1, False)
