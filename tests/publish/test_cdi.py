"""Kata's CDI files."""

import shutil

import pytest

from tests.agent.rig import BASE
from tests.publish import cdi_rules
from tests.publish.rig import SHARED, pool

slow = pytest.mark.slow


def names(rig):
    return cdi_rules.resolve(cdi_rules.load(rig.host.path("run/cdi")))


def test_a_pod_can_ask_for_the_switches_alone(rig):
    board = rig(workload="kata")
    board.publish()
    admission = board.run("service-vm", {f"{BASE}-nvswitch": 4})
    assert admission.addresses == tuple(switch.address for switch in board.host.layout.nvswitches)
    assert not admission.env
    assert sorted(path for name in admission.cdi_devices for path in names(board)[name]) == list(admission.device_paths)
    assert len(names(board)) == 12
    assert board.kubelet.allocatable()[BASE] == 8


def test_a_card_is_named_by_cdev_where_the_kernel_has_them_and_by_group_otherwise(rig):
    desk = rig("workstation", workload="kata")
    desk.publish()
    cdevs = [desk.host.names(f"sys/bus/pci/devices/0000:3f:00.{n}/vfio-dev")[0] for n in range(4)]
    assert names(desk)[f"{BASE}=pci-0000-3f-00.0"] == [f"/dev/vfio/devices/{cdev}" for cdev in cdevs]
    assert names(desk)[f"{BASE}-audio=pci-0000-3f-00.1"] == []

    shutil.rmtree(desk.host.path("dev/vfio/devices"))
    desk.publish()
    assert names(desk)[f"{BASE}=pci-0000-3f-00.0"] == ["/dev/vfio/49"]


@slow
def test_every_size_has_a_file_and_a_dot_in_the_name_raises_the_version(rig):
    board = rig(**SHARED, workload="kata", devicePlugin={"resourceName": "example.com/h100.sxm"})
    board.publish()
    assert len(names(board)) == 4 * 8
    assert {spec["cdiVersion"] for spec in cdi_rules.load(board.host.path("run/cdi"))} == {"0.6.0"}


@slow
def test_files_follow_the_offer_and_come_back_if_deleted(rig):
    desk = rig("workstation", workload="kata")
    desk.publish()
    shutil.rmtree(desk.host.path("run/cdi"))
    desk.break_gpu("0000:3d:00.0")
    desk.publish()
    assert set(names(desk)) == {f"{BASE}=pci-0000-3f-00.0", f"{BASE}-audio=pci-0000-3f-00.1"}
    desk.pool = pool(workload="kubevirt")
    desk.publish()
    assert not names(desk)


@slow
def test_nothing_is_offered_without_the_files(rig):
    desk = rig("workstation", workload="kata")
    desk.host.path("run/cdi").touch()
    outcome = desk.publish()
    assert (outcome.state, outcome.reason) == ("failed", "CdiNotWritable")
    assert not desk.kubelet.allocatable()
