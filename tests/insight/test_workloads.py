import pytest

from gpu_fabric.api import scheduling
from gpu_fabric.api.views.node import NodeView, Taint
from gpu_fabric.api.views.tenant_pod import TenantPodView
from gpu_fabric.spec import names
from tests.insight.scenes import ADDRESSES, BY_DRA, GPU, SHARED, Scene, pod


def partition(size):
    return {f"{GPU}-x{size}": size, f"{GPU}-slots": size}


@pytest.fixture
def scene():
    return Scene("n1", "n2").declare({}).settle()


def affinity(*expressions):
    terms = [{"matchExpressions": [{"key": k, "operator": o, "values": v}]} for k, o, v in expressions]
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}


def waiting(reason):
    return {"phase": "Pending", "containerStatuses": [{"name": "main", "state": {"waiting": {"reason": reason}}}]}


@pytest.mark.parametrize(
    ("subject", "reason", "saying"),
    [
        (pod({GPU: 1}), "Unschedulable", "the scheduler says: 0/2 nodes are available"),
        (pod({GPU: 1}, status={"phase": "Pending"}), "Unschedulable", "schedulerName"),
        (pod({GPU: 1, "rdma/hca": 1}), "Unschedulable", "has gpu-fabric.io/a: 1 free"),
        (pod({"cpu": 1, "rdma/hca": 1}), "NoGpuRequest", "0/2 nodes"),
        (pod({GPU: 9}), "RequestTooLarge", "9 GPUs, and node n1 has 8"),
        (pod({GPU: "1k"}), "RequestTooLarge", "1000 GPUs"),
        (pod({GPU: 1, f"{GPU}-nvswitch": 4}), "NotEnoughOffered", "a-nvswitch: 0"),
        (pod({"gpu-fabrik.io/a": 1}), "UnknownResource", "did you mean gpu-fabric.io/a?"),
        (pod({"nvidia.com/gpu": 1}), "UnknownResource", "ask for one of gpu-fabric.io/a"),
        (pod(partition(2)), "NotOffered", "its mode is full-passthrough"),
        (pod({GPU: 1}, nodeSelector={"rack": "7"}), "SelectorMismatch", "lacks rack=7"),
        (pod({GPU: 1}, affinity=affinity(("pool", "NotIn", ["a"]))), "SelectorMismatch", "affinity"),
        (pod({GPU: 1}, affinity=affinity(("x", "Gt", ["1"]), ("pool", "Exists", []))), "Unschedulable", "free"),
        (pod({GPU: 1}, schedulingGates=[{"name": "kueue"}]), "SchedulingGated", "kueue"),
        (pod(resourceClaims=[{"name": "c", "resourceClaimTemplateName": "t"}]), "ClaimMissing", "Template t in team"),
        (pod(nodeName="n1", status=waiting("ImagePullBackOff")), "ContainerCannotStart", "ImagePullBackOff"),
        (pod(nodeName="n1", status=waiting("ContainerCreating")), "PodStarting", "n1"),
        (
            pod(status={"phase": "Failed", "reason": "UnexpectedAdmissionError", "message": "taken"}),
            "AdmissionRefused",
            "taken",
        ),
        (pod(status={"phase": "Failed", "reason": "Evicted"}), "PodFailed", "Evicted"),
        (pod(status={"phase": "Succeeded"}), "Completed", "ended"),
    ],
)
def test_a_pod_gets_its_reason(scene, subject, reason, saying):
    found = scene.explain(subject)
    assert found.reason == reason
    assert saying in found.message


