"""The component package, used from Pulumi YAML. The tests share one lab and one stack, and run in order."""

import json
import re
from pathlib import Path

import pytest
import yaml

from gpu_fabric.kube import kinds
from gpu_fabric.lab import programs, provider, pulumi_cli
from gpu_fabric.lab.console import LabError
from gpu_fabric.lab.processes import wait_for
from tests.e2e import readme
from tests.e2e.stacks import diagnostics, pool_status
from tests.manifests.schemas import open_crd

pytestmark = pytest.mark.lab

ROOT = Path(__file__).parents[2]
EXAMPLE = (ROOT / "examples/yaml/Pulumi.yaml").read_text()
SECRETS = {"image": "registry.example.com/hush-image:1", "config": "hush-config", "userData": "hush-user-data"}


class Project:
    """The example, in a copy of the checkout."""

    def __init__(self, lab):
        provider.yaml_language_host()
        checkout = readme.copy_checkout(lab.folder / "checkout")
        self.lab, self.folder = lab, checkout / "examples/yaml"
        version = programs.version_of(programs.program("pulumi"), "version")
        if tuple(map(int, version.split(".")[:2])) >= (3, 171):  # older ones run the package in our own Python
            pulumi_cli.run(lab.plane, checkout / "components", "install")
        self.pulumi("stack", "init", "test")

    def pulumi(self, *arguments):
        return pulumi_cli.run(self.lab.plane, self.folder, *arguments)

    def json(self, *arguments):
        output = self.pulumi(*arguments)
        return json.JSONDecoder().raw_decode(output, output.index("{"))[0]

    def write(self, program):
        (self.folder / "Pulumi.yaml").write_text(json.dumps(program, indent=1))  # the YAML host takes no aliases

    def failing(self, *arguments):
        with pytest.raises(LabError) as caught:
            self.pulumi(*arguments)
        assert "Traceback" not in str(caught.value)
        return diagnostics(str(caught.value))


@pytest.fixture(scope="module")
def project(lab):
    lab.add_node("hgx-1", "hgx-h100", {"example.com/pool": "hgx"})
    lab.api.create(open_crd("VirtualMachine"))
    return Project(lab)


def with_every_component():
    """The example and the other four components, with secrets, and values that a preview cannot know."""
    program = yaml.safe_load(EXAMPLE)
    secret = {key: {"fn::secret": value} for key, value in SECRETS.items()}
    unknown = "${spare.status.phase}"
    policy = {"pool": "${spare.name}", "mode": "shared-nvswitch"}
    by_type = {
        "spare": ("GpuPool", {"name": "spare", "nodeSelector": {"spare": True}, "namespace": "${gpus.namespace}"}),
        "policy": ("FabricManagerPolicy", policy | {"extraConfig": {"NOTE": secret["config"]}}),
        "dra": ("DraDriver", {"pool": "${spare.name}", "image": secret["image"]}),
        "vm": (
            "GpuVirtualMachine",
            {
                "pool": "${gpus.pools.hgx}",
                "image": "vm",
                "gpus": 4,
                "userData": secret["userData"],
                "labels": {"a": unknown},
            },
        ),
    }
    program["resources"] |= {
        name: {"type": f"gpu-fabric:{kind}", "properties": given} for name, (kind, given) in by_type.items()
    }
    # Deep inside `pools`, which itself must stay plain.
    own = program["resources"]["gpus"]["properties"]["pools"][0]
    own["nodeImage"] = {"os": "ubuntu", "labels": {"note": secret["config"]}}
    program["outputs"] |= {"vm": "${vm.name}", "mode": "${policy.pool.fabricMode}"}
    return program


def test_pulumi_gets_the_schema_and_generates_an_sdk_from_it(project):
    served = project.json("package", "get-schema", "../../components")
    written = json.loads((ROOT / "components/pulumi_gpu_fabric/schema.json").read_text())
    assert served["types"].keys() == written["types"].keys()
    assert served["resources"].keys() == written["resources"].keys()
    for token, resource in written["resources"].items():
        for name, given in resource["inputProperties"].items():
            got = served["resources"][token]["inputProperties"][name]
            for inner in ("items", "additionalProperties"):
                if "plain" not in got.get(inner, {}):  # an old CLI drops it from a list's items and a map's values
                    given.get(inner, {}).pop("plain", None)
            assert got == given
    project.pulumi("package", "gen-sdk", "../../components", "--language=python", "--out=sdk")
    source = next(project.folder.glob("sdk/python/*/gpu_passthrough_cluster.py")).read_text()
    assert "pools: Optional[Sequence[" in source
    assert "image: pulumi.Input[str]" in source.replace("_builtins.", "")


