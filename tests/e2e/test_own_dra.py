"""Our DRA driver from `pulumi up` to VMs, with the real scheduler and admission. The tests run in order."""

import json

import pytest
from click.testing import CliRunner
from pulumi import automation

from gpu_fabric.cli.cordons import cordon, uncordon
from gpu_fabric.cli.insight import explain, status
from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import Api, ApiError
from gpu_fabric.lab import pulumi_cli
from gpu_fabric.lab.cluster import running_lab
from gpu_fabric.lab.nvidia import SimulatedNvidia
from gpu_fabric.lab.processes import wait_for
from gpu_fabric.manifests.claims import claim_spec, one_device
from gpu_fabric.manifests.guest.vm import virtual_machine_objects
from gpu_fabric.spec.guest.vm import VirtualMachineSpec
from tests.dra.contract import CLASS, KEYS, refusal
from tests.e2e.stacks import IMAGE, Stacks, diagnostics, on_vfio, our_marks, pool
from tests.e2e.witness import slices

pytestmark = pytest.mark.lab

PROGRAM = f"""
    import pulumi
    from pulumi_gpu_fabric import DraDriver, GpuPassthroughCluster, GpuVirtualMachine

    desk = {pool("desk", devicePlugin={"enabled": False})!r}
    cluster = GpuPassthroughCluster("gpus", image="{IMAGE}", pools=[{pool("hgx", **KEYS)!r}, desk], timeout_seconds=120)
    dra = DraDriver("dra", pool="desk", enabled=True, driver="gpu-fabric", timeout_seconds=120)
    for name, gpus in dict(four=4, two=2, one=1, another=1).items():
        GpuVirtualMachine(name, pool=cluster.pools["hgx"], gpus=gpus, image="disk")
    GpuVirtualMachine("sound", pool=dra.pool, audio=1, image="disk")
    pulumi.export("hgx", cluster.pools["hgx"])
"""


@pytest.fixture(scope="module")
def lab():
    pulumi_cli.install()
    with running_lab(kubevirt=True) as running:
        running.add_node("hgx-1", "hgx-h100", {"example.com/pool": "hgx"})
        running.add_node("desk-1", "workstation", {"example.com/pool": "desk"})
        yield running


@pytest.fixture(scope="module")
def stack(stacks):
    return stacks.new("claims", PROGRAM)


def run(lab, command, *arguments):
    result = CliRunner().invoke(command, [*arguments, f"--kubeconfig={lab.plane.kubeconfig}"], catch_exceptions=False)
    return json.loads(result.stdout) if "--json" in arguments else result.output


def launchers(lab):
    return {pod["metadata"]["labels"]["gpu-fabric.io/vm"]: pod for pod in lab.api.items(kinds.POD, "default")}


def test_vms_of_four_sizes_fill_a_board(lab, stack):
    stack.output = stack.up().outputs["hgx"].value
    assert (stack.output["publisher"], stack.output["deviceClass"]) == ("gpu-fabric-dra", CLASS)
    wait_for(lambda: [pod["status"]["phase"] for pod in launchers(lab).values()] == ["Running"] * 5, "the VMs to run")
    host = lab.nodes["hgx-1"].host
    nvidia = SimulatedNvidia(host)
    assert sorted(len(nvidia.partitions()[each]) for each in nvidia.active()) == [1, 1, 2, 4]
    assert on_vfio(lab, "hgx-1") == [gpu.address for gpu in host.layout.gpus]
    assert not [
        each
        for each in lab.api.items(kinds.EVENT, "default")
        if "Failed" in each["reason"] and "Sched" not in each["reason"]
    ]
    (sound,) = (pod.admission.addresses for pod in lab.pods(node="desk-1") if pod.namespace == "default")
    assert sound == ("0000:3d:00.0", "0000:3d:00.1")


def test_status_and_explain_know_the_holders(lab, stack):
    (node,) = (each for each in run(lab, status, "--json")["nodes"] if each["name"] == "hgx-1")
    assert node["offered"] == {CLASS: 8}
    assert {each["state"] for each in node["devices"] if each["kind"] == "gpu"} == {"held"}
    assert len(node["workloads"]) == 4
    assert run(lab, explain, "vm", "four", "--json")["state"] == "ready"
    objects = virtual_machine_objects(
        VirtualMachineSpec.parse({"pool": stack.output, "image": "d", "namespace": "default"}), "late"
    )
    for obj in objects.values():
        lab.api.create(obj)
    wait_for(lambda: run(lab, explain, "vm", "late", "--json")["reason"] == "GpusTaken", "explain to name the cause")
    lab.api.delete(kinds.VIRTUAL_MACHINE, "late", "default")
    wait_for(lambda: "late" not in launchers(lab), "the VM to go")


