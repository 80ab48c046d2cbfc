import json
import re
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from gpu_fabric.agent.metrics import AgentMetrics
from gpu_fabric.api.gpu_node import GpuNodeStatus
from gpu_fabric.cli.commands import root
from gpu_fabric.controller.metrics import ControllerMetrics
from gpu_fabric.controller.planning.reconciler import Reconciliation
from gpu_fabric.manifests.monitoring import alerts, dashboard
from gpu_fabric.manifests.monitoring.objects import monitoring_objects
from gpu_fabric.spec.cluster import Installation
from tests.insight.prometheus import panel_queries, promtool

MANUAL = (Path(__file__).parents[2] / "docs/reference/metrics.md").read_text()
RULES = {rule["alert"]: rule for rule in alerts.rule_groups()["groups"][0]["rules"]}
CONTROLLER, AGENT = 'job="gpu-fabric-controller"', 'job="gpu-fabric-agent"'
STEADY = "1x500"


def objects(namespace="gpu-fabric", **monitoring):
    return monitoring_objects(Installation.parse({"image": "i", "namespace": namespace, "monitoring": monitoring}))


def node(state, reason, job=CONTROLLER):
    return f'gpu_fabric_pool_node_state{{{job},pool="a",node="n",state="{state}",reason="{reason}"}}'


def phase(name, job=CONTROLLER):
    return f'gpu_fabric_pool_phase{{{job},pool="a",phase="{name}"}}'


def writes(result):
    return f'gpu_fabric_controller_writes_total{{{CONTROLLER},kind="Node",result="{result}"}}'


def gpu(state, reason="", address="a"):
    labels = f'node="n",address="{address}",kind="gpu",state="{state}",reason="{reason}"'
    return f"gpu_fabric_node_gpu_state{{{AGENT},{labels}}}"


def nvlink_lost(holder="team/vm"):
    return f'gpu_fabric_node_nvlink_lost{{{AGENT},node="n",holder="{holder}"}}'


def leader(job=CONTROLLER):
    return f"gpu_fabric_controller_leader{{{job}}}"


# Series, one value a minute; then the alert, and the minute by which it fires but five before which it does not.
CASES = [
    ({leader(): "0x500", leader(AGENT): STEADY}, "ControllerDown", 11),
    ({leader(): "1 stale"}, "ControllerDown", 12),
    ({writes("failed"): "0+60x500", writes("ok"): "9x500"}, "ControllerWritesFailing", 17),
    ({f'up{{{AGENT},node="n"}}': "0x500"}, "AgentDown", 11),
    ({phase("Failed"): STEADY}, "PoolFailed", 6),
    ({phase("Deleting"): STEADY}, "PoolDeletionStuck", 61),
    ({node("failed", "NoIommu"): STEADY}, "NodeFailed", 6),
    ({node("progressing", "Draining"): "1x20 stale", node("progressing", "Converging"): "_x20 1x400"}, "NodeStuck", 46),
    ({node("waiting", "WorkloadsRunning"): STEADY}, "NodeWaiting", 361),
    ({gpu("faulty", "GpuUnreachable"): "_x10 1 stale", gpu("faulty", "GpuMissing"): "_x11 1x9"}, "GpuFaulty", 11),
    ({gpu("cordoned", "GpuCordoned"): "1x1500", leader(): "1x1500"}, "GpuCordonedLong", 1441),
    ({f'gpu_fabric_pool_free_full_size_vms{{{CONTROLLER},pool="a"}}': "1 0x99"}, "NoRoomForFullSizeVm", 17),
    ({nvlink_lost(): "_x10 1x9"}, "NvLinkLost", 11),
]
QUIET = {
    phase("Degraded"): STEADY,
    phase("Failed", AGENT): STEADY,
    node("failed", "Forged", AGENT): STEADY,
    node("ready", "Ready"): STEADY,
    node("progressing", "Queued"): STEADY,
    node("waiting", "Paused"): STEADY,
    gpu("free"): STEADY,
    gpu("held", address="b"): STEADY,
    gpu("cordoned", address="c"): STEADY,
    nvlink_lost(): "0x500",
    writes("failed"): "0+1x500",
    writes("ok"): "0+1x500",
    f'up{{{AGENT},node="n"}}': STEADY,
}


