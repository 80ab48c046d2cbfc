"""What each change of a pool costs a node."""

import copy
from typing import Annotated

import pytest
from pydantic import create_model
from pydantic.alias_generators import to_camel

from gpu_fabric.plan.resolve import resolve
from gpu_fabric.spec import PoolSpec
from gpu_fabric.spec.base.marks import OUTPUT, PLAIN, OnChange, marks_of
from gpu_fabric.spec.publishing import DraSettings
from tests.spec.declarations import DRA, SHARED
from tests.spec.test_marks import fields_under

VMS = {"name": "hgx", "nodeSelector": {"a": "b"}}
PODS = VMS | {"workload": "container"}
DRA_VMS, DRA_PODS, SHARED_VMS = VMS | DRA, PODS | DRA, VMS | SHARED
DRIVER = {"version": "595.91.07", "os": "ubuntu24.04"}
OWN_DRIVER = PODS | {"fabricManager": {"driver": DRIVER}}
UBUNTU, TALOS, BOTTLEROCKET = (VMS | {"nodeImage": {"os": os}} for os in ("ubuntu", "talos", "bottlerocket"))
ON_HOST = {"nodeImage": {"os": "bottlerocket", "variant": "aws-k8s-1.34-nvidia"}}

# For each key: a pool in which it is in effect, and another value for it.
CHANGES = {
    "name": (VMS | {"devicePlugin": {"resourceName": "a.io/gpu"}}, "other"),
    "nodeSelector": (VMS, {"c": "d"}),
    "workload": (VMS, "kata"),
    "maxUnavailable": (VMS, 2),
    "maxFailed": (VMS, 2),
    "containerGpus": (SHARED_VMS, 4),
    "dra.driver": (DRA_VMS, "gpu-fabric"),
    "wholeBoard": (VMS, True),
    "paused": (VMS, True),
    "devices.ids": (VMS, ["10de:2330"]),
    "devices.addresses": (VMS, ["0000:3b:00.0"]),
    "devices.allowBootDisplay": (VMS, True),
    "devices.count": (VMS, 8),
    "devicePlugin.enabled": (VMS, False),
    "devicePlugin.resourceName": (VMS, "a.io/gpu"),
    "devicePlugin.partitions": (SHARED_VMS, [4, 4]),
    "devicePlugin.numaHints": (VMS, True),
    "devicePlugin.version": (PODS, "v0.19.0"),
    "devicePlugin.image": (PODS, "a.io/plugin:1"),
    "devicePlugin.runtimeClassName": (PODS, "nvidia"),
    "devicePlugin.passDeviceSpecs": (PODS, True),
    "dra.enabled": (DRA_PODS, False),
    "dra.version": (DRA_VMS, "v0.4.1"),
    "dra.image": (DRA_VMS, "a.io/dra:1"),
    "dra.driverRoot": (DRA_VMS, "/opt/nvidia"),
    "dra.featureGates": (DRA_VMS, {"TimeSlicingSettings": True}),
    "dra.standardDeviceClasses": (DRA_VMS, True),
    "fabricManager.mode": (VMS, "shared-nvswitch"),
    "fabricManager.driver.source": (PODS | {"fabricManager": {}}, "gpu-operator"),
    "fabricManager.driver.version": (OWN_DRIVER, "580.142"),
    "fabricManager.driver.os": (OWN_DRIVER, "ubuntu22.04"),
    "fabricManager.driver.image": (OWN_DRIVER, "a.io/driver:1"),
    "fabricManager.driver.kernelModuleType": (OWN_DRIVER, "open"),
    "fabricManager.driver.proxy": (OWN_DRIVER, "http://proxy:3128"),
    "fabricManager.driver.noProxy": (OWN_DRIVER, ["mirror"]),
    "fabricManager.driver.secretEnv": (OWN_DRIVER, "proxy"),
    "fabricManager.driver.repoConfigMap": (OWN_DRIVER, "mirror"),
    "fabricManager.driver.certConfigMap": (OWN_DRIVER, "authorities"),
    "fabricManager.driver.hostSubscription": (OWN_DRIVER, True),
    "fabricManager.failureModes.accessLink": (SHARED_VMS, "disable-switch"),
    "fabricManager.failureModes.trunkLink": (SHARED_VMS, "disable-switch"),
    "fabricManager.failureModes.nvswitch": (SHARED_VMS, "disable-switch"),
    "fabricManager.logLevel": (SHARED_VMS, "info"),
    "fabricManager.extraConfig": (SHARED_VMS, {"LOG_USE_SYSLOG": 1}),
    "fabricManager.driverTimeoutSeconds": (SHARED_VMS, 5),
    "fabricManager.vfioTimeoutSeconds": (SHARED_VMS, 5),
    "nodeImage.os": (UBUNTU, "rhel"),
    "nodeImage.version": (UBUNTU, "24.04"),
    "nodeImage.variant": (BOTTLEROCKET, "aws-k8s-1.34"),
    "nodeImage.cpu": (UBUNTU, "amd"),
    "nodeImage.vfioIds": (UBUNTU, ["10de:22ba"]),
    "nodeImage.iommuPassthrough": (UBUNTU, False),
    "nodeImage.kernelArguments": (UBUNTU, ["quiet"]),
    "nodeImage.labels": (UBUNTU, {"c": "d"}),
    "nodeImage.startupTaint": (UBUNTU, False),
    "nodeImage.hostnameOverride": (BOTTLEROCKET, "one"),
    "nodeImage.distribution": (UBUNTU, "k3s"),
    "nodeImage.driverBranch": (TALOS, "lts"),
    "nodeImage.kernelModuleType": (TALOS, "proprietary"),
    "nodeImage.disableWorkloadIsolation": (TALOS, True),
    "nodeImage.modules": (UBUNTU, ["ib_umad"]),
    "nodeImage.packages": (UBUNTU, ["psmisc"]),
}
MARKS = {
    ".".join(map(to_camel, path)): marks.on_change.value
    for path, marks in fields_under(PoolSpec)
    if marks.on_change is not OnChange.BY_KEY
}


