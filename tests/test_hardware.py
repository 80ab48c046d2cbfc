"""The table of GPUs, and what preview makes of it."""

import re

import pytest

from gpu_fabric import hardware
from gpu_fabric.spec import SpecError
from tests.spec.declarations import SHARED, pool


def shared(pci_id, **manager):
    return pool(devices={"ids": [pci_id]}, fabricManager=SHARED["fabricManager"] | manager)


def pinned(pci_id, version):
    return shared(pci_id, driver={"version": version, "os": "ubuntu24.04"})


@pytest.mark.parametrize(
    ("pci_id", "name", "board", "nvswitch", "audio"),
    [
        ("10de:1eb8", "T4", "PCIe", False, False),
        ("10de:2230", "RTX A6000", "PCIe", False, True),
        ("10de:2235", "A40", "PCIe", False, False),
        ("10de:233b", "H200 NVL", "PCIe", False, False),
        ("10de:2bb4", "RTX PRO 6000 Max-Q", "PCIe", False, True),
        ("10de:2bb5", "RTX PRO 6000 Server", "PCIe", False, False),
        ("10de:2901", "B200", "HGX B200", True, False),
        ("10de:3182", "B300", "HGX B300", True, False),
        ("10de:2342", "GH200", "Grace Hopper", False, False),
        # Also sold on boards of four, with no switch.
        ("10de:20b2", "A100", "HGX A100", None, False),
        ("10de:2330", "H100", "HGX H100", None, False),
        ("10de:2335", "H200", "HGX H200", None, False),
    ],
)
def test_a_row(pci_id, name, board, nvswitch, audio):
    assert hardware.GPUS[pci_id][:4] == (name, board, nvswitch, audio)


def test_every_row_agrees_with_itself_and_with_the_drivers_range_of_grace_ids():
    for pci_id, gpu in hardware.GPUS.items():
        assert re.fullmatch("10de:[0-9a-f]{4}", pci_id)
        assert pci_id not in hardware.AUXILIARY_IDS
        assert (gpu.oldest_driver or 0) <= (gpu.listed_driver or 999), pci_id
        # kernel-open/nvidia/detect-self-hosted.h
        assert gpu.on_grace == bool(re.fullmatch("10de:(2[39][4-7].|31[c-f].|31a1)", pci_id)), pci_id
        assert gpu.on_grace or not gpu.vfio_variant, pci_id
    assert all(hardware.GPUS[pci_id].vfio_variant for pci_id in hardware.KUBEVIRT_GRACE_IDS)


@pytest.mark.parametrize("pci_id", ["10de:2235", "10de:2321", "10de:2bb5", "10de:1eb0"])
def test_shared_mode_is_refused_on_a_card_that_has_no_nvswitch(pci_id):
    with pytest.raises(SpecError, match="NVSwitch"):
        shared(pci_id)


@pytest.mark.parametrize("pci_id", ["10de:2330", "10de:2329", "10de:230e", "10de:2941", "10de:3fff"])
def test_shared_mode_is_allowed_where_there_may_be_one(pci_id):
    assert shared(pci_id).devices.ids == (pci_id,)


def test_a_driver_is_refused_below_a_proven_floor_but_not_below_the_first_listing():
    with pytest.raises(SpecError, match="575"):
        pinned("10de:3182", "570.211.01")
    assert hardware.GPUS["10de:2335"].listed_driver == 550
    assert pinned("10de:2335", "535.288.01").fabric_manager.driver.version == "535.288.01"


def test_an_audio_function_is_no_unknown_gpu():
    assert hardware.unknown_ids(["10de:2230", "10de:1aef", "10de:3fff"]) == ["10de:3fff"]
