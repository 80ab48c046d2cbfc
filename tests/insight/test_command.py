import dataclasses
import json
import re
import time
import types
from pathlib import Path

import click
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from gpu_fabric.cli import cluster_access, insight
from gpu_fabric.controller.snapshot import Snapshot
from gpu_fabric.controller.sources import snapshot_sources
from gpu_fabric.insight.presenting import as_data, explanation_text, inert, status_text
from gpu_fabric.insight.reading import Reader
from gpu_fabric.kube import config, kinds
from gpu_fabric.kube.api import ApiError
from gpu_fabric.lab.processes import free_ports
from tests.clock import SkippingClock
from tests.insight.scenes import GPU, SHARED, Scene, pod

HOSTILE = "\x1b]0;title\x07\x1b[2J\x9b31m\r\nerror: forged\u202e\x7f[bold red]x[/]"


def test_the_manual_shows_what_the_commands_print():
    scene = Scene("hgx-1", "hgx-2").declare(SHARED | {"name": "hgx"}).settle()
    four = {"gpu-fabric.io/hgx-x4": 4, "gpu-fabric.io/hgx-slots": 4}
    scene.held = {
        "hgx-1": {"train": (four, range(4)), "tune": (four, range(4, 8))},
        "hgx-2": {"serve": (four, range(4))},
    }
    scene.allocatable = four
    scene.objects["Node"]["hgx-2"]["metadata"]["annotations"]["cordon.v1.gpu-fabric.io/80-00.0"] = "Xid 94, ticket 7"
    scene.settle()
    manual = (Path(__file__).parents[2] / "docs/how-to/debug.md").read_text()
    assert f"$ gpu-fabric status\n{click.unstyle(status_text(scene.overview()))}\n```" in manual
    assert f"team/big\n{click.unstyle(explanation_text('vm team/big', scene.explain(pod(four))))}\n```" in manual


def test_nothing_that_a_node_writes_reaches_the_terminal_raw():
    scene = Scene("n1").declare({}).settle()
    keys = ("address", "id", "driver", "holder", "reason", "message", "since", "uuid", "serial")
    device = dict.fromkeys(keys, HOSTILE) | {"kind": "gpu", "selected": True, "state": "faulty"}
    scene.objects["Node"]["n1"]["metadata"]["annotations"]["cordon.v1.gpu-fabric.io/0000-10-00.0"] = HOSTILE
    scene.objects["GpuNode"]["n1"]["status"] |= {
        "phase": "Failed",
        "reason": HOSTILE,
        "message": HOSTILE,
        "warnings": [HOSTILE],
        "workloads": [HOSTILE],
        "offered": {HOSTILE: 1},
        "devices": [device, device | {"kind": HOSTILE}],
        "conditions": [{"type": HOSTILE, "status": "False", "reason": HOSTILE}],
        "fabric": {"partitions": [{"id": 1, "addresses": [HOSTILE], "active": True}, {"id": 2}]},
    }
    explained = [scene.node("n1"), scene.pool(), scene.explain(pod({GPU: 1}))]
    for text in (status_text(scene.overview(), devices=True), *(explanation_text("it", each) for each in explained)):
        without_our_colours = re.sub(r"\x1b\[(0|1|3\d)m", "", text)
        assert all(line.isprintable() for line in without_our_colours.split("\n"))
        assert r"\x1b[2J\x9b31m error: forged\u202e\x7f[bold red]x[/]" in text
    as_json = json.dumps(as_data(scene.overview()))
    assert as_json.isprintable()
    assert json.loads(as_json)["nodes"][0]["message"] == HOSTILE


@given(st.text(st.characters()))
def test_inert_text_is_printable_and_stays_so(text):
    assert inert(text).isprintable()
    assert inert(inert(text)) == inert(text)


def test_everything_that_the_controller_evaluates_has_a_source():
    watched = {each.name for each in dataclasses.fields(Snapshot) if each.default_factory is dict}
    assert snapshot_sources("namespace").keys() == watched


def test_json_keeps_its_keys():
    scene = Scene("n1").declare(SHARED).settle()
    seen = as_data(scene.overview())
    (node,), (pool,) = seen["nodes"], seen["pools"]
    assert [
        " ".join(each) for each in (seen, pool, node, node["devices"][0], node["partitions"][0], as_data(scene.pool()))
    ] == [
        "formatVersion controllerRuns missingCrds pools nodes",
        "name phase progress workload fabricMode publisher nodes gpus gpusHeld gpusFaulty gpusCordoned free errors "
        "warnings",
        "name pools state reason message stale devices partitions offered workloads warnings cordons retired "
        "containerGpus unschedulable free driverVersion",
        "address id kind driver iommuGroup numaNode selected holder state reason message since uuid serial",
        "id addresses active holders",
        "formatVersion state reason message node steps warnings devices",
    ]
    assert node["offered"] == {GPU: 8}


@pytest.mark.parametrize(
    ("words", "understood"),
    [
        ("N1", (["node", "pool", "vm", "pod"], None, "n1")),
        ("node", (["node", "pool", "vm", "pod"], None, "node")),
        ("Nodes n1.example.com", (["node"], None, "n1.example.com")),
        ("virtualmachine.kubevirt.io/big", (["vm"], None, "big")),
        ("pod team/big", (["pod"], "team", "big")),
        ("team/big", (["vm", "pod"], "team", "big")),
    ],
)
def test_a_subject_can_be_written_as_for_kubectl(words, understood):
    assert insight._subject(tuple(words.split())) == understood


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["team", "big"],
        ["node", "a/b"],
        ["pod", "../secrets"],
        ["a?watch=1"],
        ["x" * 100_000],
        [HOSTILE],
        ["a/b", "-n", "c"],
    ],
    ids=lambda arguments: inert(" ".join(arguments))[:20],
)
def test_wrong_usage_is_refused_before_any_request(arguments, monkeypatch):
    monkeypatch.setattr(cluster_access, "Api", None)
    result = CliRunner().invoke(insight.explain, arguments, catch_exceptions=False)
    assert result.exit_code == 2
    assert len(result.stderr) < 500


