import json
from pathlib import Path

import jsonschema
import pytest
import yaml

from gpu_fabric.spec import SpecError, load_cluster

ROOT = Path(__file__).parents[2]
SCHEMA = json.loads((ROOT / "schemas/cluster.schema.json").read_text())
VALIDATOR = jsonschema.Draft7Validator(SCHEMA)
POOL = {"name": "a", "nodeSelector": {"pool": "a"}}


def cluster(**pool):
    return {"image": "i", "pools": [POOL | pool]}


def as_stack(document):
    config = {f"gpu-fabric:{key}": value for key, value in document.items()}
    return {"encryptionsalt": "v1:x", "config": config | {"kubernetes:context": "lab"}}


def loads(tmp_path, document):
    (tmp_path / "file.json").write_text(json.dumps(document))
    try:
        return bool(load_cluster(tmp_path / "file.json"))
    except SpecError:
        return False


def test_it_is_a_schema_that_every_stack_file_meets():
    jsonschema.Draft7Validator.check_schema(SCHEMA)
    stack_files = list(ROOT.glob("stacks/Pulumi.*.yaml"))
    assert len(stack_files) > 10
    for path in stack_files:
        assert [error.message for error in VALIDATOR.iter_errors(yaml.safe_load(path.read_text()))] == [], path
        VALIDATOR.validate(load_cluster(path).to_data())


@pytest.mark.parametrize(
    "document",
    [
        {"image": "i", "timeout_seconds": 60, "pools": [{"name": "a", "node_selector": {"gpu": True, "rack": 7}}]},
        cluster(workload=None, fabricManager=None, devicePlugin={"partitions": None}),
        cluster(fabricManager={"mode": "shared-nvswitch"}, devicePlugin={"partitions": [1, 4, 2]}),
        cluster(fabricManager={"mode": "shared-nvswitch", "extraConfig": {"LOG_USE_SYSLOG": 1}}),
        cluster(devices={"addresses": ["3B:00.0"]}),
    ],
)
def test_what_loads_is_accepted(tmp_path, document):
    for each in (document, as_stack(document)):
        assert loads(tmp_path, each)
        VALIDATOR.validate(each)


def test_a_secret_may_stand_only_where_an_output_may():
    assert VALIDATOR.is_valid(as_stack({"image": {"secure": "v1:x"}}))
    assert not VALIDATOR.is_valid(as_stack(cluster(name={"secure": "v1:x"})))
    assert not VALIDATOR.is_valid(as_stack({"image": {"secur": "v1:x"}}))


@pytest.mark.parametrize(
    ("document", "where"),
    [
        ({"image": "i", "pool": []}, ""),
        ({"image": "not an image"}, "image"),
        ({"image": "i", "timeoutSeconds": 5}, "timeoutSeconds"),
        ({"image": "i", "pools": POOL}, "pools"),
        ({"image": "i", "pools": [{"name": "a"}]}, "pools.0"),
        (cluster(nodeSelecter={}), "pools.0"),
        (cluster(name="A"), "pools.0.name"),
        (cluster(name="a" * 41), "pools.0.name"),
        (cluster(name=None), "pools.0.name"),
        (cluster(nodeSelector={}), "pools.0.nodeSelector"),
        (cluster(nodeSelector={"a": "no spaces"}), "pools.0.nodeSelector.a"),
        (cluster(maxUnavailable=1.5), "pools.0.maxUnavailable"),
        (cluster(fabricManager={"mode": "shared"}), "pools.0.fabricManager.mode"),
        (cluster(devices={"ids": ["2330"]}), "pools.0.devices.ids.0"),
        (cluster(devicePlugin={"partitions": [3]}), "pools.0.devicePlugin.partitions"),
        (cluster(nodeImage={"cpu": "amd"}), "pools.0.nodeImage"),
    ],
)
def test_a_mistake_is_marked_where_it_is(tmp_path, document, where):
    assert not loads(tmp_path, document)
    assert [".".join(map(str, error.absolute_path)) for error in VALIDATOR.iter_errors(document)] == [where]
    assert not VALIDATOR.is_valid(as_stack(document))


@pytest.mark.parametrize("document", [{}, [], "text", {"pools": []}])
def test_a_file_without_an_image_is_refused(document):
    assert not VALIDATOR.is_valid(document)
