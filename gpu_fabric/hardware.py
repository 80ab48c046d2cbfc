"""What a PCI ID says about a GPU and its board. An unknown ID says nothing: the node finds out."""

from collections.abc import Iterable
from typing import NamedTuple


class Gpu(NamedTuple):
    """One model of GPU."""

    name: str
    board: str
    nvswitch: bool | None
    """Whether its host has NVSwitches. None for a rack-scale system, which nothing here rules on."""
    audio: bool = False
    """Whether its card has an audio or USB function beside the GPU."""
    oldest_driver: int | None = None
    """The oldest driver branch that supports its HGX board."""
    vfio_variant: str | None = None
    """The module without which a guest cannot reach its memory, where that is coherent with the CPU's."""


HGX_A100 = "HGX A100"
GRACE_VFIO_MODULE = "nvgrace_gpu_vfio_pci"

GPUS = {
    "10de:1eb8": Gpu("T4", "PCIe", nvswitch=False),
    "10de:20b0": Gpu("A100", HGX_A100, nvswitch=True, oldest_driver=450),
    "10de:20b2": Gpu("A100", HGX_A100, nvswitch=True, oldest_driver=450),
    "10de:20b5": Gpu("A100", "PCIe", nvswitch=False),
    "10de:20bd": Gpu("A800", HGX_A100, nvswitch=True, oldest_driver=450),
    "10de:20f1": Gpu("A100", "PCIe", nvswitch=False),
    "10de:20f3": Gpu("A800", HGX_A100, nvswitch=True, oldest_driver=450),
    "10de:2330": Gpu("H100", "HGX H100", nvswitch=True, oldest_driver=525),
    "10de:2331": Gpu("H100", "PCIe", nvswitch=False),
    "10de:2335": Gpu("H200", "HGX H200", nvswitch=True, oldest_driver=525),
    "10de:2342": Gpu("GH200", "Grace Hopper", nvswitch=False, vfio_variant=GRACE_VFIO_MODULE),
    "10de:2345": Gpu("GH200", "Grace Hopper", nvswitch=False, vfio_variant=GRACE_VFIO_MODULE),
    "10de:2348": Gpu("GH200", "Grace Hopper", nvswitch=False, vfio_variant=GRACE_VFIO_MODULE),
    "10de:26b9": Gpu("L40S", "PCIe", nvswitch=False),
    "10de:27b8": Gpu("L4", "PCIe", nvswitch=False),
    "10de:2901": Gpu("B200", "HGX B200", nvswitch=True, oldest_driver=570),
    "10de:2941": Gpu("GB200", "Grace Blackwell", nvswitch=None, vfio_variant=GRACE_VFIO_MODULE),
    "10de:31c2": Gpu("GB300", "Grace Blackwell", nvswitch=None, vfio_variant=GRACE_VFIO_MODULE),
}

A100_SWITCH_ID = "10de:1af1"
_CONNECTX_7_ID = "15b3:1021"  # manages the switches of an HGX B200
# The audio, USB and USB-C functions of NVIDIA's cards, from Maxwell on.
_AUXILIARY_DEVICES = (
    "0fb0 0fb8 0fb9 0fba 0fbb 0fbc 10ef 10f0 10f1 10f2 10f7 10f8 10f9 10fa 1ad6 1ad7 1ad8 1ad9 1ada 1adb 1aeb 1aec "
    "1aed 1aef 228b 228e 2291 22ba 22bb 22bc 22bd 22be 22e8 22e9 22ea 22eb 22ec"
)
AUXILIARY_IDS = frozenset(f"10de:{device}" for device in _AUXILIARY_DEVICES.split())

A100_REFUSAL = (
    "Fabric Manager trains an A100's links when a partition is activated, which needs the GPUs on the host's driver "
    "and no reset afterwards; use mode full-passthrough"
)
PART_OF_BOARD_WARNING = (
    "a VM gets NVLink only if it has every GPU and every NVSwitch of an HGX board; "
    "for smaller VMs with NVLink, use mode shared-nvswitch"
)


def known_gpus(ids: Iterable[str] | None) -> dict[str, Gpu]:
    """The rows of those IDs that have one."""
    return {pci_id: GPUS[pci_id] for pci_id in ids or () if pci_id in GPUS}


def model_name(pci_id: str) -> str | None:
    return GPUS[pci_id].name if pci_id in GPUS else "ConnectX-7" if pci_id == _CONNECTX_7_ID else None