def test_the_node_that_comes_nearest_gives_the_reason(scene):
    def told():
        found = scene.explain(pod({GPU: 4}))
        return found.reason, found.node, found.warnings

    scene.held = {"n1": {"one": ({GPU: 5}, range(5))}, "n2": {"two": ({GPU: 8}, range(8))}}
    assert told() == ("GpusTaken", "n1", ["the other nodes: 1 GpusTaken"])
    assert "beside team/one" in scene.explain(pod({GPU: 4})).message
    scene.objects["Node"]["n2"]["spec"]["taints"] = [
        {"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"}
    ]
    assert told()[:2] == ("GpusTaken", "n1")  # uncordoning a full node would not help
    scene.set_ready("n2", False)
    assert told()[:2] == ("GpusTaken", "n1")  # nor would mending it
    scene.set_ready("n2", True)
    del scene.held["n2"]
    assert told()[:2] == ("Cordoned", "n2")
    scene.fails = lambda node, pool: node == "n2"
    scene.settle()
    assert told() == ("NoIommu", "n2", ["the other nodes: 1 GpusTaken"])
    scene.held = {}
    assert told()[:2] == ("Unschedulable", "n1")


def test_a_pod_that_has_a_node_but_no_grant_yet_counts_as_a_holder():
    scene = Scene("n1").declare({}).settle()
    scene.held = {"n1": {"starting": ({GPU: 8}, [])}}
    assert "beside team/starting" in scene.explain(pod({GPU: 1})).message


def test_a_draining_node_says_what_it_waits_for_and_a_paused_one_still_serves():
    scene = Scene("n1").declare({}).settle()
    scene.vms["n1"] = ["team/old"]
    assert scene.declare({"workload": "kata", "paused": True}).settle().explain(pod({GPU: 1})).reason == "Unschedulable"
    found = scene.declare({"workload": "kata"}).settle().explain(pod({GPU: 1}))
    assert (found.reason, found.message) == ("WorkloadsRunning", "node n1 takes no new work: team/old")


def test_our_own_taint_is_explained_by_the_node_and_never_offered_for_removal():
    scene = Scene("n1")
    scene.objects["Node"]["n1"]["spec"]["taints"] = [{"key": names.STARTUP_TAINT, "effect": "NoSchedule"}]
    scene.silent.add("n1")
    assert scene.declare({}).settle().explain(pod({GPU: 1})).reason == "AgentStarting"


def test_free_gpus_in_different_partitions_are_told_from_a_full_node():
    scene = Scene("n1").declare(SHARED).settle()
    scene.held = {"n1": {"left": (partition(1), [0]), "right": (partition(1), [4])}}
    scene.allocatable = {f"{GPU}-x1": 8, f"{GPU}-x2": 4, f"{GPU}-x4": 0, f"{GPU}-x8": 0, f"{GPU}-slots": 8}
    reasons = [scene.explain(pod(partition(size))).reason for size in (2, 4, 8)]
    assert reasons == ["Unschedulable", "NoFreePartition", "GpusTaken"]
    assert "6 free GPUs, but no partition of 4" in scene.explain(pod(partition(4))).message


def test_requests_that_no_node_of_a_pool_could_meet():
    scene = Scene("n1").declare({}, {"name": "b", "nodeSelector": {"pool": "b"}}).settle()
    assert scene.explain(pod({"gpu-fabric.io/b": 1})).reason == "NoNodes"
    assert scene.explain(pod({GPU: 1, "gpu-fabric.io/b": 1})).reason == "MixedPools"
    scene.add_node("other", pool="none")
    scene.objects["Node"]["other"]["status"]["allocatable"] = {"nvidia.com/gpu": "1"}
    assert "outside our pools" in scene.explain(pod({"nvidia.com/gpu": 1})).message


