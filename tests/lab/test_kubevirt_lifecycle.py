"""The simulated KubeVirt on a real control plane, with one node that offers GPUs and runs no agent."""

import pytest

from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import ApiError
from gpu_fabric.lab.cluster import POOL_LABEL, running_lab
from gpu_fabric.lab.processes import wait_for
from tests.lab.guests import gates, machine, permitting

pytestmark = pytest.mark.lab

VM, VMI = kinds.VIRTUAL_MACHINE, kinds.VIRTUAL_MACHINE_INSTANCE


@pytest.fixture(scope="module")
def lab():
    with running_lab(kubevirt=True) as running:
        running.add_node("hgx-1", "hgx-h100", {POOL_LABEL: "hgx"})
        offer = {"gpu-fabric.io/hgx": "100", "gpu-fabric.io/hgx-nvswitch": "4"}
        running.api.patch(kinds.NODE, "hgx-1", {"status": {"capacity": offer, "allocatable": offer}}, "", "status")
        yield running


@pytest.fixture
def configure(lab):
    def replace(configuration):
        lab.api.replace(
            lab.api.get(kinds.KUBEVIRT, "kubevirt", "kubevirt") | {"spec": {"configuration": configuration}}
        )

    yield replace
    replace({})


class Guest:
    def __init__(self, lab, name, **keys):
        self.api, self.name = lab.api, name
        self.api.create(machine(name=name, **keys))

    def get(self, kind):
        return self.api.get(kind, self.name, "default")

    def pods(self):
        return self.api.items(kinds.POD, labelSelector=f"gpu-fabric.io/vm={self.name}")

    def patch(self, kind, patch, subresource=""):
        self.api.patch(kind, self.name, patch, "default", subresource)

    def until(self, shown, saying=""):
        def reached():
            status = self.get(VM).get("status", {})
            return status.get("printableStatus") == shown and saying in str(status) and status

        return wait_for(reached, f"{self.name} to be {shown} {saying}", 60)

    def end_pod(self, phase):
        """Returns the instance's UID."""
        (pod,) = self.pods()
        self.api.patch(kinds.POD, pod["metadata"]["name"], {"status": {"phase": phase}}, "default", "status")
        return pod["metadata"]["labels"]["kubevirt.io/created-by"]

    def until_restarted(self, uid):
        def restarted():
            found = self.get(VMI)
            return found and found["metadata"]["uid"] != uid and found.get("status", {}).get("phase") == "Running"

        wait_for(restarted, f"a new instance of {self.name}", 60)


def test_a_deleted_vm_and_its_instance_stay_until_the_pod_has_gone(lab):
    guest = Guest(lab, "deleted")
    assert guest.until("Running")["ready"]
    vm, instance, (pod,) = guest.get(VM), guest.get(VMI), guest.pods()
    assert instance["status"]["nodeName"] == pod["spec"]["nodeName"] == "hgx-1"
    assert vm["metadata"]["finalizers"] == ["kubevirt.io/virtualMachineControllerFinalize"]
    assert instance["metadata"]["finalizers"] == [
        "kubevirt.io/virtualMachineControllerFinalize",
        "kubevirt.io/foregroundDeleteVirtualMachine",
    ]
    for owner, owned in ((vm, instance), (instance, pod)):
        (reference,) = owned["metadata"]["ownerReferences"]
        assert (reference["uid"], reference["blockOwnerDeletion"]) == (owner["metadata"]["uid"], True)

    lab.set_reachable("hgx-1", False)
    try:
        lab.api.delete(VM, "deleted", "default", propagationPolicy="Background")
        wait_for(lambda: "deletionTimestamp" in guest.pods()[0]["metadata"], "the pod to be deleted")
        guest.until("Terminating", saying="'ready': False")
        assert guest.get(VMI)["status"]["phase"] == "Running"
    finally:
        lab.set_reachable("hgx-1", True)
    wait_for(lambda: guest.get(VM) is None, "the VM to go")
    assert (guest.get(VMI), guest.pods()) == (None, [])


