import json

import pytest
import yaml
from click.testing import CliRunner

from gpu_fabric.api.views.node import NodeView
from gpu_fabric.cli.commands import root
from gpu_fabric.lab.hardware import MACHINES, SimulatedHost
from gpu_fabric.site import hardware
from gpu_fabric.site.bundle import _CREDENTIALS, _scrubbed
from gpu_fabric.site.cluster_file import cluster_file
from gpu_fabric.spec import ClusterSpec

NFD = "feature.node.kubernetes.io/pci-"
TYPE = "node.kubernetes.io/instance-type"
H100 = {"nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3", "nvidia.com/gpu.count": "8", f"{NFD}10de.present": "true"}


def run(*arguments):
    return CliRunner().invoke(root, list(map(str, arguments)), catch_exceptions=False)


def pools_of(text):
    return {pool.name: pool for pool in ClusterSpec.parse(yaml.safe_load(text)).pools}


@pytest.fixture(scope="module")
def inventories(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inventories")
    for machine in MACHINES:
        host = SimulatedHost.create(folder / machine, machine)
        (folder / f"{machine}.json").write_text(run("inventory", "--json", "--host-root", host.root).stdout)
    return folder


def test_every_machine_gets_a_valid_pool_that_suits_its_board(inventories):
    text = run(
        "discover", *(word for path in sorted(inventories.glob("*.json")) for word in ("--inventory", path))
    ).stdout
    pools = pools_of(text)
    assert (pools["h100-x8"].fabric_manager.mode, pools["h100-x8"].devices.ids) == ("shared-nvswitch", ("10de:2330",))
    assert (pools["a100-x8"].whole_board, pools["a100-x8"].fabric_manager) == (True, None)
    assert "# kubectl label node hgx-h100-shared-groups hgx-h100 gpu-fabric.io/hardware=h100-x8" in text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_inventory_that_windows_saved_gives_the_same_file(inventories, tmp_path, encoding):
    clean, saved = inventories / "hgx-b200.json", tmp_path / "hgx-b200.json"
    saved.write_text(clean.read_text(), encoding=encoding, newline="\r\n")
    assert run("discover", "--inventory", saved).stdout == run("discover", "--inventory", clean).stdout


@pytest.mark.parametrize("content", ["", "[]", '{"cards": 3}', "[" * 100_000, " " * 2**21, None])
def test_a_file_that_is_no_inventory_is_refused_with_the_fix(tmp_path, content):
    if content is not None:
        (tmp_path / "node.json").write_text(content)
    result = run("discover", "--inventory", tmp_path / "node.json")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "save the output of `gpu-fabric inventory --json`" in result.stderr


def from_labels(**nodes):
    views = {name: NodeView.of({"metadata": {"name": name, "labels": labels}}) for name, labels in nodes.items()}
    machines = hardware.of_cluster(views, {})
    return cluster_file(machines, [nodes[name] for name in nodes.keys() - {each.name for each in machines}], "image:1")


def test_labels_tell_the_kinds_apart_and_only_one_that_lasts_selects_them():
    pools = pools_of(
        from_labels(
            a=H100 | {TYPE: "p5.48xlarge"},
            b=H100 | {TYPE: "p5.48xlarge"},
            c={f"{NFD}0302_10de_27b8.present": "true", TYPE: "metal"},
            d={f"{NFD}0300_10de.present": "true"},
            cpu={f"{NFD}0300_1a03.present": "true", TYPE: "metal"},
        )
    )
    assert {name: pool.node_selector for name, pool in pools.items()} == {
        "h100-80gb-hbm3-x8": {TYPE: "p5.48xlarge"},
        "l4": {"gpu-fabric.io/hardware": "l4"},
        "gpus": {"gpu-fabric.io/hardware": "gpus"},
    }
    assert [bool(pool.fabric_manager) for pool in pools.values()] == [True, False, False]


def test_a_nodes_name_stays_a_comment():
    machine = hardware.Machine("x\nimage: evil\r\u2028pools: []", hardware.Hardware(product="a: b\n#"), "labels", {})
    found = yaml.safe_load(cluster_file([machine], [], "image:1"))
    assert (found["image"], [pool["name"] for pool in found["pools"]]) == ("image:1", ["a-b"])


def test_a_bundle_loses_what_may_be_secret_and_keeps_what_is_ours():
    env = [{"name": "https_proxy", "value": "hush"}, {"name": "NVFM_CONFIG_FABRIC_MODE", "value": "1"}]
    annotations = {"kubectl.kubernetes.io/last-applied-configuration": "hush", "gpu-fabric.io/revision": "kept"}
    injected = {"args": ["--token=hush"], "env": [{"name": "NVIDIA_LICENSE_TOKEN", "value": "hush"}]}
    spec = {"containers": [{"env": env}, injected]}
    pod = {"metadata": {"annotations": annotations, "managedFields": ["hush"]}, "spec": spec}
    text = json.dumps(_scrubbed([pod]))
    assert ("hush" in text, "kept" in text, '"value": "1"' in text) == (False, True, True)
    assert (
        _CREDENTIALS.sub("", "via http://me:hush@proxy:3128/a@b, Bearer hush.x") == "via http://proxy:3128/a@b, Bearer "
    )
