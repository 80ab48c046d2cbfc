"""`kubectl apply` judges the publishers' settings as Python does."""

import pytest

from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import ApiError
from gpu_fabric.manifests.installation.crds import definitions
from gpu_fabric.spec import SpecError, names
from gpu_fabric.spec.publishing import DevicePluginSettings, DraSettings

pytestmark = pytest.mark.lab


@pytest.fixture(scope="module")
def api(module_scope):
    for definition in definitions().values():
        module_scope.define(definition)
    return module_scope.api


def verdicts(api, model, settings, kind, spec):
    found = []
    obj = {"apiVersion": names.API_VERSION, "kind": kind.name, "metadata": {"name": "judged"}, "spec": spec}
    for attempt in (lambda: model.parse(settings), lambda: api.create(obj, dry_run=True)):
        try:
            found.append(bool(attempt()))
        except (SpecError, ApiError):
            found.append(False)
    return found


@pytest.mark.parametrize(
    ("settings", "valid"),
    [
        ({"partitions": "flexible", "resourceName": "example.com/" + "a" * 63}, True),
        ({"partitions": [4, 2, 1, 1], "version": "0.20.0"}, True),
        ({"partitions": [4, 4, 1]}, False),
        ({"partitions": [3]}, False),
        ({"partitions": []}, False),
        ({"partitions": "fixed"}, False),
        ({"resourceName": "example.com/" + "a" * 64}, False),
        ({"resourceName": "a" * 245 + "/b"}, False),
        ({"resourceName": "node.kubernetes.io/gpu"}, False),
    ],
)
def test_device_plugin_settings(api, settings, valid):
    spec = {"nodeSelector": {"a": "b"}, "devicePlugin": settings}
    assert verdicts(api, DevicePluginSettings, settings, kinds.GPU_POOL, spec) == [valid, valid]


@pytest.mark.parametrize(
    ("settings", "valid"),
    [
        ({"version": "v0.4.1", "driverRoot": "/", "featureGates": {"TimeSlicingSettings": True}}, True),
        ({"version": "0.30.0"}, True),
        ({"version": "v25.12.0"}, False),
        ({"version": "0.3.0"}, False),
        ({"driverRoot": "/run/../etc"}, False),
        ({"featureGates": {"PassthroughSupport": True}}, False),
        ({"featureGates": {"MPSSupport": True}}, False),
    ],
)
def test_dra_settings(api, settings, valid):
    assert verdicts(api, DraSettings, settings, kinds.DRA_DRIVER, {"pool": "a", **settings}) == [valid, valid]