def test_always_starts_again_after_any_end_until_it_is_halted(lab):
    guest = Guest(lab, "always")
    guest.until("Running")
    guest.until_restarted(guest.end_pod("Succeeded"))
    guest.until_restarted(guest.end_pod("Failed"))
    guest.patch(VM, {"spec": {"runStrategy": "Halted"}})
    guest.until("Stopped", saying="'created': False")
    assert guest.pods() == []


def test_rerun_on_failure_starts_again_only_after_a_failure(lab):
    guest = Guest(lab, "rerun", runStrategy="RerunOnFailure")
    guest.until("Running")
    guest.until_restarted(guest.end_pod("Failed"))
    guest.end_pod("Succeeded")
    guest.until("Stopped", saying="'created': False")
    Guest(lab, "later").until("Running")  # by which time the loop has had several passes
    assert guest.get(VMI) is None


def test_manual_starts_on_request_and_keeps_a_failed_instance(lab):
    guest = Guest(lab, "manual", runStrategy="Manual")
    assert not guest.until("Stopped")["created"]
    guest.patch(VM, {"status": {"stateChangeRequests": [{"action": "Start"}]}}, "status")
    guest.until("Running")
    uid = guest.end_pod("Failed")
    guest.until("Stopped")
    instance = guest.get(VMI)
    assert (instance["metadata"]["uid"], instance["status"]["phase"]) == (uid, "Failed")


def test_a_vm_that_cannot_be_placed_says_so_and_a_failed_start_backs_off(lab):
    guest = Guest(lab, "unplaced", nodeSelector={"rack": "7"})
    guest.until("ErrorUnschedulable", saying="node affinity/selector")
    guest.end_pod("Failed")
    assert guest.until("CrashLoopBackOff", saying="'created': False")["startFailure"]["consecutiveFailCount"] == 1


def test_a_device_that_is_not_permitted_gets_no_pod_until_it_is(lab, configure):
    configure(permitting("example.com/nic"))
    guest = Guest(lab, "forbidden")
    guest.until("Starting", saying="GPU gpu-fabric.io/hgx is not permitted")
    assert guest.pods() == []
    configure(permitting("gpu-fabric.io/hgx"))
    guest.until("Running")


def test_the_api_server_refuses_switches_without_their_gate(lab, configure):
    with pytest.raises(ApiError, match="needs the feature gate HostDevices"):
        Guest(lab, "board", gpus=8, nvswitches=4)
    configure(gates("HostDevices"))
    Guest(lab, "board", gpus=8, nvswitches=4).until("Running")


def test_overcommit_breaks_huge_pages_only_for_a_vm_without_its_own_request(lab, configure):
    configure({"developerConfiguration": {"memoryOvercommit": 150}})
    keys = {"memory": "32Gi", "hugepageSize": "1Gi"}
    ours, bare = Guest(lab, "pages", **keys), Guest(lab, "bare", runStrategy="Halted", **keys)
    bare.patch(VM, {"spec": {"runStrategy": "Always", "template": {"spec": {"domain": {"resources": None}}}}})
    bare.until("Starting", saying="22906492245 is not positive integer multiple of hugepages-1Gi")
    (pod,) = wait_for(ours.pods, "the launcher pod")
    assert pod["spec"]["containers"][0]["resources"]["requests"]["hugepages-1Gi"] == "32Gi"


def test_a_vm_with_too_many_cpus_gets_a_pod_and_no_guest(lab, configure):
    configure({"developerConfiguration": {"cpuAllocationRatio": 100}})
    guest = Guest(lab, "wide", cpus=256)
    guest.until("Starting", saying="256 possible CPUs")
    assert guest.get(VMI)["status"]["phase"] == "Scheduled"


def test_a_vm_of_the_first_release_keeps_running_when_it_gains_a_request_and_sockets(lab):
    guest = Guest(lab, "upgraded", runStrategy="Halted")
    released = {"resources": None, "cpu": {"sockets": None, "maxSockets": None}}
    guest.patch(VM, {"spec": {"runStrategy": "Always", "template": {"spec": {"domain": released}}}})
    assert "RestartRequired" not in str(guest.until("Running"))
    before = guest.get(VMI)
    guest.patch(VM, {"spec": machine(name="upgraded")["spec"]})
    guest.until("Running", saying="RestartRequired")
    assert guest.get(VMI) == before
