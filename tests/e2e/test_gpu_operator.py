"""Taking a node over from the GPU Operator and handing it back, with real DaemonSets in the operator's place."""

import contextlib

import pytest
import yaml

from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import ApiError
from gpu_fabric.lab.processes import wait_for
from tests.e2e.stacks import apply_cluster, on_vfio, our_marks, pool, pool_status, settled

pytestmark = pytest.mark.lab

DEPLOY = "nvidia.com/gpu.deploy."
OPERANDS = {"by-policy": "vfio-manager", "by-cluster": "dra-driver"}
HOLD = {"metadata": {"finalizers": ["example.com/still-stopping"]}}


def operand(name):
    pod = {"nodeSelector": {DEPLOY + name: "true"}, "containers": [{"name": "main", "image": name}]}
    template = {"metadata": {"labels": {"app": name}}, "spec": pod}
    spec = {"selector": {"matchLabels": {"app": name}}, "template": template}
    return {
        "apiVersion": "apps/v1",
        "kind": "DaemonSet",
        "metadata": {"name": name, "namespace": "default"},
        "spec": spec,
    }


def operator_pods(lab):
    return [pod["metadata"]["name"] for pod in lab.api.items(kinds.POD, "default")]


def test_nothing_is_bound_until_the_operators_pods_have_gone_and_they_come_back_afterwards(lab, upstream):
    lab.api.apply(yaml.safe_load((upstream / "upstream-crds/gpu-operator/nvidia.com_gpuclusters.yaml").read_text()))

    def gpu_cluster():
        with contextlib.suppress(ApiError):
            obj = {"apiVersion": "nvidia.com/v1alpha1", "kind": "GPUCluster", "metadata": {"name": "gpu-cluster"}}
            return lab.api.create(obj | {"spec": {"draDriver": {}}})

    wait_for(gpu_cluster, "the GPUCluster")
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
