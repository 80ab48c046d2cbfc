"""The emulated host, booted with what was rendered."""

import json
import re

import pytest

from gpu_fabric.node_image import render
from tests import vmlab
from tests.node_image.helpers import files, pool

pytestmark = pytest.mark.vm


def rendered():
    """The kernel arguments and modules as the files on an Ubuntu node hold them."""
    written = files(render(pool("ubuntu", {"cpu": "intel", "vfioIds": ["10de:1aef"]})).data)
    arguments = re.search(r'\} (.*)"', written["/etc/default/grub.d/99-gpu-fabric.cfg"])[1]
    return arguments, " ".join(written["/etc/modules-load.d/gpu-fabric.conf"].split())


def test_doctor_passes():
    vmlab.require()
    arguments, modules = rendered()
    # Off comes first, so that only the rendered arguments can turn the IOMMU on.
    with vmlab.boot("audio,gpu", append=f"intel_iommu=off {arguments}", drivers=False) as guest:
        guest.run(f"modprobe -a {modules} && modprobe -a nvidia siblings", check=True)
        report = json.loads(guest.run("gpu-fabric doctor --json", check=True).stdout)
        audio_driver = guest.run("readlink /sys/bus/pci/devices/0000:01:00.1/driver").stdout
    assert (report["ready"], report["refusals"]) == (True, [])
    assert audio_driver.endswith("/vfio-pci\n")


def test_doctor_names_the_argument_that_turned_the_iommu_off():
    vmlab.require()
    arguments, modules = rendered()
    append = arguments.replace("intel_iommu=on", "intel_iommu=off")
    done = vmlab.run(f"modprobe -a {modules}; gpu-fabric doctor", "gpu", append=append)
    assert done.returncode == 1
    assert "intel_iommu=off" in done.stdout
