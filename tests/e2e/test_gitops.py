"""The manual's kubectl commands, at a site with a mirror and a kubelet that has another root."""

import json
import os
import subprocess

import pytest

from gpu_fabric.kube import kinds
from gpu_fabric.lab import pulumi_cli
from gpu_fabric.lab.processes import wait_for
from gpu_fabric.manifests.claims import claim_spec
from tests.e2e import readme
from tests.e2e.stacks import on_vfio, our_marks, pool, settled
from tests.spec.declarations import DRA, OWN_DRA, SHARED

pytestmark = pytest.mark.lab

KUBELET_DIR = "/var/lib/k0s/kubelet"
POOLS = {"plugin": SHARED, "ours": OWN_DRA, "theirs": DRA}


def test_apply_and_delete_work_as_the_manual_says_and_give_every_gpu_back(lab):
    for name in POOLS:
        lab.add_node(name, "hgx-h100", {"example.com/pool": name}, kubelet_dir=KUBELET_DIR)
    before = {name: lab.nodes[name].host.drivers() for name in POOLS}
    cluster = {"image": "gpu-fabric:1", "registryMirror": "mirror.example.com/gpus", "kubeletDir": KUBELET_DIR}
    cluster["pools"] = [pool(name, **keys) for name, keys in POOLS.items()]
    (lab.folder / "cluster.yaml").write_text(json.dumps(cluster))
    apply, delete = readme.blocks("sh", (readme.ROOT / "docs/how-to/gitops.md").read_text())[:2]

    def run(script):
        environment = os.environ | pulumi_cli.environment(lab.plane)
        done = subprocess.run(["bash", "-ec", script], cwd=lab.folder, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    run(apply)
    for name in POOLS:
        settled(lab, name, ready=1)
    images = {pod["spec"]["containers"][0]["image"] for pod in lab.api.items(kinds.POD, "gpu-fabric")}
    assert {image.rpartition("/")[0].removesuffix("/nvidia") for image in images} == {"mirror.example.com/gpus"}

    lab.start_workload("plugin", {"gpu-fabric.io/plugin-x2": 2, "gpu-fabric.io/plugin-slots": 2})
    metadata, claim = {"name": "ours", "namespace": "default"}, claim_spec("ours.gpu-fabric.io", 1, partitioned=False)
    lab.api.create({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": metadata, "spec": claim})
    spec = {"containers": [{"name": "vm", "image": "vm", "resources": {"claims": [{"name": "gpus"}]}}]}
    spec["resourceClaims"] = [{"name": "gpus", "resourceClaimName": "ours"}]
    lab.api.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    for name, gpus in (("plugin", 2), ("ours", 1)):
        wait_for(lambda name=name: lab.workload_phase(name) == "Running", f"the pod on {name}")
        assert [len(pod.admission.addresses) for pod in lab.pods() if pod.name == name] == [gpus]
        assert lab.nodes[name].host.names("var/lib/kubelet") == ["device-plugins"]
        lab.stop_workload(name)

    run(delete)
    assert {name: lab.nodes[name].host.drivers() for name in POOLS} == before
    assert [on_vfio(lab, name) + our_marks(lab, name) for name in POOLS] == [[]] * len(POOLS)
    assert lab.api.get(kinds.NAMESPACE, "gpu-fabric") is None
