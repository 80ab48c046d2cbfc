"""Every renderer's output against its upstream schema."""

import json
import tomllib

import jsonschema
import pytest
import yaml

from gpu_fabric.node_image import render
from tests.node_image import schemas
from tests.node_image.helpers import documents, every_shape, karpenter_examples, parts, pool

pytestmark = pytest.mark.slow

STRINGS = {"type": "array", "items": {"type": "string"}}
BOOLEAN = {"type": "boolean"}


def table(**properties):
    properties = {key.replace("_", "-"): value for key, value in properties.items()}
    return {"type": "object", "properties": properties, "additionalProperties": False}


def map_of(values):
    return {"type": "object", "additionalProperties": values}


# Neither project publishes a schema, so these two hold their documented keys.
BOTTLEROCKET = table(
    settings=table(
        boot=table(kernel_parameters=map_of(STRINGS), reboot_to_reconcile=BOOLEAN),
        kernel=table(modules=map_of(table(allowed=BOOLEAN, autoload=BOOLEAN))),
        kubelet_device_plugins=table(nvidia=table(enabled=BOOLEAN)),
        kubelet_dra_drivers=table(nvidia=table(enabled=BOOLEAN)),
        kubernetes=table(node_labels=map_of({"type": "string"}), node_taints=map_of(STRINGS)),
    )
)
SCHEMATIC = table(customization=table(extraKernelArgs=STRINGS, systemExtensions=table(officialExtensions=STRINGS)))


def unique(found):
    return list({json.dumps(each, sort_keys=True): each for each in found}.values())


def test_bottlerocket():
    for declared in every_shape("bottlerocket"):
        image = render(declared)
        jsonschema.validate(tomllib.loads(image.text), BOTTLEROCKET)
        assert tomllib.loads(image.text) == image.data


@pytest.mark.parametrize(("system", "release"), [("talos-1.13", "v1.13.9"), ("talos-1.14", "v1.14.0-rc.1")])
def test_talos(upstream, system, release):
    images = [render(declared) for declared in every_shape(system)]
    for image in images:
        jsonschema.validate(yaml.safe_load(image.schematic_text), SCHEMATIC)
        assert (documents(image.text), yaml.safe_load(image.schematic_text)) == (image.data, image.schematic)
    for document in unique(document for image in images for document in image.data):
        schemas.check(upstream / f"upstream-schemas/talos-{release}-config.schema.json", document)


@pytest.mark.parametrize("system", ["ubuntu", "rhel"])
def test_cloud_config(upstream, system):
    schema = upstream / "upstream-schemas/cloud-init-schema-cloud-config-v1.json"
    for declared in every_shape(system):
        image = render(declared)
        schemas.check(schema, yaml.safe_load(image.text))
        assert yaml.safe_load(image.text) == image.data
    schemas.check(schema, yaml.safe_load(parts(render(pool(system), "#!/bin/sh\ntrue\n").text)[-1][1]))


def test_node_config(upstream):
    for declared in every_shape("al2023"):
        image = render(declared)
        config = yaml.safe_load(dict(parts(image.text))["application/node.eks.aws"])
        schemas.check(upstream / "upstream-schemas/node.eks.aws_nodeconfigs.yaml", config)
        assert config == image.data


def test_openshift(upstream):
    for declared in every_shape("openshift"):
        image = render(declared)
        assert documents(image.text) == image.data
        for document in image.data:
            name = f"0000_80_machine-config_01_{document['kind'].lower()}s.crd.yaml"
            schemas.check(upstream / "upstream-crds/openshift" / name, document)
        schemas.check(upstream / "upstream-schemas/ignition-v3_2.json", image.data[1]["spec"]["config"])


def test_karpenter(upstream):
    for objects in karpenter_examples():
        schemas.check(upstream / "upstream-crds/karpenter/karpenter.k8s.aws_ec2nodeclasses.yaml", objects.node_class)
        schemas.check(upstream / "upstream-crds/karpenter/karpenter.sh_nodepools.yaml", objects.node_pool)
