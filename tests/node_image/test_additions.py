"""What is added to mend a broken pool, and what stays behind a key because changed user data replaces nodes."""

import pytest

from gpu_fabric.node_image import aws, render
from gpu_fabric.spec import PoolSpec
from tests.node_image.forms import written
from tests.node_image.helpers import DRA, parts, pool, refusal, warnings

CONTAINER = {"workload": "container"}
FABRIC = CONTAINER | {"fabricManager": {}}
UNPUBLISHED = {"devicePlugin": {"enabled": False}}
B200, H100 = {"devices": {"ids": ["10de:2901"]}}, {"devices": {"ids": ["10de:2330"]}}
NOVA = "modprobe.blacklist=nova_core"
NOT_ISOLATED = {"apiVersion": "v1alpha1", "kind": "SecurityProfileConfig", "workloadIsolation": False}


def preview(declared):
    return "\n".join(map(str, PoolSpec.parse(declared).warnings()))


@pytest.mark.parametrize(
    ("system", "keys", "lifted"),
    [
        ("talos-1.14", DRA, True),
        ("talos-1.14", FABRIC, True),
        ("talos-1.14", DRA | CONTAINER, False),  # the driver mounts /proc only for VMs
        ("talos-1.14", CONTAINER, False),
        ("talos-1.14", {}, False),
        ("talos-1.13", DRA, False),
    ],
)
def test_talos_isolation_is_turned_off_only_where_the_pool_breaks_under_it(system, keys, lifted):
    declared = pool(system, **keys)
    assert (NOT_ISOLATED in render(declared).data) == lifted
    assert ("the patch turns Talos's workload isolation off" in preview(declared)) == lifted


def test_the_key_decides_about_isolation():
    accepted, kept = (pool("talos-1.14", {"disableWorkloadIsolation": on}, **FABRIC) for on in (True, False))
    assert render(accepted).text == render(pool("talos-1.14", **FABRIC)).text
    assert "isolation" not in warnings(accepted)
    assert "SecurityProfileConfig" not in render(kept).text
    assert "cannot work where it is on" in preview(kept)


@pytest.mark.parametrize("system", ["talos-1.13", "talos-1.14"])
def test_isolation_in_user_data(system):
    isolated = NOT_ISOLATED | {"workloadIsolation": True}
    message = refusal(pool(system, **FABRIC), isolated)
    assert message.startswith("1 mistake")
    assert "SecurityProfileConfig.workloadIsolation = true: conflicts: the pool needs workload isolation off" in message
    assert render(pool(system), isolated).data[-1] == isolated
    theirs = [{"kind": "HostnameConfig", "hostname": "a"}, NOT_ISOLATED]
    assert render(pool(system, **FABRIC), theirs).data[-2:] == theirs


def test_an_isolated_agent_cannot_see_the_persistence_daemon_of_your_own_extension():
    theirs = {
        "customization": {"systemExtensions": {"officialExtensions": ["siderolabs/nvidia-container-toolkit-lts"]}}
    }
    assert "set nodeImage.disableWorkloadIsolation: true" in warnings(pool("talos-1.14"), theirs)
    image = render(pool("talos-1.14", {"disableWorkloadIsolation": True}), theirs)
    assert (NOT_ISOLATED in image.data, image.warnings) == (True, [])


def talos_modules(declared, user_data=None):
    return [module["name"] for module in render(declared, user_data).data[0]["machine"]["kernel"]["modules"]]


@pytest.mark.parametrize(
    ("image", "keys", "warned"),
    [
        ({}, FABRIC, True),
        ({}, FABRIC | UNPUBLISHED | B200, True),
        ({}, FABRIC | UNPUBLISHED | H100, False),
        ({}, CONTAINER, False),
        ({"version": "1.10"}, FABRIC, False),  # it has no such module
    ],
)
def test_fabric_manager_on_talos_is_told_of_ib_umad(image, keys, warned):
    assert ("nodeImage.modules: lacks ib_umad" in preview(pool("talos-1.13", image, **keys))) == warned


def test_the_key_or_a_module_of_your_own_ends_that_warning():
    nvidia = ["nvidia", "nvidia_uvm", "nvidia_drm", "nvidia_modeset"]
    declared, theirs = pool("talos-1.13", **FABRIC), {"machine": {"kernel": {"modules": [{"name": "ib_umad"}]}}}
    with_key = pool("talos-1.13", {"modules": ["ib-umad"]}, **FABRIC)
    assert (talos_modules(declared), talos_modules(with_key)) == (nvidia, ["ib_umad", *nvidia])
    assert "ib_umad" not in preview(with_key) + warnings(declared, theirs)