def test_claims_are_traced_to_gpus_through_the_slices():
    scene = Scene("n1").declare(BY_DRA).settle()

    def claim(name, count, **status):
        requests = [{"exactly": {"deviceClassName": "a.gpu-fabric.io"}}] * count
        devices = {"requests": requests, "constraints": [{"matchAttribute": f"gpu.nvidia.com/partition{count}"}]}
        metadata = {"name": name, "namespace": "team"}
        scene.claims[f"team/{name}"] = {"metadata": metadata, "spec": {"devices": devices}, "status": status}
        return pod(resourceClaims=[{"name": "gpus", "resourceClaimName": name}])

    assert scene.explain(claim("new", 4)).reason == "NotEnoughOffered"
    devices = [
        {"name": f"gpu-{n}", "attributes": {"resource.kubernetes.io/pciBusID": {"string": a}}}
        for n, a in enumerate(ADDRESSES)
    ]
    scene.slices["s"] = {"spec": {"nodeName": "n1", "pool": {"name": "n1"}, "devices": devices}}
    assert scene.explain(claim("new", 4)).reason == "Unschedulable"
    results = [{"driver": "gpu.nvidia.com", "pool": "n1", "device": f"gpu-{n}"} for n in (0, 4)]
    claim("old", 2, allocation={"devices": {"results": results}}, reservedFor=[{"name": "first"}])
    assert [gpu.address for gpu in scene.overview().nodes[0].gpus if gpu.holder == "team/first"] == ADDRESSES[::4]
    assert [scene.explain(claim("new", n)).reason for n in (2, 4, 8)] == [
        "Unschedulable",
        "NoFreePartition",
        "GpusTaken",
    ]
    assert "ask for one of a.gpu-fabric.io" in scene.explain(pod({GPU: 1})).message


def test_a_pod_on_a_node_gets_the_kubelets_latest_warning_or_the_nodes_trouble(scene):
    def event(reason, time):
        return {"involvedObject": {"uid": "vm"}, "reason": reason, "message": "why", "lastTimestamp": time}

    bound = pod(nodeName="n1", status=waiting("ContainerCreating"))
    warnings = [event("FailedMount", "1"), event("FailedPrepare", "2"), event("FailedScheduling", "3")]
    assert scene.explain(bound, warnings=warnings).message.endswith("FailedPrepare: why")
    scene.set_ready("n1", False)
    assert scene.explain(bound, warnings=warnings).reason == "Unreachable"


def test_a_vm_is_followed_from_its_declaration_to_its_guest(scene):
    spec = {"domain": {"devices": {"gpus": [{"name": "gpu0", "deviceName": GPU}]}}}
    machine = {
        "metadata": {"name": "vm", "namespace": "team", "uid": "1"},
        "spec": {"runStrategy": "Halted", "template": {"spec": spec}},
    }
    instance = {"metadata": {"name": "vm", "uid": "2"}, "spec": spec, "status": {"phase": "Scheduled"}}
    assert "virtctl start vm -n team" in scene.explain(machine=machine).message
    machine["spec"]["runStrategy"] = "Always"
    assert scene.explain(machine=machine).reason == "AwaitingKubeVirt"
    machine["status"] = {"printableStatus": "Provisioning"}
    assert scene.explain(machine=machine).reason == "DiskNotReady"
    machine["status"] = {"conditions": [{"type": "Failure", "status": "True", "message": "over quota"}]}
    assert scene.explain(machine=machine).message.endswith("over quota")
    metadata, permitted = {"name": "kubevirt", "namespace": "kubevirt", "resourceVersion": "1"}, {"pciHostDevices": []}
    live = {"apiVersion": "kubevirt.io/v1", "kind": "KubeVirt", "metadata": metadata}
    scene.kubevirts["kubevirt"] = live | {"spec": {"configuration": {"permittedHostDevices": permitted}}}
    assert scene.explain(machine=machine).reason == "DeviceNotPermitted"
    permitted["pciHostDevices"].append({"resourceName": GPU})
    assert scene.explain(machine=machine).reason == "KubeVirtRefused"

    scene.held = {"n1": {"vm": ({GPU: 1}, [3])}}
    running = pod({GPU: 1}, nodeName="n1", status={"phase": "Running"})
    assert scene.explain(running, instance=instance).reason == "GuestStarting"
    instance["status"]["phase"] = "Running"
    assert scene.explain(running, instance=instance).message == f"it runs on n1 with {ADDRESSES[3]}"
    instance["metadata"]["deletionTimestamp"] = "now"
    assert scene.explain(running, instance=instance).reason == "Terminating"


LOOPING = {"printableStatus": "CrashLoopBackOff", "startFailure": {"consecutiveFailCount": 5}}