def test_nothing_is_made_unless_asked_for():
    assert objects() == {}
    assert [obj["kind"] for obj in objects(alerts=True).values()] == ["PodMonitor", "PrometheusRule"]
    assert [obj["kind"] for obj in objects(dashboard=True).values()] == ["ConfigMap"]


def test_settings_reach_the_metadata_and_never_the_data_of_the_config_map():
    labels = {"release": "stack", "grafana_dashboard": "true"}
    changed = objects("elsewhere", alerts=True, dashboard=True, labels=labels)
    for obj in changed.values():
        assert obj["metadata"]["namespace"] == "elsewhere"
        assert labels.items() <= obj["metadata"]["labels"].items()
    plain = objects(dashboard=True)["dashboard"]
    assert plain["metadata"]["labels"]["grafana_dashboard"] == "1"
    assert changed["dashboard"]["data"] == plain["data"]


def test_panels_fill_the_grid_without_overlap():
    places = [panel["gridPos"] for panel in dashboard.model()["panels"]]
    cells = [(p["x"] + x, p["y"] + y) for p in places for x in range(p["w"]) for y in range(p["h"])]
    assert sorted(cells) == [(x, y) for x in range(24) for y in range(len(cells) // 24)]


def test_promtool_accepts_the_rules_and_the_panels_queries(tmp_path):
    recorded = [{"record": f"panel:n{n}", "expr": query} for n, query in enumerate(panel_queries().values())]
    groups = [*objects(alerts=True)["alert-rules"]["spec"]["groups"], {"name": "panels", "rules": recorded}]
    (tmp_path / "rules.json").write_text(json.dumps({"groups": groups}))
    assert f"{len(RULES) + len(recorded)} rules found" in promtool(
        tmp_path, "check", "rules", "--lint-fatal", "rules.json"
    )


def test_each_alert_fires_on_its_trouble_in_time_and_on_nothing_else(tmp_path):
    def case(series, firing_by_minute):
        checks = [
            {
                "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                "eval_time": f"{minute}m",
                "exp_samples": [{"labels": f'{{alertname="GpuFabric{name}"}}', "value": 1} for name in firing],
            }
            for minute, firing in firing_by_minute.items()
        ]
        given = [{"series": name, "values": values} for name, values in ({leader(): STEADY} | series).items()]
        return {"interval": "1m", "input_series": given, "promql_expr_test": checks}

    assert {f"GpuFabric{name}" for _, name, _ in CASES} == RULES.keys()
    tests = [case(series, {minute - 5: [], minute: [name]}) for series, name, minute in CASES]
    (tmp_path / "rules.json").write_text(json.dumps(alerts.rule_groups()))
    (tmp_path / "test.json").write_text(
        json.dumps({"rule_files": ["rules.json"], "tests": [*tests, case(QUIET, {400: []})]})
    )
    assert "SUCCESS" in promtool(tmp_path, "test", "rules", "test.json")


def test_the_panels_count_and_name_the_gpus_that_are_out_of_service_in_the_chosen_pool(tmp_path):
    def check(title, pool, *samples):
        expected = [{"labels": labels, "value": value} for labels, value in samples]
        return {"expr": panel_queries(pool)[title], "eval_time": "1m", "exp_samples": expected}

    info = 'gpu_fabric_node_gpu_info{{{},node="n",address="{}",uuid="{}",serial="{}"}}'.format
    series = [node("ready", "Ready"), gpu("faulty", "GpuMissing"), gpu("cordoned", "GpuCordoned", "b"), nvlink_lost()]
    series += [gpu("free", address="c"), info(AGENT, "a", "GPU-1", "7"), info(AGENT, "b", "", "")]
    checks = [
        *(
            check(title, pool, ("{}", count))
            for title in ("Faulty GPUs", "Cordoned GPUs", "VMs that lost NVLink")
            for pool, count in (("a", 1), ("other", 0))
        ),
        check(
            "Devices out of service",
            "a",
            ('{node="n",address="a",state="faulty",reason="GpuMissing",uuid="GPU-1",serial="7"}', 1),
            ('{node="n",address="b",state="cordoned",reason="GpuCordoned"}', 1),
        ),
        check("GPUs by state", "a", *((f'{{state="{state}"}}', 1) for state in ("faulty", "cordoned", "free"))),
    ]
    given = [{"series": name, "values": "1x2"} for name in series]
    test = {"interval": "1m", "input_series": given, "promql_expr_test": checks}
    (tmp_path / "test.json").write_text(json.dumps({"tests": [test]}))
    assert "SUCCESS" in promtool(tmp_path, "test", "rules", "test.json")


def test_gpu_hours_count_once_where_two_leaders_overlap(tmp_path):
    held = 'gpu_fabric_pool_gpus_held{{{},pool="{}",tenant="{}",instance="{}"}}'.format
    series = {
        held(CONTROLLER, "hgx", "a", "old"): "stale 4x69 stale",
        held(CONTROLLER, "hgx", "a", "new"): "_x60 4x60",
        held(CONTROLLER, "desk", "a", "new"): "_x61 1x59",
        held(CONTROLLER, "hgx", "b", "old"): "stale 2x29 stale",
        held(AGENT, "hgx", "b", "forged"): "8x120",
    }
    expected = [{"labels": '{tenant="a"}', "value": 9}, {"labels": '{tenant="b"}', "value": 1}]
    test = {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [{"expr": dashboard.gpu_hours("30d"), "eval_time": "2h", "exp_samples": expected}],
    }
    (tmp_path / "test.json").write_text(json.dumps({"tests": [test]}))
    assert "SUCCESS" in promtool(tmp_path, "test", "rules", "test.json")


def test_the_command_prints_files_for_use_without_an_operator(tmp_path):
    def printed(what):
        return CliRunner().invoke(root, ["monitoring", what, "-n", "gpus"], catch_exceptions=False).stdout

    (tmp_path / "rules.yaml").write_text(printed("rules"))
    assert f"SUCCESS: {len(RULES)} rules" in promtool(tmp_path, "check", "rules", "rules.yaml")
    assert json.loads(printed("dashboard")) == dashboard.model()
    # Debian's Prometheus has no Kubernetes discovery.
    config = yaml.safe_load(printed("scrape-config"))
    found = [job.pop("kubernetes_sd_configs") for job in config["scrape_configs"]]
    assert {name for (each,) in found for name in each["namespaces"]["names"]} == {"gpus"}
    (tmp_path / "prometheus.yaml").write_text(json.dumps(config))
    assert "SUCCESS" in promtool(tmp_path, "check", "config", "prometheus.yaml")


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_an_alert_is_in_the_manual_and_its_text_uses_only_labels_that_it_has(rule):
    assert f"| `{rule['alert']}` | {rule['labels']['severity']} | {rule['for']} |" in MANUAL
    kept = re.findall(r"\w+", "".join(re.findall(r"by \((.*?)\)", rule["expr"])[:1]))
    assert set(re.findall(r"\$labels\.(\w+)", str(rule["annotations"]))) <= set(kept)


def test_the_manual_lists_exactly_the_metrics():
    status = GpuNodeStatus.model_construct(phase="Ready", reason="Published")
    registries = (ControllerMetrics(Reconciliation).registry, AgentMetrics("n", lambda: status).registry)
    served = {each.name + "_total" * (each.type == "counter") for registry in registries for each in registry.collect()}
    assert {name for name in served if name.startswith("gpu_")} == set(re.findall(r"\| `(gpu_fabric_\w+)` \|", MANUAL))


def test_a_standby_controller_reports_no_pool():
    samples = [s for each in ControllerMetrics(lambda: None).collect() for s in each.samples]
    assert [(each.name, each.value) for each in samples] == [("gpu_fabric_controller_leader", 0)]
