"""What a PCI ID says about a GPU and its board. An unknown ID says nothing: the node finds out."""

from collections.abc import Iterable

from gpu_fabric.hardware.gpus import GPUS as GPUS
from gpu_fabric.hardware.gpus import GRACE_VFIO_MODULE as GRACE_VFIO_MODULE
from gpu_fabric.hardware.gpus import HGX_A100 as HGX_A100
from gpu_fabric.hardware.gpus import Gpu as Gpu

A100_SWITCH_ID = "10de:1af1"
SWITCH_IDS = (A100_SWITCH_ID, "10de:22a3")
_CONNECTX_7_ID = "15b3:1021"  # manages the switches of an HGX B200
# The audio, USB and USB-C functions of NVIDIA's cards, from Maxwell on.
_AUXILIARY_DEVICES = (
    "0fb0 0fb8 0fb9 0fba 0fbb 0fbc 10ef 10f0 10f1 10f2 10f7 10f8 10f9 10fa 1ad6 1ad7 1ad8 1ad9 1ada 1adb 1aeb 1aec "
    "1aed 1aef 228b 228e 2291 22ba 22bb 22bc 22bd 22be 22e8 22e9 22ea 22eb 22ec 2f80"
)
AUXILIARY_IDS = frozenset(f"10de:{device}" for device in _AUXILIARY_DEVICES.split())
# The Grace GPUs that KubeVirt 1.9 can give a guest (pkg/util/hardware/grace.go).
KUBEVIRT_GRACE_IDS = frozenset({"10de:2342", "10de:2348", "10de:2941"})

A100_REFUSAL = (
    "Fabric Manager trains an A100's links when a partition is activated, which needs the GPUs on the host's driver "
    "and no reset afterwards; use mode full-passthrough"
)
PART_OF_BOARD_WARNING = (
    "a VM gets NVLink only if it has every GPU and every NVSwitch of an HGX board; "
    "with less, CUDA fails with error 802, unless the VM has one GPU and its driver has NVreg_NvLinkDisable=1; "
    "set wholeBoard to admit only whole boards, or for smaller VMs with NVLink use mode shared-nvswitch"
)


def known_gpus(ids: Iterable[str] | None) -> dict[str, Gpu]:
    """The rows of those IDs that have one."""
    return {pci_id: GPUS[pci_id] for pci_id in ids or () if pci_id in GPUS}


def unknown_ids(ids: Iterable[str] | None) -> list[str]:
    """Those IDs that have no row, and are not a card's audio or USB function."""
    return [pci_id for pci_id in ids or () if pci_id not in GPUS and pci_id not in AUXILIARY_IDS]


def switch_counts(ids: Iterable[str] | None) -> tuple[int, ...]:
    """How many NVSwitches, or ConnectX-7 functions in their place, an HGX board of these GPUs can have."""
    boards = {gpu.board for gpu in known_gpus(ids).values() if gpu.on_hgx}
    return tuple(sorted({6 if board == HGX_A100 else 4 for board in boards} or {4, 6}))


def all_on_grace(ids: Iterable[str] | None) -> bool:
    """Whether the IDs select Grace GPUs and nothing else."""
    return {pci_id in GPUS and GPUS[pci_id].on_grace for pci_id in ids or ()} == {True}


def model_name(pci_id: str) -> str | None:
    return GPUS[pci_id].name if pci_id in GPUS else "ConnectX-7" if pci_id == _CONNECTX_7_ID else None
