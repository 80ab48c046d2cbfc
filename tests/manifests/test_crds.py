"""`kubectl apply` is checked as strictly as Python."""

import contextlib
import subprocess

import pytest

from gpu_fabric.api.gpu_pool import DraDriverSpec, FabricManagerPolicySpec, GpuPoolSpec
from gpu_fabric.kube.api import ApiError
from gpu_fabric.kube.kinds import kind_of
from gpu_fabric.lab import programs
from gpu_fabric.lab.processes import wait_for
from gpu_fabric.manifests.cluster import render
from gpu_fabric.manifests.installation import crds
from gpu_fabric.spec import ClusterSpec, SpecError, load_cluster, names
from tests.manifests.test_render import STACK_FILES

pytestmark = pytest.mark.lab

MODELS = {"GpuPool": GpuPoolSpec, "FabricManagerPolicy": FabricManagerPolicySpec, "DraDriver": DraDriverSpec}
CASES = [
    ("GpuPool", {}, True),
    ("GpuPool", {"devices": {"ids": ["10DE:2330"]}, "devicePlugin": {"partitions": [4, 2, 1, 1]}}, True),
    ("GpuPool", {"devices": {"addresses": ["3B:00.0"]}, "nodeImage": {"os": "ubuntu"}}, True),
    ("GpuPool", {"workloud": "kata"}, False),
    ("GpuPool", {"workload": "vm"}, False),
    ("GpuPool", {"nodeSelector": {}}, False),
    ("GpuPool", {"nodeSelector": {"a b": "c"}}, False),
    ("GpuPool", {"nodeSelector": {"a": "b c"}}, False),
    ("GpuPool", {"nodeSelector": {"gpu-fabric.io/pool": "c"}}, False),
    ("GpuPool", {"devices": {"ids": ["2330"]}}, False),
    ("GpuPool", {"devices": {"ids": ["8086:2330"]}}, False),
    ("GpuPool", {"devices": {"ids": []}}, False),
    ("GpuPool", {"devices": {"addresses": ["3b:00"]}}, False),
    ("GpuPool", {"devices": {"ids": ["10de:2330"], "addresses": ["3b:00.0"]}}, False),
    ("GpuPool", {"maxUnavailable": 0}, False),
    ("GpuPool", {"maxFailed": -1}, False),
    ("GpuPool", {"devicePlugin": {"partitions": [8, 1]}}, False),
    ("GpuPool", {"devicePlugin": {"resourceName": "gpu"}}, False),
    ("GpuPool", {"nodeImage": {"os": "plan9"}}, False),
    ("FabricManagerPolicy", {"mode": "shared-nvswitch", "driver": {"version": "595.91.07", "os": "ubuntu24.04"}}, True),
    ("FabricManagerPolicy", {"driver": {"version": "595.91.07"}}, False),
    ("FabricManagerPolicy", {"driver": {"image": "a.io/d:1", "proxy": "http://[::1]:80", "noProxy": [".svc"]}}, True),
    ("FabricManagerPolicy", {"driver": {"image": "a.io/d:1", "proxy": "http://me:password@proxy"}}, False),
    ("FabricManagerPolicy", {"driver": {"repoConfigMap": "mirror"}}, False),
    ("FabricManagerPolicy", {"extraConfig": {"FABRIC_MODE": "1"}}, False),
    ("FabricManagerPolicy", {"pool": "No Pool"}, False),
    ("DraDriver", {"enabled": True}, True),
    ("DraDriver", {"version": "latest"}, False),
]


def wanted(kind, spec, name="checked"):
    spec = ({"nodeSelector": {"a": "b"}} if kind == "GpuPool" else {"pool": "a"}) | spec
    return {"apiVersion": names.API_VERSION, "kind": kind, "metadata": {"name": name}, "spec": spec}


def accepts(api, obj):
    try:
        return bool(api.create(obj, dry_run=True))
    except ApiError as error:
        if error.code not in (400, 404, 422):
            raise
        return False


@pytest.fixture(scope="module")
def api(control_plane):
    for definition in crds.definitions().values():
        control_plane.api.apply(definition)
    wait_for(lambda: all(accepts(control_plane.api, wanted(kind, {})) for kind in MODELS), "the CRDs")
    return control_plane.api


@pytest.mark.parametrize(("kind", "spec", "valid"), CASES, ids=str)
def test_python_and_the_api_server_agree(api, kind, spec, valid):
    obj, parsed = wanted(kind, spec), None
    with contextlib.suppress(SpecError):
        parsed = MODELS[kind].parse(obj["spec"])
    assert (parsed is not None, accepts(api, obj)) == (valid, valid)


@pytest.mark.parametrize("name", ["a.b", "a" * 41])
def test_a_pools_name_is_checked(api, name):
    assert not accepts(api, wanted("GpuPool", {}, name))


@pytest.mark.parametrize("path", STACK_FILES, ids=lambda path: path.name)
def test_the_api_server_accepts_every_object_of_every_stack_file(api, path):
    objects = render(load_cluster(path))
    api.apply(next(obj for obj in objects if obj["kind"] == "Namespace"))  # even a dry run needs it
    assert [obj["kind"] for obj in objects] == [api.apply(obj, dry_run=True)["kind"] for obj in objects]


def test_kubectl_shows_the_printer_columns(api, control_plane):
    pool = api.create(wanted("GpuPool", {}, "columns"))
    counts = {"total": 3, "ready": 2, "progressing": 1, "waiting": 0, "failed": 0}
    status = {"observedGeneration": 1, "progress": "x", "phase": "Progressing", "nodes": counts, "gpus": 16}
    api.replace(pool | {"status": status | {"publisher": "dra"}}, "status")
    kubectl = [
        programs.program("kubectl"),
        f"--kubeconfig={control_plane.kubeconfig}",
        f"--cache-dir={control_plane.folder}",
    ]
    shown = subprocess.run([*kubectl, "get", "gpupool", "columns"], capture_output=True, text=True, check=True).stdout
    subprocess.run([*kubectl, "delete", "gpupool", "columns"], capture_output=True, check=True)
    header, row = (line.split()[:-1] for line in shown.splitlines())
    assert dict(zip(header, row, strict=True)) == {
        "NAME": "columns", "PHASE": "Progressing", "READY": "2", "NODES": "3", "GPUS": "16", "PUBLISHER": "dra",
    }  # fmt: skip


def test_an_update_can_take_every_optional_key_away_again(api):
    policy = {"driver": {"version": "595.91.07", "os": "ubuntu24.04"}, "failureModes": {"nvswitch": "disable-switch"}}
    full = {
        "fabricManager": policy | {"extraConfig": {"A": "1"}},
        "dra": {"featureGates": {"TimeSlicingSettings": True}},
    }
    for keys in (full, {"fabricManager": {}, "dra": {}}):
        pool = {"name": "shrinking", "nodeSelector": {"a": "b"}, "nodeImage": {"os": "ubuntu"}} | keys
        objects = render(ClusterSpec.parse({"image": "i", "pools": [pool]}))
        wanted_objects = [obj for obj in objects if obj["apiVersion"] == names.API_VERSION]
        assert [api.apply(obj)["spec"] for obj in wanted_objects] == [obj["spec"] for obj in wanted_objects]
    for obj in wanted_objects:
        api.delete(kind_of(obj), "shrinking")
