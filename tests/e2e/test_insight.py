"""`status`, `explain` and monitoring against one lab, with the real scheduler. The tests run in order."""

import json
import os
import re
import signal
import sys
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from gpu_fabric.cli.cordons import cordon
from gpu_fabric.cli.insight import explain, status
from gpu_fabric.kube import kinds
from gpu_fabric.lab import pulumi_cli
from gpu_fabric.lab.kubevirt import running_kubevirt
from gpu_fabric.lab.processes import wait_for
from gpu_fabric.manifests.guest import vm as vm_manifests
from gpu_fabric.spec.guest.vm import VirtualMachineSpec
from tests.e2e.stacks import CLUSTER_PROGRAM, pool
from tests.insight import prometheus
from tests.manifests.schemas import open_crd

pytestmark = pytest.mark.lab

MANUAL = (Path(__file__).parents[2] / "docs/how-to/debug.md").read_text()
SHARED = {"mode": "shared-nvswitch"}
POD_MONITOR = kinds.Kind("monitoring.coreos.com/v1", "PodMonitor", "podmonitors")
PROMETHEUS_RULE = kinds.Kind("monitoring.coreos.com/v1", "PrometheusRule", "prometheusrules")


@pytest.fixture(scope="module")
def kubevirt(lab):
    with running_kubevirt(lab.api):
        yield


@pytest.fixture(scope="module")
def stack(lab, stacks, kubevirt):
    for kind in (POD_MONITOR, PROMETHEUS_RULE):
        crd, group = open_crd(kind.name), kind.api_version.partition("/")[0]
        crd["metadata"]["name"], crd["spec"]["group"] = f"{kind.plural}.{group}", group
        lab.api.create(crd)
    lab.add_node("hgx-1", "hgx-h100", {"example.com/pool": "hgx"})
    lab.add_node("dra-1", "hgx-h100", {"example.com/pool": "dra"})
    lab.add_node("old-1", "hgx-h100", {"example.com/pool": "old"}, iommu=False)
    pools = [
        pool("hgx", fabricManager=SHARED),
        pool("dra", fabricManager=SHARED, devicePlugin={"enabled": False}, dra={"enabled": True}),
        pool("old", maxFailed=1),
    ]
    created = stacks.new("insight").declare(pools, monitoring={"alerts": True, "dashboard": True})
    created.pools = created.up().outputs["pools"].value
    return created


@pytest.fixture(scope="module")
def scraper(lab, stack):
    return prometheus.Prometheus(lab, lab.api.get(POD_MONITOR, "gpu-fabric", "gpu-fabric"))