def test_the_example_takes_its_pool_to_ready(lab, project):
    assert "gpus-pool-hgx-object" in project.pulumi("preview")
    project.pulumi("up", "--yes", "--skip-preview")
    outputs = project.json("stack", "output", "--json")
    assert (outputs["status"]["hgx"]["phase"], outputs["status"]["hgx"]["gpus"]) == ("Ready", 8)
    assert pool_status(lab, "hgx")["phase"] == "Ready"
    offered = outputs["pools"]["hgx"]["resources"]["partitions"]
    expected = {offered["4"]: "4", offered["2"]: "2", offered["1"]: "2"}
    wait_for(
        lambda: expected.items() <= lab.api.get(kinds.NODE, "hgx-1")["status"]["allocatable"].items(), "the layout"
    )


def test_mistakes_come_together_with_their_paths(project):
    program = yaml.safe_load(EXAMPLE)
    given = program["resources"]["gpus"]["properties"]
    given["namespace"], given["pools"][0]["name"] = "No!", "Hgx"
    project.write(program)
    told = project.failing("preview")
    assert 'namespace = "No!": is not a namespace' in told
    assert 'pools[0].name = "Hgx": is not a valid name' in told


def test_secrets_and_unknowns_survive(lab, project):
    project.write(with_every_component())
    preview = project.pulumi("preview", "--diff")
    assert "hush-" not in preview
    assert "pending-output" not in preview
    assert "::vm-virtual-machine" in preview
    assert "hush-" not in project.pulumi("up", "--yes", "--skip-preview")

    machine = lab.api.get(kinds.VIRTUAL_MACHINE, "vm", "default")
    assert machine["metadata"]["labels"]["a"] == "Ready"
    assert SECRETS["userData"] in json.dumps(machine)
    assert machine["spec"]["template"]["spec"]["domain"]["devices"]["gpus"][3]["deviceName"] == "gpu-fabric.io/hgx-x4"
    declared = pool_status(lab, "spare")["declaration"]
    assert (declared["fabricManager"]["extraConfig"], declared["dra"]["image"]) == (
        {"NOTE": SECRETS["config"]},
        SECRETS["image"],
    )
    assert lab.api.get(kinds.GPU_POOL, "hgx")["spec"]["nodeImage"]["labels"] == {"note": SECRETS["config"]}
    outputs = project.json("stack", "output", "--json", "--show-secrets")
    assert (outputs["vm"], outputs["mode"]) == ("vm", "shared-nvswitch")

    state = project.json("stack", "export")["deployment"]["resources"]
    assert [each["urn"] for each in state if "hush-" in json.dumps(each)] == []


def test_children_have_the_names_in_the_reference(project):
    reference = (ROOT / "docs/reference/keys.md").read_text()
    children = [
        each
        for each in project.json("stack", "export")["deployment"]["resources"]
        if "gpu-fabric:" in each.get("parent", "")
    ]
    assert len(children) > 40
    for child in children:
        *_, parent_type, parent_name = child["parent"].split("::")
        section = re.search(rf"### Children of {parent_type.rpartition(':')[2]}\n([^#]*)", reference)[1]
        suffix = child["urn"].rpartition("::")[2].removeprefix(f"{parent_name}-").replace("hgx", "<pool's name>")
        assert f"| `{suffix}` | {child['type'].rpartition(':')[2]}" in section


def test_a_failed_node_fails_the_update_with_its_reason(project):
    program = with_every_component()
    program["resources"]["gpus"]["properties"]["pools"][0]["devices"] = {"ids": ["10de:1234"]}
    project.write(program)
    assert "node hgx-1: NoMatch: No card has the ID 10de:1234" in project.failing("up", "--yes", "--skip-preview")


def test_destroy_gives_the_gpus_back(lab, project):
    project.pulumi("destroy", "--yes", "--skip-preview")
    host = lab.nodes["hgx-1"].host
    assert {host.drivers()[gpu.address] for gpu in host.layout.gpus} == {"nvidia"}
    assert lab.api.get(kinds.NAMESPACE, "gpu-fabric") is None
