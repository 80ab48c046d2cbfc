"""What preview says of the pools that upstream cannot run, or runs only with something more."""

import pytest

from gpu_fabric import node_image
from gpu_fabric.spec import PoolSpec, SpecError
from gpu_fabric.spec.support import table
from tests.spec.declarations import DRA

DRIVER = {"version": "595.91.07", "os": "ubuntu24.04"}
PODS = {"workload": "container"}
H100, A100, B200, UNLISTED = ({"devices": {"ids": [i]}} for i in ("10de:2330", "10de:20b2", "10de:2901", "10de:ffff"))


def on(os, version=None, **keys):
    return {"nodeImage": {"os": os, "version": version, **keys}}


def policy(mode="shared-nvswitch", **keys):
    return {"fabricManager": {"mode": mode, **keys}}


def disabling(key, mode):
    return policy(mode, failureModes={key: "disable-switch"})


def parse(keys):
    return PoolSpec.parse({"name": "p", "nodeSelector": {"a": "b"}} | keys)


def said(problems):
    return {(".".join(each.path), each.message) for each in problems}


def warnings(keys, words):
    return [path for path, message in said(parse(keys).warnings()) if words in message]


@pytest.mark.parametrize(
    ("keys", "path", "words"),
    [
        (on("al2023") | policy(driver=DRIVER | {"os": "amzn2023"}), "fabricManager.driver", "Amazon Linux"),
        (policy("vgpu", driver={"source": "gpu-operator"}), "fabricManager.driver.source", "vGPU manager"),
        (on("talos", "1.12.11") | PODS | DRA, "nodeImage.version", "use Talos 1.13"),
        (
            on("talos", "1.10") | B200 | DRA | policy("full-passthrough") | {"dra": {"enabled": True, "image": "own"}},
            "nodeImage.version",
            "ib_umad",
        ),
        (on("talos") | {"devices": {"ids": ["10de:2342"]}}, "devices.ids", "nvgrace_gpu_vfio_pci"),
        (policy() | {"devices": {"ids": ["10de:2235"]}}, "fabricManager.mode", "10de:2235 (devices.ids) never has"),
    ],
)
def test_what_can_never_work_is_refused(keys, path, words):
    with pytest.raises(SpecError) as caught:
        parse(keys)
    ((found, message),) = said(caught.value.problems)
    assert found == path
    assert words in message


@pytest.mark.parametrize(
    ("keys", "path", "words", "settled"),
    [
        (on("talos", "1.14") | DRA, "nodeImage.os", "fuser", PODS),
        (on("bottlerocket") | DRA, "nodeImage.os", "fuser", PODS),
        *((on(os) | DRA, "nodeImage.packages", "fuser", on(os, packages=["psmisc"])) for os in ("ubuntu", "al2023")),
        (on("bottlerocket"), "nodeImage.os", "virt-handler", on("al2023")),
        (on("bottlerocket") | {"workload": "kata"}, "nodeImage.os", "Kata", on("al2023")),
        (on("talos") | {"workload": "kata"}, "nodeImage.os", "Kata", on("ubuntu")),
        (
            on("openshift") | policy(driver=DRIVER),
            "fabricManager.driver",
            "entitlement",
            policy(driver={"image": "own"}),
        ),
        (
            on("talos", "1.12") | DRA | {"dra": {"enabled": True, "image": "own"}},
            "nodeImage.version",
            "/usr/local/glibc",
            on("talos", "1.13"),
        ),
        (
            disabling("nvswitch", "shared-nvswitch"),
            "fabricManager.failureModes",
            "A100",
            policy(failureModes={"nvswitch": "drop-partitions"}),
        ),
        (H100 | disabling("accessLink", "vgpu"), "fabricManager.failureModes", "A100", A100),
        (A100 | disabling("trunkLink", "vgpu"), "fabricManager.failureModes", "vgpu", disabling("accessLink", "vgpu")),
        (UNLISTED | policy(), "devices.ids", "10de:ffff, which is not in", H100),
        (UNLISTED | policy(driver=DRIVER), "devices.ids", "oldest driver", policy()),
        (
            {"devices": {"ids": ["10de:20bd"]}} | policy("vgpu", driver=DRIVER | {"version": "525.1"}),
            "fabricManager.driver.version",
            "use 535",
            policy("vgpu", driver=DRIVER),
        ),
        (A100 | {"workload": "kata"}, "workload", "six NVSwitches", H100),
        (
            PODS | DRA | policy(driver=DRIVER | {"version": "560.35.03"}),
            "fabricManager.driver.version",
            "use 565",
            policy(driver=DRIVER | {"version": "565.57.01"}),
        ),
        (on("al2023", variant="nvidia") | policy("vgpu"), "nodeImage.variant", "no vGPU manager", on("rhel")),
        (on("ubuntu", cpu="grace"), "devices.ids", "SMMUv3", {"devices": {"ids": ["10de:2342"]}}),
        ({"devices": {"ids": ["10de:2345"]}}, "devices.ids", "SMMUv3", {"workload": "kata"}),
        ({"devices": {"ids": ["10de:2342"]}} | DRA, "dra.enabled", "SMMUv3", {"devicePlugin": {}}),
    ],
)
def test_what_some_set_up_can_run_is_warned_of_until_the_declaration_settles_it(keys, path, words, settled):
    assert warnings(keys, words) == [path]
    assert warnings(keys | settled, words) == []


@pytest.mark.parametrize(
    "keys",
    [
        UNLISTED,
        on("talos", "1.13") | PODS | DRA,
        on("al2023") | policy(driver={"image": "own"}),
        on("rhel") | policy(driver=DRIVER | {"os": "rhel9.6"}),
    ],
)
def test_what_works_is_not_warned_of(keys):
    assert list(parse(keys).warnings()) == []


def test_a_node_image_carries_the_warnings_about_its_system():
    assert "virt-handler" in str(node_image.render(parse(on("bottlerocket"))).warnings)


def test_a_stored_pools_error_is_traced_to_its_row_only_if_a_release_took_such_a_pool():
    def error(keys):
        with pytest.raises(SpecError) as caught:
            parse(keys)
        return f"InvalidPool: {caught.value.problems[0]}"

    assert table.once_accepted(error(B200 | policy(driver=DRIVER | {"version": "550.1"}))).name == "driver-too-old"
    assert table.once_accepted(error(DRA | {"workload": "kata"})) is None
