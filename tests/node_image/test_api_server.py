"""Rules that only an API server runs: the CEL in Karpenter's definitions and in ours."""

import itertools
import re

import pytest
import yaml

from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import ApiError
from gpu_fabric.lab.processes import wait_for
from gpu_fabric.manifests.installation.crds import definitions
from gpu_fabric.spec import SpecError, names
from gpu_fabric.spec.node_image import NodeImageSettings
from tests.node_image.helpers import karpenter_examples

pytestmark = pytest.mark.lab


def define(api, definition):
    kind, name = kinds.kind_of(definition), api.apply(definition)["metadata"]["name"]
    wait_for(lambda: "InitialNamesAccepted" in str(api.get(kind, name)["status"]), name)


def test_karpenters_definitions_accept_our_objects(control_plane, upstream):
    api = control_plane.api
    for file in (upstream / "upstream-crds/karpenter").glob("*.yaml"):
        define(api, yaml.load(file.read_text(), yaml.CSafeLoader))
    for objects in karpenter_examples():
        for wanted in (objects.node_class, objects.node_pool):
            assert api.create(wanted, dry_run=True)["spec"].keys() >= wanted["spec"].keys()
    del objects.node_class["spec"]["amiFamily"]
    with pytest.raises(ApiError, match="amiFamily"):
        api.create(objects.node_class, dry_run=True)


def test_the_api_server_and_preview_agree_on_a_node_image(control_plane):
    api = control_plane.api
    define(api, next(d for d in definitions().values() if d["spec"]["names"]["kind"] == "GpuPool"))
    variants = [{"variant": name} for name in ("aws-k8s-1.34-nvidia", "standard", "NVIDIA", "aws-ecs-2")]
    keys = [*variants, {"hostnameOverride": "a"}, {"distribution": "k3s"}, {"driverBranch": "lts"}]
    accepted = 0
    for system, key in itertools.product(["bottlerocket", "talos", "ubuntu", "al2023"], keys):
        spec = {"nodeSelector": {"a": "b"}, "nodeImage": {"os": system, **key}}
        wanted = {"apiVersion": names.API_VERSION, "kind": "GpuPool", "metadata": {"name": "image"}, "spec": spec}
        try:
            NodeImageSettings.parse(spec["nodeImage"])
        except SpecError as error:
            with pytest.raises(ApiError, match=re.escape(error.problems[0].message)):
                api.create(wanted, dry_run=True)
        else:
            accepted += bool(api.create(wanted, dry_run=True))
    assert accepted == 7
