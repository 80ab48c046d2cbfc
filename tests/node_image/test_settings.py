"""What follows from a pool on every system, and what is refused at preview."""

import json
import subprocess
import sys
import urllib.parse

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_fabric.node_image import node_settings, render
from gpu_fabric.spec import PoolSpec
from tests.node_image.helpers import DRA, SYSTEMS, TAINT, VFIO, documents, files, pool, refusal, warnings

OPERATOR = {"fabricManager": {"driver": {"source": "gpu-operator"}}}
SHARED = {"fabricManager": {"mode": "shared-nvswitch"}}


@pytest.mark.parametrize(
    ("image", "arguments"),
    [
        ({}, ["intel_iommu=on", "iommu=pt"]),
        ({"cpu": "Intel"}, ["intel_iommu=on", "iommu=pt"]),
        ({"cpu": "amd"}, ["iommu=pt"]),
        ({"cpu": "grace"}, []),
        ({"cpu": "graviton"}, []),
        ({"cpu": "graviton", "iommuPassthrough": True}, ["iommu.passthrough=1"]),
        ({"iommuPassthrough": False}, ["intel_iommu=on", "iommu.passthrough=0"]),
    ],
)
def test_kernel_arguments_follow_the_cpu(image, arguments):
    assert render(pool("ubuntu", image)).kernel_arguments == [*arguments, "modprobe.blacklist=nouveau"]


def test_grace_gets_its_own_vfio_driver():
    assert render(pool("rhel", {"cpu": "grace"})).modules == ["nvgrace_gpu_vfio_pci", *VFIO]


@pytest.mark.parametrize("system", SYSTEMS)
def test_each_system_carries_arguments_modules_labels_and_the_taint(system):
    keys = {"kernelArguments": ["audit=0"], "labels": {"team": "vision"}, "vfioIds": ["10de:1aef"]}
    image = render(pool(system, keys | {"modules": ["vhost-net"]}))
    text = urllib.parse.unquote(image.text) + (image.schematic_text or "")
    for expected in (
        "audit",
        "vhost_net",
        *VFIO,
        "10de:1aef",
        "example.com/pool",
        "vision",
        TAINT["key"],
        "NoSchedule",
    ):
        assert expected in text
    assert (image.labels, image.taints) == ({"example.com/pool": "gpus", "team": "vision"}, [TAINT])
    assert TAINT["key"] not in render(pool(system, {"startupTaint": False})).text


@pytest.mark.parametrize("system", ["ubuntu", "rhel", "al2023", "openshift"])
def test_no_taint_stands_before_the_gpu_operators_driver(system):
    assert TAINT["key"] not in render(pool(system, **DRA, **OPERATOR)).text
    assert "daemonsets.tolerations" in warnings(pool(system, {"startupTaint": True}, **DRA, **OPERATOR))


@pytest.mark.parametrize("keys", [{}, DRA, SHARED])
def test_selected_gpus_are_never_pinned(keys):
    assert "ids=" not in render(pool("ubuntu", devices={"ids": ["10de:2330"]}, **keys)).text


@pytest.mark.parametrize(
    ("system", "image", "keys", "cause"),
    [
        ("ubuntu", {}, SHARED, "module IDs"),
        ("ubuntu", {}, DRA, "DRA driver"),
        ("ubuntu", {}, {"workload": "container"}, "keeps its GPUs on NVIDIA's driver"),
        ("ubuntu", {"cpu": "grace"}, {}, "nvgrace_gpu_vfio_pci"),
        ("bottlerocket", {}, {}, "NVIDIA variant's boot"),
    ],
)
def test_a_gpu_that_must_start_on_nvidia_cannot_be_pinned_but_its_audio_can(system, image, keys, cause):
    message = refusal(pool(system, image | {"vfioIds": ["10de:2330", "10de:1aef"]}, **keys))
    assert cause in message
    assert 'nodeImage.vfioIds = "10de:2330"' in message
    assert "10de:1aef" not in message


def test_a_static_pool_may_pin_its_gpus():
    assert "vfio-pci.ids=10de:2330" in render(pool("rhel", {"vfioIds": ["10de:2330"]})).kernel_arguments