@pytest.mark.parametrize(
    ("arguments", "heading"),
    [(["a"], "pool a: "), (["a", "-n", "team"], "pod team/a: "), (["n1", "-n", "x"], "pod x/n1: ")],
)
def test_a_namespace_means_a_vm_or_pod_even_if_a_pool_or_node_has_that_name(arguments, heading, monkeypatch):
    reader = types.SimpleNamespace(read=Scene("n1").declare({}).settle().cluster)
    api = types.SimpleNamespace(
        namespace="default",
        get=lambda kind, *_: pod({GPU: 9}) if kind == kinds.POD else None,
        items=lambda *_, **__: [],
        pages=lambda *_, **__: [],
    )
    monkeypatch.setattr(cluster_access, "Api", lambda *_, **__: api)
    monkeypatch.setattr(insight, "Reader", lambda api: reader)
    assert CliRunner().invoke(insight.explain, arguments, catch_exceptions=False).stdout.startswith(heading)


class Expiring:
    """An empty cluster that, once it is watched, answers everything with `code`. Ctrl-C comes after `probes` probes."""

    def __init__(self, code, probes):
        self.code, self.expired, self.probes = code, False, probes

    def items(self, kind, **selectors):
        return [{"metadata": {"name": "gpu-fabric"}}] if kind == kinds.NAMESPACE else []

    def pages(self, kind, namespace="", **selectors):
        if "limit" in selectors:
            time.sleep(0.001)  # the reader's own sleeps are skipped, and the informers need their turn
            self.probes -= self.expired
        if self.probes < 0 and "limit" in selectors:
            raise KeyboardInterrupt
        if self.expired:
            raise ApiError(self.code, "turned away")
        yield {"metadata": {"resourceVersion": "1"}, "items": []}

    def watch(self, *_, **__):
        self.expired = True
        time.sleep(0.01)
        raise ApiError(self.code, "turned away")


@pytest.mark.parametrize(
    ("code", "probes", "ending"),
    [
        (401, 20, (1, "Error: turned away; log in to the cluster again")),
        (403, 20, (1, "Error: turned away; ask for the read-only role in docs/how-to/debug.md")),
        (403, 5, (0, insight._LOST)),
        (0, 20, (0, insight._LOST)),
    ],
)
def test_a_watch_ends_on_a_lasting_refusal_and_on_nothing_else(code, probes, ending, monkeypatch):
    monkeypatch.setattr(insight, "Reader", lambda api: Reader(api, SkippingClock()))
    monkeypatch.setattr(cluster_access, "Api", lambda *_, **__: Expiring(code, probes))
    result = CliRunner().invoke(insight.status, ["--watch"], catch_exceptions=False)
    assert (result.exit_code, result.stderr.splitlines()[-1]) == ending


def kubeconfig(server, **more):
    return {
        "current-context": "one",
        "contexts": [{"name": "one", "context": {"cluster": "one", "user": "one", "namespace": "team"}}],
        "clusters": [{"name": "one", "cluster": {"server": server, **more}}],
        "users": [{"name": "one", "user": {"token": "t"}}],
    }


@pytest.mark.parametrize("content", [b"", b"\xff\x00{", b"- a\n", b"clusters: 3\n", b"a: [\n"])
def test_a_broken_kubeconfig_is_told_in_one_line(tmp_path, content):
    (tmp_path / "config").write_bytes(content)
    result = CliRunner().invoke(insight.status, ["--kubeconfig", str(tmp_path / "config")], catch_exceptions=False)
    assert result.exit_code == 1
    assert re.fullmatch("Error: no usable Kubernetes configuration .*--kubeconfig.*\n", result.stderr)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_cluster_that_is_down_is_named(tmp_path, encoding):
    server = f"https://127.0.0.1:{free_ports(1)[0]}"
    (tmp_path / "config").write_text(json.dumps(kubeconfig(server), indent=1), encoding, newline="\r\n")
    result = CliRunner().invoke(insight.status, env={"KUBECONFIG": str(tmp_path / "config")}, catch_exceptions=False)
    assert (result.exit_code, result.stdout) == (1, "")
    assert f"no answer from the API server at {server}" in result.stderr


def test_kubeconfig_files_merge_as_for_kubectl(tmp_path, monkeypatch):
    (tmp_path / "other").mkdir()
    first, second = tmp_path / "first", tmp_path / "other/second"
    first.write_text(json.dumps({"users": [{"name": "one", "user": {"token": "first"}}]}))
    second.write_text(json.dumps(kubeconfig("https://127.0.0.1:1", **{"certificate-authority": "ca.crt"})))
    monkeypatch.setenv("KUBECONFIG", f"{tmp_path}/absent:{first}::{second}")
    found = config.load(None, "").parsed
    assert (found.user.token, found.namespace) == ("first", "team")
    assert found.cluster.certificate_auth == str(tmp_path / "other/ca.crt")
    assert config.load(second, "").parsed.user.token == "t"
