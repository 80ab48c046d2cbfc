"""A user's own documents are folded into one before they meet ours."""

import tomllib

import pytest

from gpu_fabric.node_image import render
from tests.node_image.helpers import TAINT, pool, refusal

DELETE = {"$patch": "delete"}


def containerd(*texts):
    return [{"spec": {"containerd": {"config": text}}} for text in texts]


def test_containerds_settings_are_merged_as_nodeadm_does():
    theirs = containerd("[a]\nx = 1\ny = [1]\n[first]\nx = 1", "", "[a]\ny = [2]\n[second]\nx = 1")
    merged = render(pool("al2023"), theirs).data["spec"]["containerd"]["config"]
    assert tomllib.loads(merged) == {"a": {"x": 1, "y": [2]}, "first": {"x": 1}, "second": {"x": 1}}
    alone = render(pool("al2023"), containerd("# mine\nx = 1", "")).data
    assert alone["spec"]["containerd"]["config"] == "# mine\nx = 1"
    assert "spec.containerd.config: not valid TOML" in refusal(pool("al2023"), containerd("x = 1", "["))


def test_each_size_of_huge_pages_keeps_its_count():
    lists = [["hugepagesz=1G", "hugepages=16"], ["hugepagesz=2M", "hugepages=16"]]
    both = lists[0] + lists[1]
    config = render(pool("openshift"), [{"spec": {"kernelArguments": each}} for each in lists]).data[1]
    assert config["spec"]["kernelArguments"][3:] == both
    schematic = render(pool("talos-1.14"), [{"customization": {"extraKernelArgs": each}} for each in lists]).schematic
    assert schematic["customization"]["extraKernelArgs"] == both


def test_a_count_that_equals_the_pools_is_kept_too():
    declared = pool("openshift", {"kernelArguments": ["default_hugepagesz=1G", "hugepages=16"]})
    image = render(declared, {"spec": {"kernelArguments": ["hugepagesz=2M", "hugepages=16"]}})
    assert image.data[1]["spec"]["kernelArguments"] == [*image.kernel_arguments, "hugepagesz=2M", "hugepages=16"]
    assert render(declared, image.text).text == image.text


def test_ignition_lists_a_user_once_and_takes_the_latest_version():
    def config(version, keys):
        users = [{"name": "core", "sshAuthorizedKeys": keys}]
        return {"spec": {"config": {"ignition": {"version": version}, "passwd": {"users": users}}}}

    merged = render(pool("openshift"), [config("3.1.0", ["a", "b"]), config("3.4.0", ["b", "c"])]).data[1]
    assert merged["spec"]["config"]["ignition"] == {"version": "3.4.0"}
    assert merged["spec"]["config"]["passwd"] == {"users": [{"name": "core", "sshAuthorizedKeys": ["a", "b", "c"]}]}


@pytest.mark.parametrize(
    ("system", "user_data", "expected"),
    [
        (
            "talos-1.13",
            [{"machine": {"install": {"disk": disk}}} for disk in ("/dev/sda", "/dev/nvme0n1")],
            'machine.install.disk = "/dev/nvme0n1": differs from "/dev/sda" in an earlier document of yours',
        ),
        ("openshift", [{"spec": {"fips": fips}} for fips in (True, False)], "spec.fips = false: differs from true"),
        ("talos-1.14", [{"kind": "A"} | DELETE, {"kind": "A", "b": 1}], "in an earlier document of yours"),
    ],
)
def test_a_clash_between_them_does_not_blame_the_pool(system, user_data, expected):
    message = refusal(pool(system), user_data)
    assert expected in message
    assert "pool" not in message


@pytest.mark.parametrize(
    ("system", "user_data", "place"),
    [
        ("talos-1.14", {"kind": "KernelModuleConfig", "name": "vfio_pci"} | DELETE, "KernelModuleConfig.vfio_pci"),
        ("talos-1.14", {"kind": "KubeletConfig", "config": DELETE}, "KubeletConfig.config"),
        ("talos-1.13", {"machine": {"nodeLabels": DELETE}}, "machine.nodeLabels"),
        ("talos-1.13", {"machine": {"kernel": {"modules": [{"name": "vfio"} | DELETE]}}}, "machine.kernel.modules[0]"),
        (
            "talos-1.14",
            {"kind": "KubeletConfig", "config": {"registerWithTaints": [{"key": TAINT["key"]} | DELETE]}},
            "KubeletConfig.config.registerWithTaints[0]",
        ),
    ],
)
def test_talos_may_not_delete_what_we_write(system, user_data, place):
    assert f"1 mistake in the user data:\n  - {place}: `$patch: delete` would remove" in refusal(
        pool(system), user_data
    )


def test_talos_may_delete_anything_else():
    label = "node.kubernetes.io/exclude-from-external-load-balancers"
    theirs = [
        {"kind": "KernelModuleConfig", "name": "zfs"} | DELETE,
        {"kind": "KubeNodeConfig", "labels": {label: DELETE}},
    ]
    data = render(pool("talos-1.14"), theirs).data
    assert data[-1] == theirs[0]
    assert data[3]["labels"] == {"example.com/pool": "gpus", label: DELETE}


@pytest.mark.parametrize("respell", [str.lower, str.upper])
@pytest.mark.parametrize(
    ("system", "kind", "rest"),
    [
        ("talos-1.14", "KubeNodeConfig", {"apiVersion": "v1alpha1", "labels": {"team": "ml"}}),
        ("openshift", "MachineConfigPool", {"metadata": {"labels": {"team": "ml"}}}),
        ("al2023", "NodeConfig", {"spec": {"cluster": {"name": "ml"}}}),
    ],
)
def test_a_kind_in_another_letter_case_is_the_same_kind(system, kind, rest, respell):
    clean = render(pool(system), {"kind": kind, **rest}).text
    assert ": ml\n" in clean
    assert render(pool(system), {"kind": respell(kind), **rest}).text == clean


@pytest.mark.parametrize("kind", ["KubeNodeConfig.", "Kube NodeConfig", "\uff2bubeNodeConfig"])
def test_a_talos_kind_that_cannot_exist_is_refused(kind):
    assert "is not a kind; use ASCII letters and digits" in refusal(pool("talos-1.14"), {"kind": kind})
