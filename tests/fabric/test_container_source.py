"""The agent's steps beside the driver pod, whose real start-up script and probe run here."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from gpu_fabric.fabric import scripts
from gpu_fabric.lab.nvidia.container import DriverContainer
from tests.agent.rig import DRA, IMAGE, container_of, environment_of, eventually, pod, pool

SHARED = pool(driver=IMAGE)


@pytest.fixture(params=["hgx-h100", "hgx-b200"])
def bare(request, make_node):
    return make_node(request.param, nvidia_driver=False)


def start_in_process(node, spec):
    node.run_pass(spec)
    container = DriverContainer(node.host, container_of(spec)["image"], environment_of(spec))
    assert container.start() is None
    return container


def probe(node, spec=SHARED):
    command = container_of(spec)["startupProbe"]["exec"]["command"]
    environment = environment_of(spec) | {"PATH": os.defpath, "GPU_FABRIC_ROOT": str(node.host.root)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.stderr == ""
    return done.returncode, done.stdout.strip()


def test_the_probe_passes_with_every_gpu_on_vfio_and_fails_with_no_driver_or_no_fabric_manager(bare):
    assert probe(bare) == (1, "the nvidia module is not loaded")
    container = start_in_process(bare, SHARED)
    bare.serve(SHARED)
    assert (bare.gpu_drivers(), bare.host.run(["nvidia-smi", "-q"]).returncode) == ({"vfio-pci"}, 6)
    assert probe(bare) == (0, "")
    bare.nvidia.crash_fabric_manager()
    assert probe(bare) == (1, "Fabric Manager is not running")
    bare.host.path("run/nvidia/validations/.driver-daemons-status").write_text("NotReady\n")
    assert probe(bare) == (1, "the driver's daemons have not started")
    container.stop()
    assert probe(bare) == (1, "the nvidia module is not loaded")


def test_an_older_image_serves_a_node_with_no_switches(make_node):
    node, spec = (
        make_node("workstation", nvidia_driver=False),
        pool("full-passthrough", {"workload": "container"}, driver=IMAGE),
    )
    node.nvidia.use_old_image()
    assert node.run_pass(spec).reason == "WaitingForDriver"
    start_in_process(node, spec)
    assert (probe(node, spec), node.serve(spec).reason) == ((0, ""), "DriverReady")


@pytest.mark.parametrize(("source", "state"), [(IMAGE, "failed"), ({"source": "gpu-operator"}, "working")])
def test_an_image_that_ignores_the_mode_is_found_out(make_node, source, state):
    node = make_node(nvidia_driver=False)
    node.nvidia.use_old_image()
    assert DriverContainer(node.host, "driver:595.91.07", environment_of(SHARED)).start() is None
    outcome = node.run_pass(pool(keys=DRA, driver=source))
    assert (outcome.state, outcome.reason) == (state, "SettingsIgnored")
    assert "in mode full-passthrough, not shared-nvswitch" in outcome.message
    assert node.seen.fabric.mode == "full-passthrough"


@pytest.mark.slow
def test_without_our_wrappers_a_restarted_container_would_unload_the_driver(bare):
    container = start_in_process(bare, SHARED)
    bare.serve(SHARED)
    assert container.start() == "nvidia-persistenced found no GPU"
    assert not bare.host.is_loaded("nvidia")


def test_a_hosts_own_fabric_manager_is_named(node):
    node.nvidia.install_on_host(enabled=True)
    assert node.run_pass(SHARED).reason == "HostDriverInTheWay"


def test_the_scripts_pass_shellcheck():
    in_pod = (scripts.CONTAINER_INIT, scripts.CONTAINER_START, scripts.CONTAINER_PROBE, scripts.CONTAINER_STOP)
    for script in (scripts.BEFORE_UNIT_START, *in_pod):
        command = [Path(sys.executable).with_name("shellcheck"), "--shell=sh", "--severity=warning", "-"]
        done = subprocess.run(command, input=script, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout


@pytest.mark.slow
def test_a_slow_driver_gets_no_sysfs_write_before_the_map_is_on_disk(bare, monkeypatch):
    write, maps_seen = bare.host._write, []
    stored = bare.state_dir / "module-map.json"
    monkeypatch.setattr(
        bare.host, "_write", lambda *a: (maps_seen.append(stored.exists() and stored.read_text()), write(*a))
    )
    bare.nvidia.stall_driver()
    bare.nvidia.stall_fabric_manager()
    bare.start_pod(SHARED)
    bare.run_pass(SHARED)
    eventually(lambda: bare.host.exists("run/nvidia/validations/.driver-daemons-status"))
    assert bare.run_pass(SHARED).reason == "WaitingForDriver"
    bare.nvidia.stall_driver(False)
    eventually(lambda: "NOT_CONFIGURED" in bare.run_pass(SHARED).message)
    assert (bare.host.writes(), stored.exists()) == ([], False)
    bare.nvidia.stall_fabric_manager(False)
    bare.serve(SHARED)
    assert len(maps_seen) >= 16
    assert set(maps_seen) == {stored.read_text()}
    assert bare.reported_modules() == bare.nvidia.modules()


@pytest.mark.slow
def test_a_driver_that_never_comes_up_fails_the_node_with_no_sysfs_write(bare):
    spec = pool(driver=IMAGE, driverTimeoutSeconds=100)
    bare.nvidia.stall_driver()
    bare.start_pod(spec)
    assert bare.run_pass(spec).reason == "WaitingForDriver"
    bare.clock.skip(100)
    outcome = bare.run_pass(spec)
    assert (outcome.state, outcome.reason, bare.host.writes()) == ("failed", "DriverTimeout", [])
    assert "fabricManager.driverTimeoutSeconds" in outcome.message


@pytest.mark.slow
def test_the_life_of_a_node_under_two_partitions(bare):
    half, pair = (1, 5) if bare.host.machine == "hgx-h100" else (2, 6)
    bare.start_pod(SHARED)
    bare.serve(SHARED)
    bare.start_vm(half, "tenant/a")
    bare.start_vm(pair, "tenant/b")
    writes = bare.host.writes()

    def crash_container():
        bare.kill_pod()
        bare.nvidia.crash_fabric_manager()
        bare.start_pod(SHARED)

    for restart in (bare.restart_agent, bare.nvidia.crash_fabric_manager, crash_container):
        restart()
        assert bare.serve(SHARED).warnings == ()
        assert bare.nvidia.active() == bare.reported_active() == [half, pair]
    assert bare.nvidia.events().count("fabric-manager resumed") == 2

    newer = pool(driver=IMAGE | {"version": "610.57.04"})
    outcome = bare.run_pass(newer)
    assert (outcome.state, "tenant/a" in outcome.message, "tenant/b" in outcome.message) == ("blocked", True, True)
    assert (bare.nvidia.disturbed(), bare.host.writes()) == ([], writes)

    bare.reboot()
    bare.start_pod(SHARED)
    bare.serve(SHARED)
    with bare.start_vm(half), bare.start_vm(pair):
        assert bare.nvidia.active() == [half, pair]

    bare.release()
    assert "version 595.91.07 is loaded, not 610.57.04" in bare.run_pass(newer).message
    bare.delete_pod()
    assert (bare.gpu_drivers(), bare.host.is_loaded("nvidia"), bare.nvidia.mode()) == ({None}, False, None)
    bare.start_pod(newer)
    bare.serve(newer)
    assert (bare.seen.fabric.driver_version, bare.nvidia.disturbed()) == ("610.57.04", [])


@pytest.mark.slow
def test_a_pod_that_is_deleted_under_a_vm_leaves_the_driver_loaded(bare):
    bare.start_pod(SHARED)
    bare.serve(SHARED)
    vm = bare.start_vm(2)
    writes = bare.host.writes()
    bare.delete_pod()
    assert (bare.run_pass(SHARED).reason, bare.nvidia.mode()) == ("WaitingForDriver", None)
    bare.start_pod(SHARED)
    assert bare.serve(SHARED).warnings == ()
    assert (bare.nvidia.active(), bare.nvidia.disturbed(), bare.host.writes()) == ([2], [], writes)

    vm.release()
    bare.delete_pod()
    assert not bare.host.is_loaded("nvidia")


@pytest.mark.slow
def test_a_pod_with_another_driver_waits_for_the_vm_and_then_starts_cold(make_node):
    node, newer = make_node(nvidia_driver=False), pool(driver=IMAGE | {"version": "610.57.04"})
    node.start_pod(SHARED)
    node.serve(SHARED)
    vm = node.start_vm(2)
    node.delete_pod()
    node.start_pod(newer)
    status = "run/nvidia/validations/.driver-daemons-status"
    eventually(lambda: not node.host.exists(status))
    time.sleep(3)  # longer than the entry point takes to write it again
    assert (node.host.exists(status), node.nvidia.active()) == (False, [2])
    vm.release()
    node.serve(newer)
    assert (node.seen.fabric.driver_version, node.nvidia.disturbed()) == ("610.57.04", [])
    assert "fabric-manager resumed" not in node.nvidia.events()


@pytest.mark.slow
def test_a_pod_of_the_first_release_cuts_nvlink_which_is_reported_and_moves_no_busy_gpu(bare):
    unwrapped = start_in_process(bare, SHARED)
    bare.serve(SHARED)
    half = bare.grant("trainer", 4)
    vm = bare.host.hold(bare.nvidia.partitions()[half], pod="tenant/trainer")
    eventually(lambda: bare.serve(SHARED) and "tenant/trainer" in bare.seen.workloads)
    writes = bare.host.writes()
    unwrapped.stop()
    assert (bare.run_pass(SHARED).reason, bare.nvidia.disturbed()) == ("WaitingForDriver", [half])
    (warning,) = bare.seen.warnings
    assert warning.startswith("NvLinkLost: tenant/trainer ")
    assert "still down" in warning

    bare.start_pod(SHARED)
    if bare.host.machine == "hgx-b200":  # its driver loads only beside a free GPU
        assert (bare.run_pass(SHARED).reason, bare.host.writes()) == ("WaitingForDriver", writes)
        vm.release()
        bare.kubelet.remove(pod("trainer"))
        bare.serve(SHARED)
        assert (bare.gpu_drivers(), bare.seen.warnings) == ({"vfio-pci"}, ())
    else:
        bare.serve(SHARED)
        assert (bare.nvidia.active(), bare.host.writes(), bare.seen.lost_nvlink) == ([half], writes, {"tenant/trainer"})


@pytest.mark.slow
def test_a_reload_that_no_agent_saw_is_reported(make_node):
    node = make_node(nvidia_driver=False)
    unwrapped = start_in_process(node, SHARED)
    node.serve(SHARED)
    half = node.grant("trainer", 4)
    node.host.hold(node.nvidia.partitions()[half], pod="tenant/trainer")
    node.restart_agent()
    unwrapped.stop()
    node.start_pod(SHARED)
    eventually(lambda: probe(node) == (0, ""))
    node.serve(SHARED)
    assert (node.nvidia.active(), node.seen.lost_nvlink) == ([half], {"tenant/trainer"})
