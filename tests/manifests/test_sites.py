"""Mirrors, another kubelet root, and the files for GitOps."""

import json
import re
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from gpu_fabric.cli.commands import root
from gpu_fabric.publish.kubelet.sockets import KubeletPaths
from gpu_fabric.spec import ClusterSpec, SpecError
from gpu_fabric.spec.images import mirrored
from tests.spec.declarations import DRA

MIRROR = "mirror.example.com:5000/gpus"
DRIVER = {"mode": "shared-nvswitch", "driver": {"version": "595.91.07", "os": "ubuntu24.04"}}
POOLS = {"a": DRA | {"fabricManager": DRIVER}, "b": {"workload": "container"}, "c": {"containerGpus": 1}}


def run(*arguments):
    return CliRunner().invoke(root, list(map(str, arguments)), catch_exceptions=False)


def cluster_file(folder, **keys):
    pools = [{"name": name, "nodeSelector": {"pool": name}, **own} for name, own in POOLS.items()]
    (folder / "cluster.yaml").write_text(json.dumps({"image": "gpu-fabric:0.1.0", "pools": pools, **keys}))
    return folder / "cluster.yaml"


@pytest.mark.parametrize("path", sorted(Path("stacks").glob("Pulumi.*.yaml")), ids=lambda path: path.name)
def test_images_lists_exactly_what_render_deploys(path):
    rendered = json.loads(run("render", path, "--json").stdout)["items"]
    workloads = json.dumps(
        [obj for obj in rendered if obj["kind"] != "CustomResourceDefinition" and "template" in str(obj)]
    )
    assert run("images", path).stdout.split() == sorted(set(re.findall(r'"image": "([^"]+)"', workloads)))


def test_with_a_mirror_nothing_that_is_deployed_names_another_registry(tmp_path):
    file = cluster_file(tmp_path, registryMirror=f"{MIRROR}/")
    assert run("images", file, "--sources").stdout.splitlines() == [
        f"gpu-fabric:0.1.0 {MIRROR}/gpu-fabric:0.1.0",
        f"nvcr.io/nvidia/dra-driver-nvidia-gpu:v0.5.0 {MIRROR}/nvidia/dra-driver-nvidia-gpu:v0.5.0",
        f"nvcr.io/nvidia/driver:595.91.07-ubuntu24.04 {MIRROR}/nvidia/driver:595.91.07-ubuntu24.04",
        f"nvcr.io/nvidia/k8s-device-plugin:v0.20.0 {MIRROR}/nvidia/k8s-device-plugin:v0.20.0",
    ]
    objects = json.loads(run("render", file, "--json").stdout)["items"]
    assert "nvcr.io" not in json.dumps([obj for obj in objects if obj["kind"] != "CustomResourceDefinition"])


@pytest.mark.parametrize("image", ["registry.example.com/a:1", "localhost/a", "host:5000/a@sha256:0"])
def test_an_image_that_is_named_in_full_stays(image):
    assert mirrored(image, MIRROR, is_default=False) == image
    assert mirrored("team/a:1", MIRROR, is_default=False) == f"{MIRROR}/team/a:1"


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("registryMirror", "https://a.io"),
        ("registryMirror", "gpus"),
        ("kubeletDir", "kubelet"),
        ("kubeletDir", "/a/../b"),
    ],
)
def test_a_wrong_mirror_or_folder_is_refused_with_an_example(key, value):
    with pytest.raises(SpecError, match=f"{key} = .*write it like"):
        ClusterSpec.parse({"image": "i", key: value})


def test_device_plugins_follow_the_kubelets_root_only_where_the_usual_folder_is_a_link(tmp_path):
    paths = KubeletPaths(tmp_path, "/snap/kubelet")
    assert paths.on_host(paths.registration) == "/var/lib/kubelet/device-plugins/kubelet.sock"
    assert paths.on_host(paths.pod_resources) == "/snap/kubelet/pod-resources/kubelet.sock"
    (tmp_path / "var/lib").mkdir(parents=True)
    (tmp_path / "var/lib/kubelet").symlink_to("/snap/kubelet")
    assert paths.on_host(paths.registration) == "/snap/kubelet/device-plugins/kubelet.sock"


def test_the_parts_hold_every_object_once_and_their_waves_keep_the_order(tmp_path):
    file = cluster_file(tmp_path, quotas=[{"namespace": "team", "gpus": {"a": 4}}])
    assert run("render", file, "--output-dir", tmp_path / "out").exit_code == 0
    texts = {path.parent.name: path.read_text() for path in tmp_path.glob("out/*/objects.yaml")}
    parts = {part: list(yaml.load_all(text, yaml.CSafeLoader)) for part, text in texts.items()}
    assert sum(map(len, parts.values())) == len(json.loads(run("render", file, "--json").stdout)["items"])

    def waves(part, *kinds):
        chosen = [obj for obj in parts[part] if obj["kind"] in kinds or not kinds]
        return {int(obj["metadata"]["annotations"]["argocd.argoproj.io/sync-wave"]) for obj in chosen}

    assert (
        max(waves("crds"))
        < min(waves("installation", "Deployment"))
        <= max(waves("installation"))
        < min(waves("pools"))
    )
    assert {"GpuPool", "DraDriver", "ResourceQuota"} <= {obj["kind"] for obj in parts["pools"]}


@pytest.mark.parametrize("arguments", [["images"], ["render", "--output-dir", "out"]])
def test_a_secret_is_not_passed_off_as_its_value(tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    Path("Pulumi.a.yaml").write_text("config:\n  gpu-fabric:image: {secure: abc}\n  gpu-fabric:pools: []\n")
    result = run(*arguments, "Pulumi.a.yaml")
    assert (result.exit_code, result.stdout, Path("out").exists()) == (1, "", False)
    assert "only Pulumi can read" in result.stderr


@pytest.mark.parametrize(("given", "status"), [("{secure: abc}", 1), ("secret", 0)])
def test_a_secret_is_found_in_a_list_and_the_word_is_none(tmp_path, given, status):
    keys = ("image: i", "pools: []", f"imagePullSecrets: [{given}]")
    (file := tmp_path / "Pulumi.a.yaml").write_text("config:" + "".join(f"\n  gpu-fabric:{key}" for key in keys))
    assert run("render", file, "--output-dir", tmp_path / "out").exit_code == status