def cost(pool, key, value, model=PoolSpec):
    """The cost of setting a key, which is also that of taking it back."""
    changed = section = copy.deepcopy(pool)
    *parents, leaf = key.split(".")
    for parent in parents:
        section = section.setdefault(parent, {})
    section[leaf] = value
    old, new = (resolve(model.parse(each)) for each in (pool, changed))
    assert old.change_from(new) == new.change_from(old)
    return new.change_from(old)


@pytest.mark.parametrize("key", MARKS)
def test_changing_a_key_costs_what_its_field_says(key):
    assert key in CHANGES, "add a pool and a value for this key to CHANGES"
    pool, value = CHANGES[key]
    assert cost(pool, key, value) == MARKS[key]


@pytest.mark.parametrize(
    ("pool", "key", "value"),
    [
        (VMS, "workload", "kubevirt"),
        (VMS, "devices.allowBootDisplay", False),
        (VMS, "devicePlugin.enabled", True),
        (VMS, "devicePlugin.resourceName", "gpu-fabric.io/hgx"),
        (PODS, "devicePlugin.resourceName", "nvidia.com/gpu"),
        (VMS, "devicePlugin.numaHints", False),
        (SHARED_VMS, "devicePlugin.partitions", "flexible"),
        (SHARED_VMS, "fabricManager.driver.source", "host"),
        (OWN_DRIVER, "fabricManager.driver.source", "container"),
        (OWN_DRIVER, "fabricManager.driver.kernelModuleType", "auto"),
        (OWN_DRIVER, "fabricManager.driver.image", "nvcr.io/nvidia/driver:595.91.07-ubuntu24.04"),
        (DRA_VMS, "dra.version", "v0.5.0"),
        (DRA_VMS, "dra.driverRoot", "/"),
    ],
)
def test_a_default_that_is_spelt_out_drains_nothing(pool, key, value):
    assert cost(pool, key, value) in ("none", "live")


@pytest.mark.parametrize(
    ("pool", "key", "value"),
    [
        (VMS, "devicePlugin.partitions", [4, 4]),
        (VMS, "fabricManager.logLevel", "info"),
        (VMS, "fabricManager.driver", DRIVER),
        (VMS, "dra.enabled", True),
        (VMS, "dra.version", "v0.4.1"),
        (DRA_VMS, "devicePlugin.resourceName", "a.io/gpu"),
        (DRA_VMS | SHARED, "devicePlugin.partitions", [4, 4]),
        (DRA_PODS | ON_HOST, "dra.driverRoot", "/opt/nvidia"),
    ],
)
def test_a_key_that_is_not_in_effect_costs_nothing(pool, key, value):
    assert cost(pool, key, value) == "none"


@pytest.mark.parametrize(
    ("pool", "key", "value", "expected"),
    [
        (VMS, "workload", "container", "release"),
        (DRA_VMS, "devicePlugin.enabled", True, "release"),
        (DRA_VMS, "dra.enabled", False, "release"),
        (VMS, "name", "other", "drain"),
        (OWN_DRIVER, "name", "other", "release"),
        (DRA_PODS | ON_HOST, "name", "other", "live"),
        (DRA_VMS, "nodeImage.os", "talos", "drain"),
        (BOTTLEROCKET | PODS, "nodeImage.variant", "aws-k8s-1.34-nvidia", "drain"),
    ],
)
def test_what_follows_from_a_key_counts_too(pool, key, value, expected):
    assert cost(pool, key, value) == expected


@pytest.mark.parametrize("on_change", [each for each in OnChange if each is not OnChange.BY_KEY])
def test_a_new_key_needs_only_its_mark(on_change):
    new = (Annotated[int, on_change, OUTPUT], 0)
    dra = create_model("LaterDra", __base__=DraSettings, later=new)
    section = (Annotated[dra | None, OnChange.BY_KEY, PLAIN], None)
    model = create_model("LaterPool", __base__=PoolSpec, later=new, dra=section)
    assert marks_of(model)["later"].on_change is on_change
    assert cost(VMS, "later", 1, model) == cost(DRA_VMS, "dra.later", 1, model) == on_change.value
    assert cost(VMS, "dra.later", 1, model) == "none"
    assert resolve(model.parse(DRA_VMS)).change_from(resolve(PoolSpec.parse(DRA_VMS))) == "none"
