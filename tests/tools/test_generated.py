import json
import re
from pathlib import Path

import pytest

import pulumi_gpu_fabric
from gpu_fabric.spec.base.marks import must_be_plain
from gpu_fabric.spec.base.model import Model
from pulumi_gpu_fabric._component import Component
from tools import generate, keys

ROOT = Path(__file__).parents[2]
SCHEMA = json.loads((ROOT / "components/pulumi_gpu_fabric/schema.json").read_text())
REFERENCE = (ROOT / "docs/reference/keys.md").read_text()


def walk(properties, path=()):
    """Each property of the package schema with its path, and the definition of its type."""
    for name, given in properties.items():
        reference = given.get("items", given).get("$ref", "")
        defined = SCHEMA["types"][reference.removeprefix("#/types/")] if reference.startswith("#") else {}
        yield (*path, name), given, defined
        yield from walk(defined.get("properties", {}), (*path, name))


def inputs_of(component):
    resource = SCHEMA["resources"][f"gpu-fabric:index:{component}"]
    return {".".join(path): (given, defined) for path, given, defined in walk(resource["inputProperties"])}


def paths_of(model: type[Model]):
    """Straight from pydantic, not through the generator."""
    schema = model.model_json_schema()

    def below(node, prefix):
        for name, each in node["properties"].items():
            yield prefix + name
            for nested in set(re.findall(r"#/\$defs/(\w+)", json.dumps(each))) - {"PoolOutput"}:
                yield from below(schema["$defs"][nested], f"{prefix}{name}.")

    return set(below(schema, ""))


def test_no_generated_file_is_stale(tmp_path, monkeypatch):
    texts = generate.generated()
    monkeypatch.setattr(generate, "generated", lambda: texts)
    assert list(generate.stale()) == [], "run `make generated`"
    (tmp_path / "docs/reference").mkdir(parents=True)
    (tmp_path / "docs/reference/keys.md").write_text("edited")
    assert generate.stale(tmp_path) == texts


def test_the_package_serves_every_component():
    exported = [getattr(pulumi_gpu_fabric, name) for name in pulumi_gpu_fabric.__all__]
    components = {each.__name__ for each in exported if isinstance(each, type) and Component in each.__mro__}
    assert {token.removeprefix("gpu-fabric:index:") for token in SCHEMA["resources"]} == components
    assert not SCHEMA["resources"].keys() & SCHEMA["types"].keys()


@pytest.mark.parametrize(("component", "model"), keys.MODEL_BY_COMPONENT.items(), ids=lambda each: each.__name__)
def test_every_key_is_described_and_plain_where_it_decides_what_exists(component, model):
    inputs = inputs_of(component.__name__)
    assert inputs.keys() == paths_of(model)
    for path, (given, _) in inputs.items():
        assert given.get("plain", False) == must_be_plain(model, tuple(path.split("."))), path
        assert given["description"].endswith("."), path
        assert "default" not in given
        assert f"`{path.rpartition('.')[2]}`" in REFERENCE


def test_types_are_as_a_user_of_another_language_needs_them():
    cluster, machine = inputs_of("GpuPassthroughCluster"), inputs_of("GpuVirtualMachine")
    assert cluster["pools"][0]["items"] == {"$ref": "#/types/gpu-fabric:index:Pool", "plain": True}
    assert cluster["pools"][1]["required"] == ["nodeSelector", "name"]
    assert cluster["pools.fabricManager.mode"][1]["enum"][1] == {"name": "SharedNvswitch", "value": "shared-nvswitch"}
    assert cluster["pools.fabricManager.mode"][1] == inputs_of("FabricManagerPolicy")["mode"][1]
    assert cluster["pools.devicePlugin.partitions"][0]["oneOf"][1] == {"type": "array", "items": {"type": "integer"}}
    assert cluster["timeoutSeconds"][0]["description"].endswith("The default is `1800`.")
    assert machine["pool"][0]["$ref"] == "pulumi.json#/Any"
    members = [member["name"] for each in SCHEMA["types"].values() for member in each.get("enum", ())]
    assert all(name.isidentifier() for name in members)


def test_the_reference_gives_type_default_limit_cost_and_whether_an_output_will_do():
    assert "| `allowBootDisplay` | boolean | `false` |  | yes | drain |" in REFERENCE
    assert "| `timeoutSeconds` | integer | `1800` | 10 to 86,400 | no | none |" in REFERENCE
    assert "| `nodeSelector` | map of text | required | 16 entries of 63 characters | yes |" in REFERENCE
    commands = (ROOT / "docs/reference/commands.md").read_text()
    assert "| `--pool NAME` | Show only this pool. |" in commands.partition("## gpu-fabric status")[2]
