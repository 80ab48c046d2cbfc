"""Slips of an administrator's hand under a running VM. The tests share one lab and one stack, and run in order."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpu_fabric.api import cordons
from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import Api, ApiError
from gpu_fabric.lab.nvidia import SimulatedNvidia
from gpu_fabric.lab.processes import wait_for
from gpu_fabric.spec import names
from tests.e2e.stacks import node_status, our_marks, pool, pool_status, settled

pytestmark = pytest.mark.lab

NAMESPACE, DRIVER = names.DEFAULT_NAMESPACE, "gpu-fabric-driver-hgx"
SHARED = {"mode": "shared-nvswitch", "driver": {"version": "595.91.07", "os": "ubuntu24.04"}}
CRD = kinds.Kind("apiextensions.k8s.io/v1", "CustomResourceDefinition", "customresourcedefinitions")
BINDING = kinds.Kind(
    "admissionregistration.k8s.io/v1", "ValidatingAdmissionPolicyBinding", "validatingadmissionpolicybindings"
)


class Scene:
    """A board with our driver's pod and a 2-GPU VM, and an idle workstation in a pool of its own."""

    def __init__(self, lab, stacks):
        self.lab = lab
        self.host = lab.add_node("hgx", "hgx-h100", {"example.com/pool": "hgx"}, nvidia_driver=False).host
        lab.add_node("desk", "workstation", {"example.com/pool": "desk"})
        self.stack = stacks.new("slips").declare([pool("hgx", fabricManager=SHARED), pool("desk")])
        self.stack.up()
        lab.start_workload("vm", {"gpu-fabric.io/hgx-x2": 2, "gpu-fabric.io/hgx-slots": 2}, "hgx")
        wait_for(lambda: node_status(lab, "hgx").get("workloads"), "the agent to report the VM")
        wait_for(lambda: lab.workload_phase("vm") == "Running", "the VM")
        self.idle_gpu = next(each["address"] for each in self.gpus() if each["state"] == "free")
        self.cordon = cordons.key_for(names.CORDON_ANNOTATION_PREFIX, self.idle_gpu)
        self._before = self._what_the_vm_needs()

    def gpus(self):
        return [each for each in node_status(self.lab, "hgx").get("devices", ()) if each["kind"] == "gpu"]

    def await_cordon(self):
        cordoned = lambda: [each["address"] for each in self.gpus() if each["state"] == "cordoned"]  # noqa: E731
        wait_for(lambda: cordoned() == [self.idle_gpu], "the GPU to read cordoned")

    def assert_undisturbed(self):
        assert self._what_the_vm_needs() == self._before
        assert (self.lab.workload_phase("vm"), SimulatedNvidia(self.host).disturbed()) == ("Running", [])

    def _what_the_vm_needs(self):
        pods = self.lab.api.items(kinds.POD, NAMESPACE, labelSelector=f"{names.COMPONENT_LABEL}=driver")
        drivers = [(pod["metadata"]["uid"], pod["metadata"].get("deletionTimestamp")) for pod in pods]
        return drivers, SimulatedNvidia(self.host).active(), SimulatedNvidia(self.host).events()


@pytest.fixture(scope="module")
def scene(lab, stacks):
    return Scene(lab, stacks)


def refused_deletions(lab):
    events = lab.api.items(kinds.EVENT, NAMESPACE, fieldSelector="reason=FailedDelete")
    return sum(each["count"] for each in events if "deletes a driver's pod itself" in each["message"])


def namespace_refusal(lab):
    try:
        lab.api.delete(kinds.NAMESPACE, NAMESPACE, dryRun=["All"])
    except ApiError as error:
        return str(error)
    return None


