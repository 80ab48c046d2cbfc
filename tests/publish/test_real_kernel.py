"""CDI files against a real kernel's device nodes. It is built without iommufd, so only groups are covered."""

import pytest

from tests import vmlab
from tests.publish import cdi_rules

pytestmark = pytest.mark.vm

CARDS = {
    "example.com/gpu=pci-0000-01-00.0": [f"0000:01:00.{n}" for n in range(4)],
    "example.com/gpu=pci-0000-02-00.0": ["0000:02:00.0", "0000:02:00.1"],
    "example.com/gpu=pci-0000-03-00.0": ["0000:03:00.0"],
    "example.com/gpu=pci-0000-04-00.0": ["0000:04:00.0"],
    "example.com/gpu-nvswitch=pci-0000-05-00.0": ["0000:05:00.0"],
}


def test_each_cdi_device_leads_to_its_whole_card_and_to_nothing_else():
    vmlab.require()
    with vmlab.boot("mixed", kernel="6.12") as guest:
        seen = guest.call("tests.publish.in_guest", "grant_everything")
    paths = cdi_rules.resolve(seen["specs"])
    assert seen["grants"].keys() == CARDS.keys()
    for name, functions in CARDS.items():
        assert sorted([*paths[name], "/dev/vfio/vfio"]) == seen["grants"][name]
        assert sorted(address for path in paths[name] for address in seen["nodes"][path]) == functions