@pytest.fixture(scope="module")
def viewer(lab, stack):
    """A kubeconfig with nothing but the role that the manual gives."""
    role = lab.api.create(yaml.safe_load(re.search(r"```yaml\n(apiVersion: rbac.*?)```", MANUAL, re.DOTALL)[1]))
    subjects = [{"kind": "ServiceAccount", "name": "viewer", "namespace": "default"}]
    reference = {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": role["metadata"]["name"]}
    binding = {"kind": "ClusterRoleBinding", "metadata": {"name": "viewer"}, "roleRef": reference, "subjects": subjects}
    lab.api.create(binding | {"apiVersion": role["apiVersion"]})
    kubeconfig = account(lab, "viewer")
    wait_for(lambda: invoke(status, kubeconfig).exit_code == 0, "the role to apply")
    return kubeconfig


def account(lab, name):
    lab.api.create({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": name, "namespace": "default"}})
    token = lab.api.post(kinds.SERVICE_ACCOUNT.path("default", name, "token"), {"spec": {}})["status"]["token"]
    return lab.plane.write_kubeconfig(lab.folder / f"{name}.kubeconfig", token)


def invoke(command, kubeconfig, *arguments):
    return CliRunner().invoke(command, [*arguments, f"--kubeconfig={kubeconfig}"], catch_exceptions=False)


def answer(command, kubeconfig, *arguments):
    result = invoke(command, kubeconfig, *arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def until(kubeconfig, reason, *subject, saying=""):
    def reached():
        found = answer(explain, kubeconfig, *subject)
        print(found)
        return found["reason"] == reason and saying in found["message"] and found

    return wait_for(reached, f"{subject} to be {reason}", 60)


def start_vm(lab, stack, name, pool_name, gpus, **keys):
    """Returns the name of its launcher pod."""
    spec = VirtualMachineSpec.parse(
        {"pool": stack.pools[pool_name], "image": "vm", "gpus": gpus, "namespace": "default", **keys}
    )
    for obj in vm_manifests.virtual_machine_objects(spec, name).values():
        lab.api.create(obj)
    selector = f"{vm_manifests.VM_LABEL}={name}"
    (pod,) = wait_for(lambda: lab.api.items(kinds.POD, labelSelector=selector), f"the pod of {name}")
    return pod["metadata"]["name"]


def test_an_empty_cluster_says_that_nothing_is_installed(lab):
    result = invoke(status, lab.plane.kubeconfig)
    assert (result.exit_code, result.stdout) == (1, "")
    assert "not installed in this cluster; run `pulumi up`" in result.stderr


def test_status_agrees_with_the_controller(lab, viewer):
    seen = answer(status, viewer)
    recorded = {each["metadata"]["name"]: each["status"] for each in lab.api.items(kinds.GPU_POOL)}
    for key in ("phase", "nodes", "errors", "warnings", "publisher"):
        assert {each["name"]: each[key] for each in seen["pools"]} == {
            name: each[key] for name, each in recorded.items()
        }
    reasons = {node["name"]: node["reason"] for node in seen["nodes"]}
    assert reasons == {"dra-1": "Ready", "hgx-1": "Ready", "old-1": "NoIommu"}
    assert [node["name"] for node in answer(status, viewer, "--pool", "HGX")["nodes"]] == ["hgx-1"]


def test_wrong_names_and_missing_rights_are_told(lab, viewer):
    for command, kubeconfig, arguments, told in (
        (status, viewer, ["--pool=hgz"], "there is no pool named hgz; did you mean hgx?"),
        (explain, viewer, ["hgx-2"], "did you mean hgx-1?"),
        (explain, viewer, ["vm", "nobody"], "namespace default was searched"),
        (status, viewer, ["--context=other"], "Context 'other' not found"),
        (status, account(lab, "stranger"), ["--watch"], "ask for the read-only role"),
    ):
        result = invoke(command, kubeconfig, *arguments)
        assert (result.exit_code, result.stdout) == (1, "")
        assert told in result.stderr


@pytest.mark.parametrize("pool_name", ["hgx", "dra"])
def test_holders_are_shown_and_a_vm_that_does_not_fit_names_them(lab, stack, viewer, pool_name):
    holder = "default/" + start_vm(lab, stack, f"{pool_name}-four", pool_name, 4)
    until(viewer, "Running", "vm", f"{pool_name}-four", saying="with 0000:")
    (node,) = answer(status, viewer, "--pool", pool_name)["nodes"]
    held = {device["address"] for device in node["devices"] if device["holder"] == holder}
    (pod,) = (each for each in lab.pods() if f"default/{each.name}" == holder)
    granted = set(pod.admission.addresses)
    for claim in lab.api.items(kinds.RESOURCE_CLAIM):  # the lab numbers a node's devices in the order of its GPUs
        results = claim["status"]["allocation"]["devices"]["results"]
        granted |= {pod.node.host.layout.gpus[int(each["device"][-1])].address for each in results}
    assert held == granted
    assert len(held) == 4

    waiting = start_vm(lab, stack, f"{pool_name}-eight", pool_name, 8)
    found = until(viewer, "GpusTaken", f"default/{pool_name}-eight", saying=holder)
    assert (found["kind"], found["node"]) == ("vm", node["name"])
    assert lab.workload_phase(waiting) == "Pending"


def test_the_partition_is_shown_with_its_holder(viewer):
    row = r"hgx-1 +default/virt-launcher-hgx-four-\w+ +\d+ +4 +0000:"
    assert wait_for(lambda: re.search(row, invoke(status, viewer).stdout), "the partition")


def test_each_fix_that_explain_gives_lets_the_scheduler_go_on(lab, stack, viewer):
    lab.api.patch(kinds.NODE, "hgx-1", {"spec": {"taints": [{"key": "team", "effect": "NoSchedule"}]}})
    waiting = start_vm(lab, stack, "picky", "hgx", 2, nodeSelector={"rack": "7"})
    until(viewer, "SelectorMismatch", "picky", saying="lacks rack=7")
    lab.label("hgx-1", {"rack": "7"})
    until(viewer, "Tainted", "picky", saying="team:NoSchedule")
    assert lab.workload_phase(waiting) == "Pending"
    lab.api.patch(kinds.NODE, "hgx-1", {"spec": {"taints": None}})
    until(viewer, "Running", "picky")


def test_kubevirt_permits_what_the_pools_offer_and_no_other_device(lab, viewer):
    domain = {"memory": {"guest": "1Gi"}, "devices": {"gpus": [{"name": "gpu0", "deviceName": "example.com/gpu"}]}}
    metadata = {"name": "stray", "namespace": "default"}
    lab.api.create(
        {
            "apiVersion": "kubevirt.io/v1",
            "kind": "VirtualMachineInstance",
            "metadata": metadata,
            "spec": {"domain": domain},
        }
    )
    until(viewer, "DeviceNotPermitted", "vm", "stray", saying="lacks example.com/gpu")
    wait_for(
        lambda: "is not permitted" in str(lab.api.get(kinds.VIRTUAL_MACHINE_INSTANCE, **metadata)), "KubeVirt's refusal"
    )


def test_other_pods_get_their_own_reason(lab, viewer):
    lab.start_workload("hungry", {"gpu-fabric.io/hgx-x1": 1, "gpu-fabric.io/hgx-slots": 1, "cpu": 9999})
    lab.start_workload("whole", {"gpu-fabric.io/hgx": 1})
    lab.start_workload("unlucky", {"gpu-fabric.io/old": 1})
    until(viewer, "Unschedulable", "pod/hungry", saying="Insufficient cpu")
    until(viewer, "NotOffered", "pod", "whole", saying="gpu-fabric.io/hgx-x1")
    assert until(viewer, "NoIommu", "unlucky", "-n", "default")["node"] == "old-1"


def test_a_cordon_needs_one_right_more_and_says_where_it_is_not_honoured(lab, viewer):
    def first_free(node):
        (seen,) = (each for each in answer(status, viewer)["nodes"] if each["name"] == node)
        return "--device-id=" + next(each["address"] for each in seen["devices"] if each["state"] == "free")

    ours, theirs = ("hgx-1", first_free("hgx-1")), ("dra-1", first_free("dra-1"))
    refused = invoke(cordon, viewer, *ours)
    assert (refused.exit_code, "right to patch nodes" in refused.stderr) == (1, True)
    role = lab.api.get(kinds.Kind("rbac.authorization.k8s.io/v1", "ClusterRole", "clusterroles"), "gpu-fabric-viewer")
    role["rules"].append(yaml.safe_load(re.search(r"`(\{apiGroups.*)`", MANUAL)[1]))
    lab.api.replace(role)
    wait_for(lambda: invoke(cordon, viewer, *ours).exit_code == 0, "the right to apply")
    ignored = invoke(cordon, viewer, *theirs)
    assert (ignored.exit_code, "NVIDIA's DRA driver knows nothing of it" in ignored.stderr) == (1, True)


def test_every_panel_and_rule_reads_what_the_pods_serve(lab, scraper):
    for title, query in prometheus.panel_queries().items():
        sooner = query.replace(":1m]", ":1s]")  # or a subquery would have no sample before the next full minute
        wait_for(lambda sooner=sooner: scraper.query(sooner), f"data in the panel {title}", 60)
    granted = prometheus.panel_queries(pool="hgx")["GPUs granted"]
    wait_for(lambda: scraper.query(granted) == [({}, 6)], "six granted GPUs")
    assert scraper.query(prometheus.panel_queries(pool="old")["Active partitions by size"]) == []

    (group,) = lab.api.get(PROMETHEUS_RULE, "gpu-fabric", "gpu-fabric")["spec"]["groups"]
    for rule in (each for each in group["rules"] if each["alert"] != "GpuFabricNvLinkLost"):  # see test_gpu_health.py
        selectors = re.findall(r"(\w+)\{(.*?)\}", rule["expr"])
        assert selectors
        for metric, matchers in selectors:
            job, *labels = matchers.split(",")
            present = ",".join([job, *(re.match(r"\w+", each)[0] + '!=""' for each in labels)])
            assert scraper.query(f"{metric}{{{present}}}"), rule["alert"]
    failed = {"pool": "old", "node": "old-1", "reason": "NoIommu"}
    holding = {rule["alert"]: found for rule in group["rules"] if (found := scraper.query(rule["expr"]))}
    assert sorted(labels["node"] for labels, _ in holding.pop("GpuFabricGpuCordonedLong")) == ["dra-1", "hgx-1"]
    assert sorted(labels["pool"] for labels, _ in holding.pop("GpuFabricNoRoomForFullSizeVm")) == ["dra", "hgx", "old"]
    assert holding == {"GpuFabricNodeFailed": [(failed, 1)]}
    agents = scraper.query("gpu_fabric_node_phase")
    assert sorted(labels["node"] for labels, _ in agents) == ["dra-1", "hgx-1", "old-1"]
    assert not any("exported_node" in labels for labels, _ in agents)


def test_a_new_dashboard_replaces_its_config_map_and_nothing_else(lab, stack):
    before = lab.api.get(kinds.CONFIG_MAP, "gpu-fabric-dashboard", "gpu-fabric")
    later_release = (
        "from gpu_fabric.manifests.monitoring import dashboard\ndashboard.model = lambda: {'title': 'new'}\n"
    )
    stack.write_program(later_release + CLUSTER_PROGRAM)
    changes = stack.up().summary.resource_changes
    assert {kind: count for kind, count in changes.items() if kind not in ("same", "read")} == {"replace": 1}
    after = lab.api.get(kinds.CONFIG_MAP, "gpu-fabric-dashboard", "gpu-fabric")
    assert json.loads(after["data"]["gpu-fabric.json"]) == {"title": "new"}
    assert after["metadata"]["uid"] != before["metadata"]["uid"]


def test_a_deleted_crd_is_named_and_its_fix_works(lab, stack, viewer):
    crds = kinds.Kind("apiextensions.k8s.io/v1", "CustomResourceDefinition", "customresourcedefinitions")
    lab.api.delete(crds, "gpunodes.gpu-fabric.io")
    wait_for(lambda: answer(status, viewer)["missingCrds"] == ["GpuNode"], "the CRD to go")
    assert "CrdMissing: the cluster has lost the CRD of GpuNode" in invoke(status, viewer).stdout
    assert "`pulumi up --refresh`" in invoke(explain, viewer, "hgx-1").stderr
    pulumi_cli.run(lab.plane, stack.folder, "up", "--refresh", "--yes", "--skip-preview")
    until(viewer, "Ready", "hgx-1", saying="is cordoned")


def test_watch_follows_changes_across_a_restart_of_the_api_server(lab, viewer):
    log = lab.folder / "watch.log"
    # A shell's background job, which this run may be, passes on an ignored SIGINT.
    start = "import signal, gpu_fabric.cli; signal.signal(2, signal.default_int_handler); gpu_fabric.cli.main()"
    command = [sys.executable, "-c", start, "status", "--watch", "--json", "--pool=hgx"]
    merged = os.pathsep.join([str(lab.folder / "absent"), str(viewer), str(lab.plane.kubeconfig)])
    watcher = lab.plane.processes.start(command, log, os.environ | {"KUBECONFIG": merged})

    def frames():
        return [json.loads(line) for line in log.read_text().splitlines(True) if line[:1] + line[-1:] == "{\n"]

    def await_held(count):
        wait_for(lambda: frames() and frames()[-1]["pools"][0]["gpusHeld"] == count, f"{count} held GPUs")

    await_held(6)
    lab.api.delete(kinds.VIRTUAL_MACHINE, "picky", "default")
    await_held(4)
    assert all(one != other for one, other in zip(frames(), frames()[1:], strict=False))
    lab.plane.kill_api_server()
    wait_for(lambda: "does not answer" in log.read_text(), "the loss to be told")
    lab.plane.start_api_server()
    lab.api.patch(kinds.GPU_POOL, "hgx", {"spec": {"workload": "kata"}})
    wait_for(lambda: frames()[-1]["pools"][0]["workload"] == "kata", "the change")
    watcher.send_signal(signal.SIGINT)
    assert watcher.wait(30) == 0
    assert "Traceback" not in log.read_text()
