"""A real kubelet runs the shipped pods from the built image. The tests are one story, in order."""

import json

import pytest

from gpu_fabric.kube import kinds
from gpu_fabric.lab.nvidia import SimulatedNvidia
from gpu_fabric.spec import names
from tests.image.builder import IMAGE
from tests.image.shipped import POOL, SHARED, running_cluster
from tests.kubelet.node import NODE

pytestmark = pytest.mark.kubelet

RESOURCE = f"gpu-fabric.io/{POOL}"


@pytest.fixture(scope="module")
def cluster(builder):
    with running_cluster(builder.archive()) as cluster:
        cluster.drivers_at_boot = cluster.host.drivers()
        cluster.declare(fabricManager=SHARED)
        yield cluster


def _main_process(cluster, component):
    return f"/proc/{min(cluster.processes(cluster.pod(component)), key=int)}"


def _root_is_read_only(cluster, process):
    mounts = [line.split() for line in cluster.read(f"{process}/mounts").splitlines()]
    (options,) = (fields[3] for fields in mounts if fields[1] == "/")
    return "ro" in options.split(",")


def test_the_ready_pool_has_its_gpus_on_vfio_and_offered_by_the_kubelet(cluster):
    drivers = cluster.host.drivers()
    assert [drivers[gpu.address] for gpu in cluster.host.layout.gpus] == ["vfio-pci"] * 8
    assert SimulatedNvidia(cluster.host).mode() == 1
    cluster.wait_for(lambda: cluster.node.status()["allocatable"].get(f"{RESOURCE}-x2") == "8", "the offer")


@pytest.mark.parametrize("component", ["agent", "controller"])
def test_it_runs_from_the_image_on_a_read_only_root_with_a_clean_log(cluster, component):
    pod = cluster.pod(component)
    (container,) = pod["status"]["containerStatuses"]
    assert (container["image"], container["restartCount"]) == (IMAGE, 0)
    assert _root_is_read_only(cluster, _main_process(cluster, component))
    entries = [json.loads(line) for line in cluster.log(pod).splitlines()]
    assert entries
    assert [entry for entry in entries if entry["level"] == "error" or "exception" in entry] == []


def test_the_controller_has_no_privilege(cluster):
    lines = cluster.read(f"{_main_process(cluster, 'controller')}/status").splitlines()
    status = {key: value.split() for key, _, value in (line.partition(":") for line in lines)}
    assert status["Uid"] == status["Gid"] == ["65532"] * 4
    assert int(status["CapBnd"][0], 16) == 0
    assert (status["NoNewPrivs"], status["Seccomp"]) == (["1"], ["2"])


def test_the_agent_sees_the_simulated_tree_and_no_real_sysfs(cluster):
    process = _main_process(cluster, "agent")
    assert "sysfs" not in [line.split()[2] for line in cluster.read(f"{process}/mounts").splitlines()]
    seen = cluster.node.run("ls", f"{process}/root/host/sys/bus/pci/devices").stdout.split()
    assert sorted(seen) == sorted(device.address for device in cluster.host.layout.devices)


def test_a_tenant_keeps_its_partition_while_the_agents_pod_is_replaced(cluster):
    nvidia = SimulatedNvidia(cluster.host)
    cluster.node.create_pod("tenant", {f"{RESOURCE}-x2": 2, f"{RESOURCE}-slots": 2})
    report = cluster.wait_for(lambda: cluster.node.report("tenant"), "the tenant to start")
    (partition,) = nvidia.active()
    assert report.env["PCI_RESOURCE_GPU-FABRIC_IO_HGX-X2"] == ",".join(nvidia.partitions()[partition])

    writes, old = cluster.host.writes(), cluster.pod("agent")["metadata"]["name"]
    cluster.node.delete_pods(old, namespace=names.DEFAULT_NAMESPACE)
    assert cluster.pod("agent")["metadata"]["name"] != old
    cluster.node.create_pod("second", {f"{RESOURCE}-x4": 4, f"{RESOURCE}-slots": 4})
    cluster.wait_for(lambda: cluster.node.report("second"), "the new agent to grant a partition")
    assert partition in nvidia.active()
    assert len(nvidia.active()) == 2
    assert cluster.host.writes() == writes
    cluster.node.delete_pods()


def test_deleting_the_pool_gives_the_node_back(cluster):
    cluster.api.delete(kinds.GPU_POOL, POOL)
    cluster.wait_for(lambda: not cluster.api.get(kinds.GPU_POOL, POOL), "the pool to go")
    assert cluster.host.drivers() == cluster.drivers_at_boot
    assert not cluster.api.get(kinds.NODE, NODE)["metadata"]["labels"].keys() & set(names.NODE_LABELS)