def test_a_cordoned_gpu_leaves_the_slice_and_comes_back(lab, stack):
    def listed():
        return [device["name"] for each in slices(lab, "desk-1") for device in each["spec"]["devices"]]

    run(lab, cordon, "desk-1", "--device-id=0000:3f:00.0", "--reason=fan")
    wait_for(lambda: listed() == ["pci-0000-3d-00-0", "pci-0000-3d-00-1"], "the card to leave the slice")
    run(lab, uncordon, "desk-1", "--device-id=0000:3f:00.0")
    wait_for(lambda: len(listed()) == 4, "the card to return")


def requests(*each, constraints=()):
    return {"devices": {"requests": list(each), "constraints": list(constraints)}}


def exactly(name, **keys):
    return {"name": name, "exactly": {"deviceClassName": CLASS, **keys}}


def partition(size, *names):
    return {"matchAttribute": f"gpu-fabric.io/partition{size}", "requests": list(names)}


BAD_CLAIMS = {
    "unconstrained": (requests(exactly("a"), exactly("b")), "gpu-fabric.io/partition2"),
    "part of a larger one": (requests(exactly("a"), exactly("b"), constraints=[partition(4)]), "partition2"),
    "three": (requests(*map(exactly, "abc"), constraints=[partition(4)]), "1, 2, 4 or 8"),
    "half covered": (requests(exactly("a"), exactly("b"), constraints=[partition(2, "a")]), "partition2"),
    "a count": (requests(exactly("a", count=2), constraints=[partition(2)]), "one request for each GPU"),
    "all": (requests(exactly("a", allocationMode="All")), "allocationMode All"),
    "alternatives": (
        requests({"name": "a", "firstAvailable": [{"name": "b", "deviceClassName": CLASS}]}),
        "firstAvailable",
    ),
    "admin": (requests(exactly("a", adminAccess=True), constraints=[partition(1)]), "adminAccess"),
    "a switch": (requests(one_device("a", f"{CLASS}.nvswitch")), "offers only GPUs"),
    "stray audio": (requests(one_device("a", "desk.gpu-fabric.io.audio")), "gpu-fabric.io/card"),
}


def test_admission_refuses_what_is_no_partition_and_gives_the_shape(lab, stack):
    lab.api.patch(kinds.NAMESPACE, "default", {"metadata": {"labels": {"resource.kubernetes.io/admin-access": "true"}}})
    for name, (spec, said) in BAD_CLAIMS.items():
        assert said in (refusal(lab.api, spec) or ""), name
    advice = refusal(lab.api, BAD_CLAIMS["unconstrained"][0]).partition("write devices: ")[2]
    assert refusal(lab.api, {"devices": json.loads(advice)}) is None
    assert refusal(lab.api, requests(exactly("a"), exactly("b"), constraints=[partition(2)])) is None
    assert refusal(lab.api, claim_spec(CLASS, 8, partitioned=True, nic_class="nics")) is None


def test_an_agent_can_write_only_its_own_nodes_slices(lab, stack):
    (agent,) = lab.pods("agent", "desk-1")
    kubeconfig = lab.plane.write_kubeconfig(lab.folder / "agent.kubeconfig", lab.plane.pod_token(agent.obj))
    api = Api(kubeconfig)
    (own,), (other,) = slices(lab, "desk-1"), slices(lab, "hgx-1")

    head = {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice"}

    def new(node, **changes):
        spec = own["spec"] | {"nodeName": node} | changes
        return api.create(head | {"metadata": {"generateName": "new-"}, "spec": spec}, dry_run=True)

    assert new("desk-1")
    attempts = (
        lambda: new("hgx-1"),
        lambda: new("desk-1", driver="gpu.nvidia.com"),
        lambda: new("desk-1", pool=other["spec"]["pool"]),
        lambda: api.replace(head | other | {"spec": other["spec"] | {"devices": []}}),
        lambda: api.delete(kinds.RESOURCE_SLICE, other["metadata"]["name"]),
    )
    for attempt in attempts:
        with pytest.raises(ApiError, match=r"may change only the gpu-fabric\.io slices"):
            attempt()


def test_a_destroy_leaves_no_slice(lab, stack):
    stack.destroy()
    assert lab.api.items(kinds.RESOURCE_SLICE) == lab.api.items(kinds.DEVICE_CLASS) == []
    for name in ("hgx-1", "desk-1"):
        assert (on_vfio(lab, name), lab.nodes[name].host.unplug_requests(), our_marks(lab, name)) == ([], [], [])
    assert SimulatedNvidia(lab.nodes["hgx-1"].host).disturbed() == []


def test_a_cluster_without_the_stable_dra_api_is_refused_at_preview():
    with running_lab(
        ["--runtime-config=resource.k8s.io/v1=false", "--feature-gates=DynamicResourceAllocation=false"]
    ) as old:
        stack = Stacks(old).new("old").declare([pool("hgx", **KEYS)])
        with pytest.raises(automation.CommandError) as caught:
            stack.preview()
    said = diagnostics(str(caught.value))
    assert "needs-kubernetes-1.34" in said
    assert "'v1.resource.k8s.io' does not exist" in said