@pytest.mark.parametrize(
    ("system", "image", "expected"),
    [
        ("talos-1.13", {"version": 1.10}, 'put it in quotes, such as "1.10"'),
        ("openshift", {"version": 4.20}, 'put it in quotes, such as "4.20"'),
        ("ubuntu", {"version": "latest"}, "leave it out for the newest"),
        ("ubuntu", {"variant": "nvidia"}, "only for the os bottlerocket or al2023"),
        ("talos-1.14", {"hostnameOverride": "a"}, "only for the os bottlerocket"),
        ("talos-1.14", {"cpu": "grace"}, "which Talos lacks"),
        ("bottlerocket", {"variant": "nvidia"}, "give its full name"),
        ("bottlerocket", {"variant": "aws-k8s-1.27", "version": "1.15.1"}, "Bottlerocket 1.16.0 or later"),
        ("al2023", {"variant": "neuron"}, "write standard or nvidia"),
        ("openshift", {"version": "4.20", "startupTaint": True}, "OpenShift 4.21 or later"),
        (
            "rhel",
            {"kernelArguments": ["intel_iommu=off"]},
            '"intel_iommu=off": conflicts: the pool needs intel_iommu=on',
        ),
        ("rhel", {"kernelArguments": ["amd_iommu=off"]}, "needs an IOMMU that is on"),
        ("rhel", {"kernelArguments": ["iommu=nopt"]}, "needs iommu=pt; remove it, or set iommuPassthrough"),
        ("rhel", {"kernelArguments": ["vfio_pci.ids=10de:2330"]}, "nodeImage.vfioIds"),
        ("rhel", {"kernelArguments": ["module_blacklist=vfio-pci"]}, "the module vfio_pci"),
        ("rhel", {"kernelArguments": ["hugepagesz=1G", "hugepages=8"]}, "write default_hugepagesz=1G"),
        ("rhel", {"kernelArguments": ["a=$(reboot)"]}, "is not a kernel argument"),
        ("rhel", {"labels": {"node-role.kubernetes.io/gpu": ""}}, "a kubelet may not set it"),
        ("rhel", {"labels": {"kubernetes.io/arch": "arm64"}}, "set by the kubelet or the cloud"),
        ("rhel", {"labels": {"gpu-fabric.io/pool": "a"}}, "gpu-fabric sets itself"),
        ("rhel", {"labels": {"example.com/pool": "other"}}, '"other": differs from "gpus"'),
    ],
)
def test_refused(system, image, expected):
    assert expected in refusal(pool(system, image))


def test_a_pool_without_an_image():
    bare = {"name": "gpus", "node_selector": {"a": "b"}}
    assert node_settings(PoolSpec.parse(bare)) is None
    assert "nodeImage: is required" in refusal(bare)


@pytest.mark.parametrize(
    ("version", "documents_of_1_14"),
    [("1.9", False), ("1.10", False), (1.13, False), ("V1.14.0-rc.1", True), (2.0, True)],
)
def test_versions_compare_as_numbers_and_a_newer_one_is_the_newest_known(version, documents_of_1_14):
    assert ("KubeNodeConfig" in render(pool("talos-1.14", {"version": version})).text) == documents_of_1_14


def test_assumptions_are_said():
    assert "1.66.0 or later is assumed" in warnings(pool("bottlerocket", {"version": None}))
    assert "standard variant is assumed" in warnings(pool("bottlerocket", {"variant": None}))
    assert "1.14 or later is assumed" in warnings(pool("talos-1.14", {"version": None}))
    assert "needs 4.21" in warnings(pool("openshift", {"version": "4.20"}))


def test_labels_that_would_stop_the_kubelet_are_left_out():
    selector = {"node-role.kubernetes.io/gpu": "", "kubernetes.io/arch": "amd64", "node.kubernetes.io/gpu": "yes"}
    image = render(pool("al2023", nodeSelector=selector))
    assert image.labels == {"node.kubernetes.io/gpu": "yes"}
    assert [warning.path for warning in image.warnings] == [("nodeSelector", "node-role.kubernetes.io/gpu")]


