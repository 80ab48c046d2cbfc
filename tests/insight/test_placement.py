"""A pod without a node is given a fix that would help, and is the user's to make."""

import pytest

from gpu_fabric.spec import names
from tests.insight.scenes import ADDRESSES, BY_DRA, GPU, SHARED, Scene, pod

OWN_CLASS = "a.gpu-fabric.io"
SCHEDULABLE = {"kubevirt.io/schedulable": "true"}


def brief(found):
    return found.state, found.reason


@pytest.mark.parametrize(("trouble", "reason"), [("blocked", "ForeignPublisher"), ("failed", "NoIommu")])
def test_a_node_that_is_not_ready_is_full_only_if_its_gpus_are_held(trouble, reason):
    scene = Scene("n1").declare({}).settle()
    scene.blocked = {"n1"} if trouble == "blocked" else set()
    scene.fails = lambda node, pool: True
    scene.settle().held = {"n1": {"one": ({GPU: 1}, [0])}}
    assert [scene.explain(pod({GPU: count})).reason for count in (1, 7, 8)] == [reason, reason, "GpusTaken"]


def test_a_failed_node_is_not_called_fragmented():
    def partition(size):
        return {f"{GPU}-x{size}": size, f"{GPU}-slots": size}

    scene = Scene("n1").declare(SHARED)
    scene.fails = lambda node, pool: True
    scene.settle().held = {"n1": {"left": (partition(1), [0]), "right": (partition(1), [4])}}
    assert scene.explain(pod(partition(4))).reason == "NoIommu"


def test_stopping_a_pod_is_not_advised_where_too_little_would_be_offered_anyway():
    scene = Scene("n1").declare({}).settle()
    scene.allocatable, scene.held = {GPU: 4}, {"n1": {"one": ({GPU: 1}, [0])}}
    assert [scene.explain(pod({GPU: count})).reason for count in (4, 5)] == ["GpusTaken", "NotEnoughOffered"]


@pytest.mark.parametrize("key", [names.STARTUP_TAINT, names.DRAINING_TAINT, names.POOL_LABEL])
def test_our_own_labels_and_taints_on_a_ready_node_are_left_to_the_controller(key):
    scene = Scene("n1").declare({}).settle()
    if scene.labels("n1").pop(key, None) is None:
        scene.objects["Node"]["n1"]["spec"]["taints"] = [{"key": key, "effect": "NoSchedule"}]
    subject = pod({GPU: 1}, nodeSelector={names.POOL_LABEL: "a"})
    assert brief(scene.explain(subject)) == ("progressing", "AwaitingController")
    scene.controller_ready = False
    assert brief(scene.explain(subject)) == ("failed", "ControllerDown")


def test_kubevirts_labels_are_left_to_virt_handler():
    scene = Scene("n1").declare({}).settle()
    launcher = pod({GPU: 1}, nodeSelector=SCHEDULABLE | {"cpu-model.node.kubevirt.io/EPYC": "true"})
    assert brief(scene.explain(launcher)) == ("waiting", "VirtHandlerNotReady")
    scene.labels("n1").update(SCHEDULABLE)
    assert scene.explain(launcher).message.endswith("change the VM's CPU or machine settings")
    del scene.labels("n1")["kubevirt.io/schedulable"]
    scene.fails = lambda node, pool: True
    assert scene.settle().explain(launcher).reason == "NoIommu"


@pytest.mark.parametrize("label", ["kubevirt.io/cpumanager", "cpumanager"])
def test_a_pinned_vm_is_told_of_the_cpu_manager_and_not_to_label_the_node(label):
    scene = Scene("n1").declare({}).settle()
    scene.labels("n1").update(SCHEDULABLE | {label: "false"})
    message = scene.explain(pod({GPU: 1}, nodeSelector=SCHEDULABLE | {label: "true"})).message
    assert "cpuManagerPolicy: static and KubeVirt's feature gate CPUManager" in message
    assert "label the node" not in message


def test_a_pod_that_is_meant_for_a_node_outside_our_pools_is_left_to_the_scheduler():
    scene = Scene("n1").declare({"workload": "container"}).settle()
    scene.add_node("other", pool="legacy")
    scene.objects["Node"]["other"]["status"]["allocatable"] = {"nvidia.com/gpu": "1"}
    found = {
        pool: scene.explain(pod({"nvidia.com/gpu": 1}, nodeSelector={"pool": pool})) for pool in ("legacy", "slip")
    }
    assert [each.reason for each in found.values()] == ["Unschedulable", "SelectorMismatch"]
    assert "outside our pools" in found["legacy"].message


