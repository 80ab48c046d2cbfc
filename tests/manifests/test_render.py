import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from gpu_fabric.cli.render import render as render_command
from gpu_fabric.manifests.cluster import render
from gpu_fabric.spec import ClusterSpec, load_cluster

STACK_FILES = sorted(Path("stacks").glob("Pulumi.*.yaml"))


def by_name(**arguments):
    return {(o["kind"], o["metadata"]["name"]): o for o in render(ClusterSpec.parse({"image": "image:1"} | arguments))}


@pytest.mark.parametrize("path", STACK_FILES, ids=lambda path: path.name)
def test_every_stack_file_renders_objects_with_names_of_their_own(path):
    objects = render(load_cluster(path))
    identities = [(o["kind"], o["metadata"].get("namespace"), o["metadata"]["name"]) for o in objects]
    assert len(set(identities)) == len(identities)
    assert identities[-1][0] == "GpuPool"


def test_yaml_and_json_hold_the_same_objects_and_warnings_stay_out_of_them(tmp_path):
    file = tmp_path / "cluster.yaml"
    file.write_text(
        "image: i\npools:\n- {name: a, nodeSelector: &s {id: 1e30, at: y}}\n- {name: b, nodeSelector: *s}\n"
    )
    as_yaml, as_json = (CliRunner().invoke(render_command, [str(file), *flags]) for flags in ([], ["--json"]))
    assert list(yaml.safe_load_all(as_yaml.stdout)) == json.loads(as_json.stdout)["items"]
    assert "id: '1e30'" in as_yaml.stdout  # a number to Go's YAML, though not to Python's
    assert as_yaml.stderr.startswith("warning: pools[1].nodeSelector")


def test_a_bad_file_exits_1_and_prints_no_objects(tmp_path):
    (tmp_path / "empty.yaml").touch()
    result = CliRunner().invoke(render_command, [str(tmp_path / "empty.yaml")])
    assert (result.exit_code, result.stdout) == (1, "")
    assert "the file is empty" in result.stderr


def test_pods_get_pull_secrets_probes_and_requests():
    objects = by_name(imagePullSecrets=["mirror"], controller={"toleratedTaints": ["dedicated"]})
    for key in (("DaemonSet", "gpu-fabric-agent"), ("Deployment", "gpu-fabric-controller")):
        pod = objects[key]["spec"]["template"]["spec"]
        assert pod["imagePullSecrets"] == [{"name": "mirror"}]
        assert {"livenessProbe", "readinessProbe", "resources"} <= pod["containers"][0].keys()
    assert {"key": "dedicated", "operator": "Exists"} in pod["tolerations"]
    assert pod["securityContext"]["runAsNonRoot"]
    assert (
        objects["Namespace", "gpu-fabric"]["metadata"]["labels"]["pod-security.kubernetes.io/enforce"] == "privileged"
    )


def test_no_role_has_a_wildcard_or_reads_secrets_and_an_unmanaged_kubevirt_is_out_of_reach():
    rules = [rule for obj in by_name(kubevirt={"manage": False}).values() for rule in obj.get("rules", ())]
    granted = {item for rule in rules for key in ("apiGroups", "resources", "verbs") for item in rule[key]}
    assert "gpunodes" in granted
    assert granted.isdisjoint({"*", "secrets", "kubevirts", "escalate", "bind", "impersonate"})


def test_the_agent_and_the_controller_import_no_pulumi_and_nothing_of_the_lab():
    code = "import sys, gpu_fabric.cli.daemons, gpu_fabric.agent.loop, gpu_fabric.controller.loop; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "gpu_fabric.pci" in modules
    assert [name for name in modules if name.startswith(("pulumi", "gpu_fabric.lab", "rattler"))] == []