@pytest.mark.parametrize("system", SYSTEMS)
@settings(max_examples=5)
@given(st.permutations(["a", "b", "c"]), st.permutations(["10de:1aef", "10de:10f8", "10de:228b"]))
def test_reordered_input_gives_the_same_text(system, names, ids):
    def settings_for(names, ids):
        image = {
            "labels": dict.fromkeys(names, "x"),
            "kernelArguments": [f"{name}=1" for name in names],
            "modules": names,
            "vfioIds": ids,
        }
        declared = pool(system, image, nodeSelector={f"example.com/{name}": "x" for name in names})
        return json.dumps(node_settings(PoolSpec.parse(declared)))

    assert settings_for(names, ids) == settings_for(sorted(names), sorted(ids))


def test_settings_survive_being_stored():
    spec = PoolSpec.parse(pool("talos-1.13", {"version": "1.10", "labels": {"a": 1}}))
    assert PoolSpec.parse(json.loads(json.dumps(spec.to_data()))) == spec


def test_talos_gets_the_driver_only_where_the_pool_needs_it():
    assert render(pool("talos-1.14")).schematic == {"customization": {}}
    image = render(pool("talos-1.13", {"driverBranch": "lts", "vfioIds": ["10de:1aef"]}, **DRA, fabricManager={}))
    assert image.schematic["customization"]["systemExtensions"]["officialExtensions"] == [
        f"siderolabs/nvidia-{name}-lts" for name in ("container-toolkit", "fabricmanager", "open-gpu-kernel-modules")
    ]
    modules = {module["name"]: module.get("parameters") for module in image.data[0]["machine"]["kernel"]["modules"]}
    nvidia = ["nvidia", "nvidia_uvm", "nvidia_drm", "nvidia_modeset"]
    assert modules == dict.fromkeys(VFIO + nvidia) | {"vfio_pci": ["ids=10de:1aef"]}
    assert "fabricmanager" not in render(pool("talos-1.14", **DRA)).schematic_text
    assert "siderolabs/kata-containers" in render(pool("talos-1.14", workload="kata")).schematic_text


def test_talos_does_not_own_the_taint():
    assert render(pool("talos-1.13")).data[0]["machine"]["kubelet"] == {"extraConfig": {"registerWithTaints": [TAINT]}}
    by_kind = {document["kind"]: document for document in documents(render(pool("talos-1.14")).text)}
    assert by_kind["KubeletConfig"]["config"] == {"registerWithTaints": [TAINT]}
    assert "taints" not in by_kind["KubeNodeConfig"]


@pytest.mark.parametrize("distribution", ["k3s", "rke2"])
def test_rancher_distributions_add_to_their_own_lists(distribution):
    written = files(render(pool("ubuntu", {"distribution": distribution})).data)
    assert yaml.safe_load(written[f"/etc/rancher/{distribution}/config.yaml.d/50-gpu-fabric.yaml"]) == {
        "node-label+": ["example.com/pool=gpus"],
        "node-taint+": ["gpu-fabric.io/not-ready=true:NoSchedule"],
    }


def test_openshift_reboots_only_the_pools_nodes():
    own_pool, config = render(pool("openshift", maxUnavailable=3)).data
    role = config["metadata"]["labels"]["machineconfiguration.openshift.io/role"]
    assert role == own_pool["metadata"]["name"] == "gpu-fabric-gpus"
    assert own_pool["spec"]["machineConfigSelector"]["matchExpressions"][0]["values"] == ["worker", role]
    assert own_pool["spec"]["nodeSelector"] == {"matchLabels": {"example.com/pool": "gpus"}}
    assert own_pool["spec"]["maxUnavailable"] == 3


def test_rendering_needs_neither_pulumi_nor_boto3():
    program = f"""
import sys
sys.modules.update(boto3=None, pulumi=None)
from gpu_fabric.node_image import aws
declared = {pool("bottlerocket")}
print(aws.managed_node_group(declared, "g4dn.metal").node_group["ami_type"])
try:
    aws.managed_node_group(declared, "g4dn.metal", look_up=True)
except Exception as error:
    print(error)
"""
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert printed.startswith("BOTTLEROCKET_x86_64_NVIDIA\n")
    assert "pip install 'gpu-fabric[aws]'" in printed
