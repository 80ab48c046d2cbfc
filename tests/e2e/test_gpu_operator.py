"""Taking a node over from the GPU Operator and handing it back, with real DaemonSets in the operator's place."""

import contextlib
import signal

import pytest
import yaml

from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import ApiError
from gpu_fabric.lab.processes import wait_for
from gpu_fabric.lab.publishers import dra_process
from tests.e2e.stacks import apply_cluster, node_status, on_vfio, our_marks, pool, pool_status, settled

pytestmark = pytest.mark.lab

DEPLOY = "nvidia.com/gpu.deploy."
OPERANDS = {"by-policy": "vfio-manager", "by-cluster": "dra-driver"}
HOLD = {"metadata": {"finalizers": ["example.com/still-stopping"]}}


def operand(name, env=(), **spec):
    pod = {"nodeSelector": {DEPLOY + name: "true"}, "containers": [{"name": "main", "image": name, "env": list(env)}]}
    pod |= spec
    template = {"metadata": {"labels": {"app": name}}, "spec": pod}
    return {
        "apiVersion": "apps/v1",
        "kind": "DaemonSet",
        "metadata": {"name": name, "namespace": "default"},
        "spec": {"selector": {"matchLabels": {"app": name}}, "template": template},
    }


def operator_pods(lab):
    return [pod["metadata"]["name"] for pod in lab.api.items(kinds.POD, "default")]


def install(lab, upstream, plural, obj):
    lab.api.apply(yaml.safe_load((upstream / f"upstream-crds/gpu-operator/nvidia.com_{plural}.yaml").read_text()))

    def created():
        with contextlib.suppress(ApiError):
            return lab.api.create(obj)

    wait_for(created, f"the {obj['kind']}")


def test_nothing_is_bound_until_the_operators_pods_have_gone_and_they_come_back_afterwards(lab, upstream):
    gpu_cluster = {"apiVersion": "nvidia.com/v1alpha1", "kind": "GPUCluster", "metadata": {"name": "gpu-cluster"}}
    install(lab, upstream, "gpuclusters", gpu_cluster | {"spec": {"draDriver": {}}})
    labels = {}
    for node, name in OPERANDS.items():
        lab.add_node(node, "gh200", {"example.com/pool": "vms", DEPLOY + name: "true"})
        labels[node] = lab.api.get(kinds.NODE, node)["metadata"]["labels"]
        lab.api.apply(operand(name))
    wait_for(lambda: len(operator_pods(lab)) == 2, "the operator's pods")
    for name in operator_pods(lab):
        lab.api.patch(kinds.POD, name, HOLD, "default")

    apply_cluster(lab, [pool("vms", maxUnavailable=2)])
    wait_for(lambda: pool_status(lab, "vms").get("progress", "").count("OperatorLeaving") == 2, "the hand-over")
    wait_for(
        lambda: all("deletionTimestamp" in p["metadata"] for p in lab.api.items(kinds.POD, "default")), "the opt-out"
    )
    assert [lab.nodes[node].host.writes() for node in OPERANDS] == [[], []]

    for name in operator_pods(lab):
        lab.api.patch(kinds.POD, name, {"metadata": {"finalizers": None}}, "default")
    settled(lab, "vms", ready=2)
    assert all(on_vfio(lab, node) for node in OPERANDS)

    lab.api.delete(kinds.GPU_POOL, "vms")
    wait_for(
        lambda: len(operator_pods(lab)) == 2 and not lab.api.items(kinds.GPU_POOL), "the operator's pods to return"
    )
    for node in OPERANDS:
        assert (on_vfio(lab, node), lab.api.get(kinds.NODE, node)["metadata"]["labels"]) == ([], labels[node])
        wait_for(lambda node=node: not our_marks(lab, node), "our resources to go")


def test_containers_get_gpus_beside_the_operators_toolkit_also_after_a_reboot(lab, upstream):
    sections = ("daemonsets", "dcgm", "dcgmExporter", "devicePlugin", "driver", "gfd", "nodeStatusExporter")
    policy = {"apiVersion": "nvidia.com/v1", "kind": "ClusterPolicy", "metadata": {"name": "cluster-policy"}}
    install(lab, upstream, "clusterpolicies", policy | {"spec": {k: {} for k in (*sections, "operator", "toolkit")}})
    kept = {"container-toolkit", "operator-validator", "dcgm-exporter", "device-plugin"}
    placed = {*kept, "node-status-exporter"}
    lab.add_node("jobs", "workstation", {"example.com/pool": "jobs"} | {DEPLOY + name: "true" for name in placed})
    lab.api.create(
        {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "nvidia"}, "handler": "nvidia"}
    )
    cdi = [{"name": "DEVICE_LIST_STRATEGY", "value": "cdi-annotations,cdi-cri"}]
    for name in placed:
        lab.api.apply(operand(name, cdi if name == "device-plugin" else (), runtimeClassName="nvidia"))

    def running():
        pods = lab.api.items(kinds.POD, "default", fieldSelector="spec.nodeName=jobs,status.phase=Running")
        return {pod["metadata"].get("labels", {}).get("app") for pod in pods}

    def run_job(name):
        lab.start_workload(name, {"nvidia.com/gpu": 1}, "jobs")
        wait_for(lambda: lab.workload_phase(name) != "Pending", f"{name} to start")
        assert lab.workload_phase(name) == "Running"
        lab.stop_workload(name)

    wait_for(lambda: running() == placed, "the operator's pods")
    apply_cluster(lab, [pool("jobs", workload="container")])
    settled(lab, "jobs", ready=1)
    assert (running(), lab.pods("device-plugin", "jobs")) == (kept, [])
    run_job("first")

    host = lab.nodes["jobs"].host
    lab.reboot("jobs")
    wait_for(lambda: node_status(lab, "jobs").get("bootId") == host.boot_id(), "the agent")
    wait_for(lambda: lab.nodes["jobs"].devices.allocatable().get("nvidia.com/gpu"), "the operator's plugin")
    settled(lab, "jobs", ready=1)
    wait_for(lambda: running() == kept, "the operator's pods")
    run_job("second")


def test_the_dra_pod_is_replaced_after_the_driver_container_has_restarted(lab):
    node = lab.add_node("claims", "hgx-h100", {"example.com/pool": "claims"}, nvidia_driver=False)
    fabric = {"mode": "shared-nvswitch", "driver": {"version": "595.91.07", "os": "ubuntu24.04"}}
    apply_cluster(lab, [pool("claims", fabricManager=fabric, devicePlugin={"enabled": False}, dra={"enabled": True})])
    settled(lab, "claims", ready=1)
    (before,), (driver,) = lab.pods("dra-driver", "claims"), lab.pods("driver", "claims")
    assert dra_process.prepare(node.host) is None

    driver.signal(signal.SIGKILL)
    wait_for(lambda: dra_process.prepare(node.host), "claims to fail")
    wait_for(lambda: dra_process.prepare(node.host) is None, "claims to be prepared again")
    settled(lab, "claims", ready=1)
    assert before not in lab.pods("dra-driver", "claims")
    assert lab.pods("driver", "claims") == [driver]