def test_an_agent_cannot_lift_a_cordon(lab, scene):
    lab.api.patch(kinds.NODE, "hgx", {"metadata": {"annotations": {scene.cordon: "Xid 79"}}})
    scene.await_cordon()
    (agent,) = lab.pods("agent", "hgx")
    api, own = Api(agent.log.with_suffix(".kubeconfig")), lab.api.get(kinds.GPU_NODE, "hgx")
    lifted = own | {"spec": {key: value for key, value in own["spec"].items() if key != "cordons"}}
    unmarked = {"metadata": {"annotations": {scene.cordon: None}}}
    attempts = (
        lambda: api.patch(kinds.NODE, "hgx", unmarked),
        lambda: api.patch(kinds.NODE, "hgx", unmarked, "", "status"),
        lambda: api.delete(kinds.NODE, "hgx"),
        lambda: api.replace(lifted),
        lambda: api.patch(kinds.GPU_NODE, "hgx", {"spec": {"cordons": None}}),
        lambda: api.delete(kinds.GPU_NODE, "hgx"),
    )
    for attempt in attempts:
        with pytest.raises(ApiError) as caught:
            attempt()
        assert caught.value.code == 403
    # The one write that it may make takes nothing but the status.
    written = api.replace(lifted | {"metadata": own["metadata"] | {"annotations": {}}}, "status")
    assert written["spec"]["cordons"] == [{"address": scene.idle_gpu, "reason": "Xid 79"}]
    assert written["metadata"]["annotations"] == own["metadata"]["annotations"]


def test_a_removed_driver_label_is_put_back_before_the_pod_can_go(lab, scene):
    (controller,) = lab.pods("controller")
    with controller.frozen():  # so that Kubernetes wins the race
        lab.label("hgx", {names.DRIVER_LABEL: None})
        wait_for(lambda: refused_deletions(lab), "the DaemonSet controller to be refused")
    wait_for(lambda: names.DRIVER_LABEL in our_marks(lab, "hgx"), "the label")
    scene.assert_undisturbed()


def test_a_node_that_registers_again_keeps_its_driver_and_its_cordon(lab, scene):
    node = lab.api.get(kinds.NODE, "hgx")
    own = {key: value for key, value in node["metadata"]["labels"].items() if not key.startswith(names.GROUP)}
    lab.api.delete(kinds.NODE, "hgx")
    settled(lab, "hgx", total=0)
    lab.api.create(node | {"metadata": {"name": "hgx", "labels": own}})
    settled(lab, "hgx", ready=1)
    assert lab.api.get(kinds.NODE, "hgx")["metadata"]["annotations"][scene.cordon] == "Xid 79"
    scene.await_cordon()
    scene.assert_undisturbed()


def test_the_namespace_cannot_be_deleted(lab, scene):
    assert "needs the pods in this namespace" in wait_for(lambda: namespace_refusal(lab), "the refusal")
    with pytest.raises(ApiError, match="delete the pools first"):
        lab.api.delete(kinds.NAMESPACE, NAMESPACE)


@pytest.mark.parametrize("cascade", ["Background", "Foreground"])
def test_a_deleted_daemon_set_is_restored_as_its_message_says(lab, scene, cascade):
    lab.api.delete(kinds.DAEMON_SET, DRIVER, NAMESPACE, propagationPolicy=cascade)
    wait_for(lambda: not lab.api.get(kinds.DAEMON_SET, DRIVER, NAMESPACE), "the DaemonSet to go")
    wait_for(lambda: "`pulumi up --refresh` restores it" in pool_status(lab, "hgx")["progress"], "the advice")
    scene.stack.up(refresh=True)
    settled(lab, "hgx", ready=1)
    adopted = lambda: lab.api.get(kinds.DAEMON_SET, DRIVER, NAMESPACE)["status"]["numberReady"] == 1  # noqa: E731
    wait_for(adopted, "the new DaemonSet to adopt the pod")
    scene.assert_undisturbed()


