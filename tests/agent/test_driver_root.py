"""The agent, beside a DRA driver whose driver container restarts."""

from gpu_fabric.lab.hardware import SimulatedHost
from gpu_fabric.lab.nvidia.container import ROOT, DriverContainer
from gpu_fabric.lab.publishers.dra_process import DraProcess
from tests.agent.rig import DRA, IMAGE, Rig, environment_of, pool

UID = "0a1b2c3d-0000-4000-8000-00000000000f"


def test_a_dead_root_is_reported_and_its_pod_named_only_once_no_vm_runs():
    spec, rig = pool("full-passthrough", DRA, driver=IMAGE), Rig(nvidia_driver=False)
    host, gpu = rig.host, rig.host.layout.gpus[0].address
    driver = DriverContainer(host, "driver:595.91.07", environment_of(spec))
    try:
        assert driver.start() is None
        with DraProcess(host, ROOT, UID, passthrough=True) as dra:
            rig.serve(spec)
            assert dra.refusal() is None

            assert driver.start() is None
            assert dra.refusal() == "the driver's root has no device nodes"
            for pid, (_, held) in host.processes().items():
                if gpu in held:
                    host.end_process(pid)
            host.load_module("vfio_pci")
            host.write(f"sys/bus/pci/devices/{gpu}/driver_override", "vfio-pci")
            host.write("sys/bus/pci/drivers/nvidia/unbind", gpu)
            host.write("sys/bus/pci/drivers_probe", gpu)
            with host.hold([gpu], pod="tenant/vm"):
                waiting = rig.settle(spec).obstacle
                assert (waiting.state, waiting.reason) == ("blocked", "DriverRootStale")
                assert "Stop or move tenant/vm" in waiting.message
                assert UID not in waiting.message

            replace = rig.run_pass(spec)
            assert (replace.state, replace.reason, UID in replace.message) == ("working", "DraRestarting", True)
            rig.clock.skip(301)
            assert rig.run_pass(spec).state == "failed"
        with DraProcess(host, ROOT, UID, passthrough=True):
            rig.serve(spec)
    finally:
        rig.close()


def test_the_simulated_dra_driver_needs_fuser_for_vms_alone(tmp_path):
    host = SimulatedHost.create(tmp_path / "host", "workstation")
    host.path("usr/bin/fuser").unlink()
    with DraProcess(host, "/", UID, passthrough=True) as dra:
        assert "no fuser" in dra.refusal()
    with DraProcess(host, "/", UID, passthrough=False) as dra:
        assert dra.refusal() is None
