"""iommufd's device nodes, which KubeVirt's gate IOMMUFD needs beside the group's."""

import json
import shutil

import pytest

from gpu_fabric.lab.device_manager import PreStartError
from tests.agent.rig import BASE, pod

pytestmark = pytest.mark.slow


def test_a_kernel_without_them_gives_the_group_alone(rig):
    desk = rig("workstation")
    desk.publish()
    shutil.rmtree(desk.host.path("dev/vfio/devices"))
    desk.publish()
    assert desk.run("a", {BASE: 1}).device_paths == ("/dev/vfio/48", "/dev/vfio/vfio")


def test_kata_never_gets_a_function_both_by_group_and_by_cdev(rig):
    desk = rig("workstation", workload="kata")
    desk.publish()
    desk.host.path("dev/iommu").unlink()
    desk.publish()
    assert desk.run("a", {BASE: 1}).device_paths == ("/dev/vfio/48", "/dev/vfio/vfio")


@pytest.mark.parametrize("recorded", [[], ["/dev/vfio/devices/vfio99"]], ids=["first-release", "another-cdev"])
def test_a_grant_without_cdevs_still_starts_and_one_with_others_does_not(rig, recorded):
    desk = rig("workstation")
    desk.publish()
    desk.run("a", {BASE: 1})
    desk.agent.close()
    path = desk.state_dir / "grants.json"
    record = json.loads(path.read_text())
    record["grants"][0]["nodes"] = ["/dev/vfio/48", *recorded, "/dev/vfio/vfio"]
    path.write_text(json.dumps(record))
    desk.restart_agent()
    desk.publish()
    if recorded:
        with pytest.raises(PreStartError, match="would get other devices"):
            desk.kubelet.pre_start(pod("a"))
    else:
        desk.kubelet.pre_start(pod("a"))
        assert [grant.pod for grant in desk.publishing.grants()] == ["tenant/a"]