def test_a_pod_waits_for_a_pool_that_has_no_nodes():
    assert brief(Scene().declare({}).settle().explain(pod({GPU: 1}))) == ("waiting", "NoNodes")


@pytest.fixture
def dra():
    scene = Scene("n1", "n2").declare(BY_DRA).settle()
    devices = [
        {"name": f"gpu-{n}", "attributes": {"resource.kubernetes.io/pciBusID": {"string": address}}}
        for n, address in enumerate(ADDRESSES)
    ]
    scene.slices = {n: {"spec": {"nodeName": n, "pool": {"name": n}, "devices": devices}} for n in ("n1", "n2")}
    return scene


def claim(scene, name="new", on=None, **request):
    results = [{"driver": "gpu.nvidia.com", "pool": on, "device": "gpu-0"}]
    scene.claims[f"team/{name}"] = {
        "metadata": {"name": name, "namespace": "team"},
        "spec": {"devices": {"requests": [{"exactly": {"deviceClassName": OWN_CLASS} | request}]}},
        "status": {"allocation": {"devices": {"results": results}}} if on else {},
    }
    return pod(resourceClaims=[{"name": "gpus", "resourceClaimName": name}])


def test_a_standard_class_is_on_offer_only_if_it_exists(dra):
    subject = claim(dra, deviceClassName="vfio.gpu.nvidia.com")
    assert dra.explain(subject).reason == "NotOffered"
    assert f"ask for one of {OWN_CLASS}, or set dra.standardDeviceClasses" in dra.explain(subject).message
    dra.device_classes["vfio.gpu.nvidia.com"] = {}
    assert dra.explain(subject).reason == "Unschedulable"


def test_an_allocated_claim_ties_its_pod_to_one_node(dra):
    subject = claim(dra, on="n2")
    assert (dra.explain(subject).reason, dra.explain(subject).node) == ("Unschedulable", "n2")
    dra.objects["Node"]["n2"]["spec"]["taints"] = [{"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"}]
    assert (dra.explain(subject).reason, dra.explain(subject).node) == ("Cordoned", "n2")
    assert "node gone, which is in no pool" in dra.explain(claim(dra, on="gone")).message


def test_a_claim_for_all_needs_a_whole_node(dra):
    claim(dra, "first", on="n1")
    found = dra.explain(claim(dra, allocationMode="All"))
    assert (found.reason, found.node) == ("Unschedulable", "n2")
    claim(dra, "second", on="n2")
    found = dra.explain(claim(dra, allocationMode="All"))
    assert (found.reason, f"{OWN_CLASS}: all" in found.message) == ("GpusTaken", True)
    for sharing in ({"adminAccess": True}, {"selectors": [{"cel": {"expression": "true"}}]}):
        assert dra.explain(claim(dra, allocationMode="All", **sharing)).reason == "Unschedulable"


def test_a_null_list_is_an_empty_one(dra):
    subject = claim(dra)
    subject["spec"] |= dict.fromkeys(("initContainers", "tolerations", "schedulingGates"))
    term = {"matchFields": None, "matchExpressions": [{"key": "pool", "operator": "Exists", "values": None}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    subject["spec"]["affinity"] = {"nodeAffinity": required}
    subject["status"] |= dict.fromkeys(("conditions", "resourceClaimStatuses"))
    new = dra.claims["team/new"]
    new["spec"]["devices"]["constraints"] = new["status"]["reservedFor"] = None
    assert dra.explain(subject).reason == "Unschedulable"
    new["spec"]["devices"]["requests"] = None
    new["status"]["allocation"] = None
    assert dra.explain(subject).reason == "NoGpuRequest"
    assert dra.explain(pod(resourceClaims=None)).reason == "NoGpuRequest"
    starting = {"phase": "Pending", "containerStatuses": None, "initContainerStatuses": None}
    assert dra.explain(pod(nodeName="n1", status=starting)).reason == "PodStarting"
    instance = {
        "metadata": {"uid": "1"},
        "spec": {"domain": {"devices": {"gpus": None}}},
        "status": {"conditions": None},
    }
    assert dra.explain(instance=instance).reason == "AwaitingKubeVirt"
