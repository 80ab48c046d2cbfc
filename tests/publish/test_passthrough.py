"""Full passthrough, through the gRPC APIs."""

import dataclasses

import pytest

from gpu_fabric.lab.device_manager import AdmissionError
from gpu_fabric.lab.hardware import MACHINES
from tests.agent.rig import BASE

SWITCHES, AUDIO = f"{BASE}-nvswitch", f"{BASE}-audio"
ENV = "PCI_RESOURCE_GPU-FABRIC_IO_HGX"
slow = pytest.mark.slow


def regrouped(name, groups):
    machine = MACHINES[name]
    devices = (dataclasses.replace(d, group=groups.get(d.address, d.group)) for d in machine.devices)
    return dataclasses.replace(machine, devices=tuple(devices))


def test_a_vm_gets_a_whole_board_with_switches_that_share_a_group(rig):
    h200 = rig("hgx-h200")
    assert h200.publish().reason == "Published"
    assert h200.publishing.offered() == h200.kubelet.allocatable() == {BASE: 8, SWITCHES: 4}
    admission = h200.run("a", {BASE: 8, SWITCHES: 4})
    switches = "0000:05:00.0,0000:06:00.0,0000:07:00.0,0000:08:00.0"
    assert admission.env == {ENV: ",".join(h200.gpus), f"{ENV}-NVSWITCH": switches}
    groups = {f"/dev/vfio/{n}" for n in (59, 50, 41, 15, 107, 98, 89, 79, 114, "vfio")}
    assert set(admission.device_paths) == groups | {f"/dev/vfio/devices/vfio{n}" for n in range(12)}
    assert not admission.cdi_devices
    assert not h200.host.exists("run/cdi")


def test_the_audio_function_is_always_that_of_the_granted_card(rig):
    desk = rig("workstation")
    desk.publish()
    assert desk.kubelet.allocatable() == {BASE: 2, AUDIO: 2}
    assert desk.run("silent", {BASE: 1}).addresses == ("0000:3d:00.0",)
    loud = desk.run("loud", {BASE: 1, AUDIO: 1})
    assert loud.env == {ENV: "0000:3f:00.0", f"{ENV}-AUDIO": "0000:3f:00.1"}
    cdevs = desk.cdevs(*(f"0000:3f:00.{function}" for function in range(4)))
    assert len(cdevs) == 4
    assert loud.device_paths == ("/dev/vfio/49", *cdevs, "/dev/vfio/vfio")


@slow
def test_a_card_that_spans_groups_is_handed_over_with_all_of_them(rig):
    desk = rig(regrouped("workstation", {"0000:3d:00.1": 60}))
    desk.publish()
    cdevs = desk.cdevs(*(f"0000:3d:00.{function}" for function in range(4)))
    paths = desk.run("a", {BASE: 1, AUDIO: 1}).device_paths
    assert paths == ("/dev/vfio/48", "/dev/vfio/60", *cdevs, "/dev/vfio/vfio")


def test_gpus_that_share_a_group_never_go_to_two_pods(rig):
    paired = rig("hgx-h100-shared-groups")
    assert "0000:11:00.0, 0000:12:00.0 share an IOMMU group" in paired.publish().warnings[0]
    assert paired.run("pair", {BASE: 2}).addresses == ("0000:11:00.0", "0000:12:00.0")
    alone = {paired.run(f"alone{n}", {BASE: 1}).addresses[0][5:7] for n in range(4)}
    assert alone == {"41", "44", "bb", "be"}
    assert paired.run("half", {BASE: 1}).addresses == ("0000:86:00.0",)
    with pytest.raises(AdmissionError, match="Available: 0"):
        paired.admit("other-half", {BASE: 1})
    paired.end("half")
    assert paired.run("second-pair", {BASE: 2}).addresses == ("0000:86:00.0", "0000:87:00.0")


@slow
def test_a_switch_in_a_gpus_group_is_withheld_and_named(rig):
    odd = rig(regrouped("hgx-h100", {"0000:07:00.0": 20}))
    assert odd.publish().warnings == (
        "NVSwitches 0000:07:00.0 are not offered, because they share an IOMMU group with a GPU.",
    )
    assert odd.kubelet.allocatable() == {BASE: 8, SWITCHES: 3}


def test_the_offer_follows_what_is_usable(rig):
    desk = rig("workstation")
    desk.publish()
    desk.break_gpu("0000:3d:00.0")
    assert desk.publish().done
    assert desk.kubelet.allocatable() == {BASE: 1, AUDIO: 1}
    desk.break_gpu("0000:3f:00.0")
    desk.clock.skip(60)  # past the back-off after the first failure
    outcome = desk.publish()
    assert (outcome.state, outcome.reason) == ("blocked", "NoGpuInService")
    desk.until(lambda: desk.status["allocatable"] == {BASE: "0", AUDIO: "0"})


@slow
def test_a_gpu_that_a_process_outside_kubernetes_has_open_is_not_offered(rig):
    desk = rig("workstation")
    desk.publish()
    with desk.host.hold(["0000:3d:00.0"], "qemu-by-hand"):
        assert "0000:3d:00.0 is not offered, because qemu-by-hand" in desk.publish().warnings[0]
        assert desk.run("a", {BASE: 1}).addresses == ("0000:3f:00.0",)
    desk.publish()
    assert desk.kubelet.allocatable()[BASE] == 2


@slow
def test_the_longest_resource_name_fits_a_socket(rig):
    name = f"{'a' * 60}.{'b' * 60}.example.com/{'g' * 54}"
    desk = rig("workstation", workload="kata", devicePlugin={"resourceName": name})
    assert desk.publish().done
    assert desk.run("a", {name: 1}).cdi_devices == (f"{name}=pci-0000-3d-00.0",)
