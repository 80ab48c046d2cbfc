import json
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from gpu_fabric.cli.node_image import node_image
from gpu_fabric.node_image import render
from gpu_fabric.spec import load_cluster
from tests.node_image.helpers import DRA, pool

STACKS = Path(__file__).parents[2] / "stacks"
POOLS = [
    pool("bottlerocket", {"version": None}, name="rocket"),
    pool("talos-1.14", name="talos", **DRA),
    {"name": "bare", "nodeSelector": {"a": "b"}},
]


@pytest.fixture
def run(tmp_path):
    def run(*arguments, pools=POOLS, stdin=None):
        path = tmp_path / "cluster.yaml"
        path.write_text(pools if isinstance(pools, str) else yaml.safe_dump({"image": "x", "pools": pools}))
        return CliRunner().invoke(node_image, [str(path), *arguments], input=stdin, catch_exceptions=False)

    return run


def test_standard_output_holds_only_the_user_data(run):
    done = run("--pool", "Rocket", "--user-data", "-", stdin="settings.motd = 'grüße'\r\n".encode("utf-16"))
    assert (done.exit_code, done.stdout) == (0, render(POOLS[0], {"settings": {"motd": "grüße"}}).text)
    assert "warning: nodeImage.version: is unset" in done.stderr


def test_asking_for_both_publishers_is_warned_of(run):
    done = run(pools=[pool("bottlerocket", workload="container", dra={"enabled": True})])
    assert done.stderr.startswith("warning: dra.enabled")


def test_the_schematic_and_json(run):
    image = render(POOLS[1])
    assert "--schematic" in run("--pool", "talos").stderr
    assert run("--pool", "talos", "--schematic").stdout == image.schematic_text
    assert json.loads(run("--json", pools=POOLS[1:]).stdout) == image.to_data()


def test_an_unquoted_version_in_a_file_is_read_as_typed(run):
    pools = "image: x\npools:\n- {name: a, nodeSelector: {a: b}, nodeImage: {os: openshift, version: 4.30}}"
    assert json.loads(run("--json", pools=pools).stdout)["taints"]
    assert not json.loads(run("--json", pools=pools.replace("4.30", "4.3")).stdout)["taints"]


@pytest.mark.parametrize(
    ("arguments", "pools", "expected"),
    [
        ([], POOLS, "give --pool with one of rocket, talos, bare"),
        (["--pool", "other"], POOLS, "has no pool other"),
        (["--pool", "bare"], POOLS, "nodeImage: is required"),
        (["--pool", "rocket", "--schematic"], POOLS, "only Talos"),
        (["--pool", "rocket", "--user-data", "no/such/file"], POOLS, "cannot be read"),
        (["--pool", "rocket", "--user-data", __file__], POOLS, "not valid TOML"),
        ([], [], "has no pools"),
        ([], [pool("bottlerocket", {"version": "1.62.0"})], "pools[0].nodeImage.version"),
    ],
)
def test_a_refusal_prints_no_user_data(run, arguments, pools, expected):
    done = run(*arguments, pools=pools)
    assert (done.exit_code, done.stdout) == (1, "")
    assert expected in done.stderr


@pytest.mark.parametrize("stack", ["al2023", "bottlerocket", "ci", "openshift", "talos", "ubuntu"])
def test_the_stack_files_render_without_a_warning(stack):
    path = STACKS / f"Pulumi.{stack}.yaml"
    for each in load_cluster(path).pools:
        done = CliRunner().invoke(node_image, [str(path), "--pool", each.name])
        assert (done.exit_code, done.stdout, render(each).warnings) == (0, render(each).text, [])


def test_advice_that_the_user_data_follows_is_not_printed(run):
    pools = [pool("talos-1.13", workload="container", fabricManager={})]
    theirs = "machine: {kernel: {modules: [{name: ib_umad}]}}"
    assert run(pools=pools).stderr.count("lacks ib_umad") == 1
    assert "ib_umad" not in run("--user-data", "-", pools=pools, stdin=theirs).stderr