def test_deleted_crds_fail_the_pools_and_are_restored_as_the_message_says(lab, scene):
    for kind in (kinds.DRA_DRIVER, kinds.GPU_NODE):
        lab.api.delete(CRD, f"{kind.plural}.{names.GROUP}")
        wait_for(lambda kind=kind: kind.name in str(pool_status(lab, "desk")["errors"]), "the pool to fail")
    scene.stack.up(refresh=True)
    settled(lab, "hgx", ready=1)
    scene.await_cordon()
    scene.assert_undisturbed()


def test_after_a_restore_of_etcd_everyone_acts_on_what_it_holds(lab, scene):
    etcd, backup = lab.plane.folder / "etcd", lab.folder / "backup"
    offered = lambda: {name for name, count in lab.nodes["desk"].devices.allocatable().items() if count}  # noqa: E731
    before, pids = offered(), [pod.process.pid for pod in lab.pods() if pod.process]
    lab.plane.stop()
    shutil.copytree(etcd, backup)
    lab.plane.start()
    for count in range(1500):  # or the restored cluster would soon be past the lost versions
        lab.api.patch(kinds.NAMESPACE, "default", {"metadata": {"annotations": {"count": str(count)}}})
    lab.api.patch(kinds.GPU_POOL, "desk", {"spec": {"devicePlugin": {"resourceName": "example.com/lost"}}})
    wait_for(lambda: offered() == {"example.com/lost", "example.com/lost-audio"}, "the change that will be lost")
    lab.plane.stop()
    shutil.rmtree(etcd)
    backup.rename(etcd)
    lab.plane.start()

    wait_for(lambda: offered() == before, "the agent to offer what the restored pool declares")
    lab.label("desk", {"example.com/pool": None})
    wait_for(lambda: not lab.api.get(kinds.GPU_NODE, "desk"), "the controller and the agent to give the node back")
    assert {pod.process.pid for pod in lab.pods() if pod.process} <= set(pids)
    scene.assert_undisturbed()


def test_a_gpu_node_deleted_during_a_destroy_cuts_nothing_and_the_destroy_passes(lab, scene):
    with ThreadPoolExecutor() as threads:
        destroy = threads.submit(scene.stack.destroy)
        try:
            wait_for(lambda: "default/vm" in str(pool_status(lab, "hgx")["warnings"]), "the destroy to wait")
            lab.api.delete(kinds.GPU_NODE, "hgx")
            wait_for(lambda: "let go once default/vm" in str(pool_status(lab, "hgx").get("warnings")), "the new wait")
            time.sleep(2)  # for Kubernetes to act on a label that had gone
            scene.assert_undisturbed()
        finally:
            lab.stop_workload("vm")
    assert destroy.result().summary.result == "succeeded"
    assert (lab.api.get(kinds.NAMESPACE, NAMESPACE), lab.pods("driver")) == (None, [])


def test_a_namespace_that_is_terminating_already_comes_back_as_the_manual_says(lab, scene):
    lab.label("desk", {"example.com/pool": "desk"})
    scene.stack.declare([pool("desk", workload="container")]).up()
    lab.api.delete(BINDING, "gpu-fabric-namespace-guard")
    wait_for(lambda: not namespace_refusal(lab), "the guard to end")
    lab.api.delete(kinds.NAMESPACE, NAMESPACE)
    wait_for(lambda: not lab.pods("controller"), "the controller to go")

    for kind in (kinds.DAEMON_SET, kinds.CONFIG_MAP):
        for each in lab.api.items(kind, NAMESPACE):
            if each["metadata"].get("finalizers"):
                lab.api.patch(kind, each["metadata"]["name"], {"metadata": {"finalizers": None}}, NAMESPACE)
    wait_for(lambda: not lab.api.get(kinds.NAMESPACE, NAMESPACE), "the namespace to go")
    scene.stack.up(refresh=True)
    wait_for(lambda: lab.pods("device-plugin") and lab.pods("agent", "desk"), "our pods")
    settled(lab, "desk", ready=1)
