"""`gpu-fabric agent` on a real kernel, against a real API server. The test plays the controller."""

import pytest

from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import ApiError
from gpu_fabric.lab.control_plane import running_control_plane
from gpu_fabric.lab.processes import wait_for
from gpu_fabric.manifests.installation import crds
from tests import vmlab
from tests.pci import agent_guest
from tests.pci.rigs import AT_BOOT, BRIDGED, GPU, SWITCH, TOPOLOGY

NODE, RESOURCE = "emulated", "gpu-fabric.io/hgx"
POOL = {"name": "hgx", "nodeSelector": {"example.com/pool": "hgx"}, "devices": {"ids": ["10de:2330"]}}
POD = {
    "metadata": {"name": "vm", "namespace": "default"},
    "spec": {"containers": [{"name": "compute", "resources": {"limits": {RESOURCE: "1"}}}]},
}


def create_gpu_node(api):
    def created():
        try:
            return api.create(gpu_node)
        except ApiError as error:
            if error.code != 404:  # its definition is not served yet
                raise

    for definition in crds.definitions().values():
        api.create(definition)
    api.create({"apiVersion": "v1", "kind": "Node", "metadata": {"name": NODE}})
    spec = {"pool": POOL, "intent": "Serve"}
    gpu_node = {"apiVersion": "gpu-fabric.io/v1alpha1", "kind": "GpuNode", "metadata": {"name": NODE}, "spec": spec}
    wait_for(created, "the GpuNode kind", 60)


@pytest.mark.vm
@pytest.mark.lab
def test_the_agent_converges_loses_a_gpu_and_releases_a_node():
    def inside(function, *arguments):
        return guest.call(agent_guest.__name__, function.__name__, *arguments)

    def status():
        return plane.api.get(kinds.GPU_NODE, NODE).get("status", {})

    def reach(phase, condition=lambda: True):
        try:
            wait_for(lambda: status().get("phase") == phase and condition(), phase, 240)
        except Exception as error:
            error.add_note(f"{status()}\n{guest.run(f'cat {agent_guest.LOG}').stdout}")
            raise
        return status()

    def drivers():
        return {address: driver for address, (driver, _) in inside(agent_guest.state).items()}

    def state_of(address):
        (device,) = (each for each in status()["devices"] if each["address"] == address)
        return device.get("state"), device.get("reason")

    vmlab.require()
    vmlab.precompile("gpu_fabric.agent.loop", "gpu_fabric.daemon.serving", "gpu_fabric.lab.device_manager")
    with (
        running_control_plane() as plane,
        vmlab.boot(TOPOLOGY, kernel="6.12", shares=[plane.folder], ports=[plane.port]) as guest,
    ):
        create_gpu_node(plane.api)
        at_boot, bound = inside(agent_guest.state), AT_BOOT | dict.fromkeys([GPU, BRIDGED, SWITCH], "vfio-pci")
        inside(agent_guest.start_kubelet)
        inside(agent_guest.start_agent, NODE, str(plane.kubeconfig))

        ready = reach("Ready")
        assert ready["bootId"] == guest.run("cat /proc/sys/kernel/random/boot_id").stdout.strip()
        assert {device["address"]: device["driver"] for device in ready["devices"]} == drivers() == bound
        assert inside(agent_guest.allocatable)[RESOURCE] == 2

        (held,) = inside(agent_guest.start_vm, POD)
        (idle,) = {GPU, BRIDGED} - {held}
        inside(agent_guest.remove_from_bus, idle)
        lost = reach("Ready", lambda: state_of(idle) == ("faulty", "GpuMissing"))
        assert [warning for warning in lost["warnings"] if idle in warning]
        reach("Ready", lambda: state_of(held) == ("held", None) and inside(agent_guest.allocatable)[RESOURCE] == 1)

        plane.api.patch(kinds.GPU_NODE, NODE, {"spec": {"intent": "Release"}})
        assert "default/vm" in reach("Blocked")["message"]
        assert inside(agent_guest.state)[held] == ["vfio-pci", "vfio-pci"]
        assert not inside(agent_guest.vm_was_reset)  # by any of the agent's passes so far
        inside(agent_guest.reset, held)
        assert inside(agent_guest.vm_was_reset)

        inside(agent_guest.stop_vm)
        reach("Released")
        inside(agent_guest.rescan)
        assert inside(agent_guest.state) == at_boot