def vm_parts(machine_status, instance_phase, pod_phase, going=None):
    parts = {
        "machine": {
            "metadata": {"name": "vm", "uid": "1"},
            "spec": {"runStrategy": "Always"},
            "status": machine_status,
        },
        "instance": instance_phase and {"metadata": {"uid": "2"}, "spec": {}, "status": {"phase": instance_phase}},
        "subject": pod_phase and pod({GPU: 1}, nodeName="n1", status={"phase": pod_phase}),
    }
    if going:
        parts[going]["metadata"]["deletionTimestamp"] = "now"
    return parts


@pytest.mark.parametrize(
    ("parts", "told"),
    [
        (({}, "Failed", "Succeeded"), "failed VmFailed"),
        (({}, "Failed", "Running"), "failed VmFailed"),
        (({}, "Failed", None), "failed VmFailed"),
        (({}, "Failed", "Failed"), "failed PodFailed"),
        (({}, "Succeeded", "Succeeded"), "waiting VmStopped"),
        (({}, "Succeeded", "Running"), "waiting VmStopped"),
        ((LOOPING, None, None), "failed VmCrashLooping"),
        ((LOOPING, "Failed", "Succeeded", "instance"), "failed VmCrashLooping"),
        (({"startFailure": LOOPING["startFailure"]}, "Scheduled", "Running"), "progressing GuestStarting"),
        (({"printableStatus": "Stopping"}, "Running", "Running", "instance"), "progressing Stopping"),
        (({}, "Running", "Running", "subject"), "progressing Stopping"),
        (({}, "Running", "Succeeded"), "progressing Stopping"),
        (({}, "Running", "Running", "machine"), "progressing Terminating"),
        (({}, "Running", "Running"), "ready Running"),
    ],
)
def test_a_vm_is_explained_by_its_instance_before_its_pod(scene, parts, told):
    found = scene.explain(**vm_parts(*parts))
    assert f"{found.state} {found.reason}" == told


@pytest.mark.parametrize("in_a_pool", [True, False])
@pytest.mark.parametrize("going", ["machine", "instance", "subject"])
def test_nothing_ends_by_itself_on_an_unreachable_node(going, in_a_pool):
    scene = Scene("n1").declare({} if in_a_pool else {"nodeSelector": {"pool": "b"}}).settle()
    scene.set_ready("n1", False)
    parts = vm_parts({}, "Running", "Running", going)
    for found in (scene.explain(**parts), scene.explain(parts["subject"])):
        assert (found.state, found.reason, found.node) == ("waiting", "Unreachable", "n1")


def test_init_containers_and_sidecars_count_as_the_scheduler_counts_them():
    def container(count, **more):
        return {"resources": {"limits": {GPU: str(count), "cpu": "100m"}}, **more}

    def total(*init):
        return scheduling.extended_requests(
            TenantPodView.of({"spec": {"containers": [container(1), container(1)], "initContainers": init}})
        )

    sidecar = container(1, restartPolicy="Always")
    assert [total(), total(container(4)), total(sidecar)] == [{GPU: 2}, {GPU: 4}, {GPU: 3}]
    assert [total(sidecar, container(4)), total(container(4), sidecar)] == [{GPU: 5}, {GPU: 4}]


@pytest.mark.parametrize(
    ("toleration", "tolerated"),
    [
        ({"operator": "Exists"}, True),
        ({"key": "k", "value": "v"}, True),
        ({"key": "k"}, False),
        ({"key": "k", "operator": "Exists", "effect": "NoExecute"}, False),
        ({"key": "other", "operator": "Exists"}, False),
    ],
)
def test_tolerations(toleration, tolerated):
    taints = [{"key": "k", "value": "v", "effect": "NoSchedule"}, {"key": "soft", "effect": "PreferNoSchedule"}]
    node, subject = NodeView.of({"spec": {"taints": taints}}), TenantPodView.of(pod(tolerations=[toleration]))
    assert scheduling.untolerated(node, subject) == ([] if tolerated else [Taint("k", "NoSchedule", "v")])