@pytest.mark.parametrize(
    ("image", "keys", "blocked", "warned"),
    [
        ({"version": "26.04"}, CONTAINER, True, False),
        ({"version": "26.10"}, DRA, True, False),
        ({"version": "26.04"}, DRA | H100, False, True),
        ({"version": "26.04"}, {}, False, False),
        ({"version": "24.04"}, CONTAINER, False, False),
        ({}, CONTAINER, False, True),
        ({"kernelArguments": [NOVA]}, CONTAINER, True, False),
    ],
)
def test_nova_is_kept_from_gpus_that_need_nvidias_driver(image, keys, blocked, warned):
    declared = pool("ubuntu", image, **keys)
    assert (NOVA in render(declared).text, f"add {NOVA}" in preview(declared)) == (blocked, warned)


def test_your_own_blacklist_of_nova_leaves_the_user_data_as_it_was():
    theirs = written("/etc/modprobe.d/nova.conf", "blacklist nova-core")
    new, old = (render(pool("ubuntu", {"version": version}, **CONTAINER), theirs) for version in ("26.04", "24.04"))
    assert (new.text, new.warnings) == (old.text, old.warnings)


def test_modeset_is_named_where_gpus_leave_a_packaged_driver():
    advice = "add nvidia_drm.modeset=0"
    assert advice in preview(pool("rhel", **DRA))
    assert "modeset" not in render(pool("rhel", **DRA)).text
    assert advice not in warnings(
        pool("rhel", **DRA), written("/etc/modprobe.d/a.conf", "options nvidia-drm modeset=0")
    )
    for declared in (pool("rhel", {"kernelArguments": ["nvidia-drm.modeset=0"]}, **DRA), pool("rhel", **CONTAINER)):
        assert "modeset" not in preview(declared)


def test_packages_are_installed_only_when_named():
    image = {"packages": ["psmisc", "jq"]}
    assert render(pool("ubuntu", image), {"packages": ["psmisc", "curl"]}).data["packages"] == ["jq", "psmisc", "curl"]
    assert "\nrun dnf install -y jq psmisc\n" in parts(render(pool("al2023", image)).text)[-1][1]
    assert "psmisc" not in render(pool("ubuntu", **DRA)).text
    assert "is not a package" in refusal(pool("al2023", {"packages": ["a; reboot"]}))
    assert "only for the os ubuntu or rhel or al2023" in refusal(pool("openshift", image))


@pytest.mark.parametrize(
    ("image", "user_data", "path"),
    [
        ({"kernelArguments": ["nosmt"]}, None, 'nodeImage.kernelArguments = "nosmt"'),
        ({}, "settings.boot.kernel-parameters.quiet = []", 'settings.boot["kernel-parameters"].quiet = []'),
        ({}, "settings.boot.init-parameters.splash = []", 'settings.boot["init-parameters"].splash = []'),
    ],
)
def test_bottlerocket_would_reboot_for_ever_over_an_argument_with_no_value(image, user_data, path):
    assert f"{path}: has no value, and Bottlerocket then" in refusal(pool("bottlerocket", image), user_data)


def test_a_bottlerocket_node_that_never_reboots_may_have_one():
    image = render(pool("bottlerocket", **CONTAINER), "settings.boot.kernel-parameters.quiet = []")
    assert (image.data["settings"]["boot"], image.warnings) == ({"kernel-parameters": {"quiet": []}}, [])


def test_bottlerocket_takes_one_name_for_its_kernel_parameters():
    assert "write kernel-parameters" in refusal(pool("bottlerocket"), 'settings.boot.kernel.audit = ["0"]')


@pytest.mark.parametrize("image", [{"iommuPassthrough": False}, {"kernelArguments": ["pci=realloc"]}])
def test_bottlerocket_ignores_early_arguments(image):
    assert "has no effect: the kernel reads it before" in preview(pool("bottlerocket", image))
    assert "has no effect" not in preview(pool("rhel", image))


def test_an_amd_node_of_bottlerockets_need_not_reboot():
    amd, no_reboot = pool("bottlerocket", {"cpu": "amd"}), "settings.boot.reboot-to-reconcile = false"
    assert "reboots each node once for iommu, which has no effect" in warnings(amd)
    assert render(amd, no_reboot).data["settings"]["boot"]["reboot-to-reconcile"] is False
    assert "reboots each node" not in warnings(amd, no_reboot) + warnings(pool("bottlerocket"))


@pytest.mark.parametrize(("keys", "warned"), [({}, True), (CONTAINER, False)])
def test_karpenter_may_not_wait_for_two_boots_of_bare_metal(keys, warned):
    objects = aws.karpenter_objects(pool("bottlerocket", **keys), "g4dn.metal", cluster_name="a", role="b", replicas=1)
    assert ("not registered in 15 minutes" in str(objects.image.warnings)) == warned
