import itertools
import tomllib

import pytest

from gpu_fabric.node_image import render
from gpu_fabric.spec import PoolSpec, roles
from tests.node_image.helpers import DRA, VFIO, pool, refusal, warnings

NINE = list(itertools.product([True, False, None], repeat=2))
NVIDIA = "aws-k8s-1.34-nvidia"
# For each image, the switches that exist.
IMAGES = [
    (NVIDIA, "1.62.9", ()),
    (NVIDIA, "1.63.0", ("plugin",)),
    (NVIDIA, "1.65.9", ("plugin",)),
    (NVIDIA, "1.66.0", ("plugin", "dra")),
    ("aws-k8s-1.37-nvidia-fips", "1.66.0-1a2b3c4d", ("plugin", "dra")),
    ("aws-k8s-1.33-nvidia", "1.66.0", ("plugin",)),
    ("aws-k8s-1.40-nvidia", "1.100.0", ("plugin", "dra")),
    (NVIDIA, None, ("plugin", "dra")),
]


def declare(variant, version, workload, plugin, dra):
    image = {"variant": variant, "version": version}
    return pool("bottlerocket", image, workload=workload, devicePlugin={"enabled": plugin}, dra={"enabled": dra})


def switches(declared):
    settings = tomllib.loads(render(declared).text)["settings"]
    tables = {"plugin": "kubelet-device-plugins", "dra": "kubelet-dra-drivers"}
    return {name: settings[table]["nvidia"]["enabled"] for name, table in tables.items() if table in settings}


@pytest.mark.parametrize(("variant", "version", "existing"), IMAGES)
@pytest.mark.parametrize(("plugin", "dra"), NINE)
def test_a_container_pool_uses_the_hosts_publisher(variant, version, existing, plugin, dra):
    declared = declare(variant, version, "container", plugin, dra)
    wanted = {"plugin": plugin is not False, "dra": plugin is False and dra is True}
    if wanted["dra"] and "dra" not in existing:
        assert ("Kubernetes 1.34" if "1.33" in variant else "Bottlerocket 1.66.0 or later") in refusal(declared)
    elif not wanted["plugin"] and "plugin" not in existing:
        assert "Bottlerocket 1.63.0 or later" in refusal(declared)
    else:
        assert switches(declared) == {name: wanted[name] for name in existing}
        publisher = "host-device-plugin" if wanted["plugin"] else "host-dra" if wanted["dra"] else "none"
        assert roles.publisher(PoolSpec.parse(declared)) == publisher


@pytest.mark.parametrize(("variant", "version", "existing"), IMAGES)
@pytest.mark.parametrize(("plugin", "dra"), NINE)
def test_a_passthrough_pool_turns_both_off(variant, version, existing, plugin, dra):
    declared = declare(variant, version, "kubevirt", plugin, dra)
    if existing:
        assert switches(declared) == dict.fromkeys(existing, False)
    else:
        assert "Bottlerocket 1.63.0 or later" in refusal(declared)


@pytest.mark.parametrize("workload", ["kubevirt", "container"])
@pytest.mark.parametrize("version", ["1.62.9", "1.63.0", "1.66.0"])
@pytest.mark.parametrize(("plugin", "dra"), NINE)
def test_a_standard_variant_gets_neither_table(workload, version, plugin, dra):
    assert switches(declare("aws-k8s-1.34", version, workload, plugin, dra)) == {}


def test_the_whole_of_a_passthrough_pool():
    image = {"vfioIds": ["10DE:1AEF", "10de:10f8"], "kernelArguments": ["console=tty0", "console=ttyS0"]}
    assert render(pool("bottlerocket", image)).data == {
        "settings": {
            "boot": {
                "reboot-to-reconcile": True,
                "kernel-parameters": {
                    "intel_iommu": ["on"],
                    "iommu": ["pt"],
                    "console": ["tty0", "ttyS0"],
                    "vfio-pci.ids": ["10de:10f8,10de:1aef"],
                },
            },
            "kernel": {"modules": {module: {"allowed": True, "autoload": True} for module in VFIO}},
            "kubelet-device-plugins": {"nvidia": {"enabled": False}},
            "kubelet-dra-drivers": {"nvidia": {"enabled": False}},
            "kubernetes": {
                "node-labels": {"example.com/pool": "gpus"},
                "node-taints": {"gpu-fabric.io/not-ready": ["true:NoSchedule"]},
            },
        }
    }


def test_a_container_pool_needs_no_reboot():
    assert not {"boot", "kernel"} & render(pool("bottlerocket", workload="container")).data["settings"].keys()


def test_the_hostname_override_is_written_only_when_set():
    assert "hostname-override" not in render(pool("bottlerocket", {"hostnameOverride": None}, **DRA)).text
    assert 'hostname-override = "gpu-1"' in render(pool("bottlerocket", {"hostnameOverride": "gpu-1"})).text


def test_a_standard_variant_has_no_driver():
    standard = {"variant": "aws-k8s-1.34"}
    assert "has no NVIDIA driver" in warnings(pool("bottlerocket", standard, **DRA))
    assert "NVIDIA driver" not in warnings(pool("bottlerocket", standard))


@pytest.mark.parametrize(
    ("image", "user_data", "expected"),
    [
        (
            {"variant": "aws-k8s-1.34"},
            "settings.kubelet-device-plugins.nvidia.pass-device-specs = true",
            "only on NVIDIA",
        ),
        ({"version": "1.62.0"}, "settings.kubelet-device-plugins.nvidia.enabled = true", "from 1.63.0"),
        ({"version": "1.65.0"}, "settings.kubelet-dra-drivers.nvidia.enabled = false", "from 1.66.0"),
        ({}, "settings.kubelet-dra-drivers.nvidia.gates = 'x'", "gates: is not a key of this table"),
        ({}, "[kubernetes]\nmax-pods = 5", "kubernetes: is outside [settings]"),
        ({}, "[settings.Kubernetes]\nmax-pods = 5", "write kubernetes"),
        ({}, "[settings.kubernetes.node-labels]\nexample.team = 'a'", "whole key and its value in quotes"),
    ],
)
def test_user_data_that_would_stop_the_boot_is_refused(image, user_data, expected):
    assert expected in refusal(pool("bottlerocket", image, workload="container"), user_data)
