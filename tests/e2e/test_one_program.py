"""The cluster, what extends it and what uses it, all in one program. The tests run in order."""

import pytest
from pulumi import automation

from gpu_fabric.kube import kinds
from gpu_fabric.lab import pulumi_cli
from gpu_fabric.lab.cluster import running_lab
from gpu_fabric.lab.nvidia import SimulatedNvidia
from gpu_fabric.lab.processes import wait_for
from tests.e2e.stacks import IMAGE, diagnostics, on_vfio, our_marks, pool

pytestmark = pytest.mark.lab

# Nothing has `depends_on`. A wrong order shows as a deletion that times out.
PROGRAM = f"""
    import pulumi
    import pulumi_kubernetes as k8s
    from pulumi_gpu_fabric import DraDriver, FabricManagerPolicy, GpuPassthroughCluster, GpuPool, GpuVirtualMachine

    def pool(name, **keys):
        return dict(name=name, node_selector={{"example.com/pool": name}}, **keys)

    def pod(name, on):
        limits = on.apply(lambda output: {{output["resources"]["gpus"]: "1"}})
        spec = {{"containers": [{{"name": "app", "image": "app", "resources": {{"limits": limits}}}}]}}
        k8s.core.v1.Pod(name, metadata={{"name": name, "annotations": BACKGROUND}}, spec=spec)

    BACKGROUND = {{"pulumi.com/deletionPropagationPolicy": "background"}}
    brief = {{"timeout_seconds": 120}}
    pools = [pool("hgx"), pool("claims", device_plugin={{"enabled": False}}), pool("desk"), pool("spare")]
    moved = pools.pop() if pulumi.Config().get_bool("moved") else None
    cluster = GpuPassthroughCluster("gpus", image="{IMAGE}", pools=pools, **brief)
    if moved:
        alias = pulumi.Alias(name="gpus-pool-spare", parent=cluster)
        GpuPool("spare", **moved, **brief, opts=pulumi.ResourceOptions(aliases=[alias]))

    policy = FabricManagerPolicy("nvlink", pool="hgx", mode="shared-nvswitch", **brief)
    dra = DraDriver("dra", pool="claims", enabled=True, **brief)
    own = GpuPool("own", **pool("own"), namespace=cluster.namespace, **brief)

    GpuVirtualMachine("linked", pool=policy.pool, gpus=2, image="disk")
    GpuVirtualMachine("claimed", pool=dra.pool, gpus=1, image="disk")
    GpuVirtualMachine("owned", pool=own.pool, gpus=1, image="disk")
    pod("plain", cluster.pools["desk"])
"""
MACHINES = {"hgx": "hgx-h100", "claims": "hgx-h100", "desk": "workstation", "own": "workstation"}


@pytest.fixture(scope="module")
def lab():
    pulumi_cli.install()
    with running_lab(kubevirt=True) as running:
        for name, machine in MACHINES.items():
            running.add_node(name, machine, {"example.com/pool": name})
        yield running


@pytest.fixture(scope="module")
def drivers_before(lab):
    return {name: lab.nodes[name].host.drivers() for name in MACHINES}


@pytest.fixture(scope="module")
def stack(stacks, drivers_before):
    return stacks.new("together", PROGRAM)


def test_each_workload_gets_its_gpus(lab, stack):
    stack.up()

    def running():
        pods = [each for each in lab.api.items(kinds.POD, "default") if each["status"]["phase"] == "Running"]
        return len(pods) == 4 and {each["spec"]["nodeName"]: each for each in pods}

    pods = wait_for(running, "three VMs and a pod to run")
    vms = {node: each["metadata"].get("labels", {}).get("gpu-fabric.io/vm") for node, each in pods.items()}
    assert vms == {"hgx": "linked", "claims": "claimed", "own": "owned", "desk": None}
    for name in ("desk", "own"):
        assert pods[name]["spec"]["containers"][0]["resources"]["limits"][f"gpu-fabric.io/{name}"] == "1"
        assert on_vfio(lab, name)
    nvidia = SimulatedNvidia(lab.nodes["hgx"].host)
    assert [len(nvidia.partitions()[each]) for each in nvidia.active()] == [2]
    (claim,) = lab.api.items(kinds.RESOURCE_CLAIM, "default")
    assert [each["pool"] for each in claim["status"]["allocation"]["devices"]["results"]] == ["claims"]


def test_a_pool_moves_out_of_its_cluster_under_an_alias(lab, stack):
    uid = lab.api.get(kinds.GPU_POOL, "spare")["metadata"]["uid"]
    stack.configure(moved=True)
    assert stack.up().summary.resource_changes.keys().isdisjoint({"create", "replace", "delete"})
    assert lab.api.get(kinds.GPU_POOL, "spare")["metadata"]["uid"] == uid


def test_a_pool_that_was_deleted_by_hand_comes_back_with_a_refresh(lab, stack):
    lab.api.delete(kinds.GPU_POOL, "spare")
    wait_for(lambda: lab.api.get(kinds.GPU_POOL, "spare") is None, "the pool to go")
    with pytest.raises(automation.CommandError) as caught:
        stack.preview()
    assert "resource 'spare' does not exist" in diagnostics(str(caught.value))
    pulumi_cli.run(lab.plane, stack.folder, "up", "--refresh", "--yes", "--skip-preview")
    assert lab.api.get(kinds.GPU_POOL, "spare")


def test_the_destroy_passes_at_the_first_try(lab, stack, drivers_before):
    stack.destroy()
    assert lab.api.items(kinds.POD, "default") == []
    assert lab.api.get(kinds.NAMESPACE, "gpu-fabric") is None
    for name, drivers in drivers_before.items():
        host = lab.nodes[name].host
        assert (host.drivers(), host.unplug_requests(), our_marks(lab, name)) == (drivers, [], [])
    assert SimulatedNvidia(lab.nodes["hgx"].host).disturbed() == []


def test_rendering_to_files_needs_no_cluster(lab, stacks):
    files = stacks.new("files", env={"KUBECONFIG": str(lab.folder / "no-such-kubeconfig")}).declare([pool("hgx")])
    files.raw.set_config("kubernetes:renderYamlToDirectory", automation.ConfigValue(str(files.folder / "out")))
    assert files.up().outputs["status"].value == {"hgx": {"phase": "Accepted"}}
    assert "example.com/pool: hgx" in next(files.folder.glob("out/1-manifest/*-gpupool-*hgx.yaml")).read_text()
