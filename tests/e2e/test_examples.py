"""The pools of every example and stack file, side by side in one lab, each with a node and a workload."""

import pytest

from gpu_fabric.kube import kinds
from gpu_fabric.lab.cluster import running_lab
from gpu_fabric.lab.processes import wait_for
from gpu_fabric.manifests.guest import vm as guests
from gpu_fabric.manifests.guest.pool import pool_output
from gpu_fabric.plan.publishers import PUBLISHERS, RunBy
from gpu_fabric.spec import PoolSpec, needs, roles
from gpu_fabric.spec.guest.vm import KataPodSpec, VirtualMachineSpec
from tests.e2e.stacks import apply_cluster, node_status, settled
from tests.support.shipped import FILES, cluster_of

pytestmark = pytest.mark.lab

SHIPPED = {
    name: PoolSpec.parse(pool.to_data() | {"name": name, "nodeSelector": {"example.com/pool": name}})
    for file in FILES
    for pool in cluster_of(file).pools
    for name in [f"{file}-{pool.name}"]
}
# The lab does not simulate the publishers that Bottlerocket runs itself.
POOLS = {name: pool for name, pool in SHIPPED.items() if PUBLISHERS[roles.publisher(pool)].run_by is not RunBy.HOST}
OS_RELEASE = {"al2023": "ID=amzn\nVERSION_ID=2023", "openshift": "ID=rhcos"}


@pytest.fixture(scope="module")
def lab():
    with running_lab(kubevirt=True) as running:
        for name, pool in POOLS.items():
            machine = "hgx-h100" if name.endswith("hgx") else "workstation"
            installed = needs.needs_nvidia_driver(pool) and roles.driver_source(pool) == "host"
            host = running.add_node(name, machine, pool.node_selector, nvidia_driver=installed).host
            if image := pool.node_image:
                host.path("etc/os-release").write_text(OS_RELEASE.get(image.os, f"ID={image.os}"))
        for handler in ("kata-qemu-nvidia-gpu", "nvidia"):
            runtime = {"metadata": {"name": handler}, "handler": handler}
            running.api.create({"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", **runtime})
        apply_cluster(running, [pool.to_data() for pool in POOLS.values()])
        yield running


def workload(pool):
    """The objects that a tenant would make, for two GPUs."""
    output, metadata = pool_output(pool), {"name": pool.name, "namespace": "default"}
    given = {"pool": output, "image": "guest:1", "gpus": 2}
    if pool.workload == "kubevirt":
        spec = VirtualMachineSpec.parse(given | {"namespace": "default"})
        return sorted(guests.virtual_machine_objects(spec, pool.name).values(), key=lambda obj: obj["kind"])
    container = {"name": "main", "image": "cuda"}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata}
    if pool.workload == "kata":
        return [pod | {"spec": guests.kata_pod_spec(KataPodSpec.parse(given))}]
    if "deviceClass" not in output:
        container["resources"] = {"limits": {output["resources"]["gpus"]: "2"}}
        return [pod | {"spec": {"containers": [container], "nodeSelector": output["nodeSelector"]}}]
    request = {"name": "gpus", "exactly": {"deviceClassName": output["deviceClass"], "count": 2}}
    claim = {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": metadata}
    container["resources"] = {"claims": [{"name": "gpus"}]}
    spec = {"containers": [container], "resourceClaims": [{"name": "gpus", "resourceClaimName": pool.name}]}
    return [
        claim | {"spec": {"devices": {"requests": [request]}}},
        pod | {"spec": spec | {"nodeSelector": output["nodeSelector"]}},
    ]


@pytest.mark.parametrize("name", POOLS)
def test_the_pool_gets_ready_and_runs_a_workload(lab, name):
    assert settled(lab, name, ready=1)["phase"] == "Ready"
    assert [each for each in node_status(lab, name)["warnings"] if each.startswith(("NeedNotMet", "Unsupported"))] == []
    if roles.fabric_mode(POOLS[name]) == "vgpu":  # it publishes nothing
        assert node_status(lab, name)["fabric"]["mode"] == "vgpu"
        return
    for obj in workload(POOLS[name]):
        lab.api.create(obj)

    def running():
        pods = lab.api.items(kinds.POD, "default", fieldSelector=f"spec.nodeName={name}")
        return [pod for pod in pods if pod["status"]["phase"] == "Running"]

    wait_for(running, f"a workload on {name}")


def test_the_agent_reads_its_kubelets_version_from_the_node(lab):
    name = "stack-containers-research"
    lab.api.patch(kinds.NODE, name, {"status": {"nodeInfo": {"kubeletVersion": "v1.34.1"}}}, "", "status")
    wait_for(lambda: "The kubelet is v1.34.1" in str(node_status(lab, name).get("warnings")), "the warning")
