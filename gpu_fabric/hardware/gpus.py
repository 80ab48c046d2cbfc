"""NVIDIA's data-centre and professional GPUs from Turing on, by PCI ID.

Names are from the PCI database (pci.ids of 2026-08-22) and the driver's list: README.md and g_nv_name_released.h of
open-gpu-kernel-modules, at every tag from 515.43.04 to 595.45.04. `listed_driver` is empty where no tag lists the ID,
or already 515 does. Grace boards are from the driver's detect-self-hosted.h and Linux's nvgrace-gpu/main.c. GeForce,
TITAN, mining, automotive and unnamed engineering parts have no row.

`oldest_driver` is the Fabric Manager guide's minimum for an HGX board. For other Blackwell GPUs, which run only on the
open modules, it is the first branch with the chip in g_hal_archimpl.h. No source gives a floor for any other GPU.

An A100, H100 or H200 has one ID on a board of eight, with NVSwitches, and on one of four, without. An A40, L40 or L40S
ships with its display outputs off, and so counts as having no audio.
"""

from functools import partial
from typing import NamedTuple

HGX_A100 = "HGX A100"
GRACE_VFIO_MODULE = "nvgrace_gpu_vfio_pci"


class Gpu(NamedTuple):
    """One model of GPU."""

    name: str
    board: str
    nvswitch: bool | None
    """Whether its board has NVSwitches. None where the ID does not tell."""
    audio: bool = False
    """Whether its card, as shipped, may have an audio or USB function beside the GPU."""
    oldest_driver: int | None = None
    """No older driver branch can run it, or for an HGX GPU its NVSwitches. None where no source proves a floor."""
    listed_driver: int | None = None
    """The first branch that lists its ID. The driver goes by the chip, so an older one may run it too."""
    vfio_variant: str | None = None
    """The module without which a guest cannot reach its memory, where that is coherent with the CPU's."""

    @property
    def on_hgx(self) -> bool:
        return self.board.startswith("HGX")

    @property
    def on_grace(self) -> bool:
        """Whether it shares a module with a Grace CPU, so that its host is arm64."""
        return self.board.startswith("Grace")


_DATA_CENTRE = partial(Gpu, board="PCIe", nvswitch=False)
_WORKSTATION = partial(Gpu, board="PCIe", nvswitch=False, audio=True)
_MOBILE = partial(Gpu, board="mobile", nvswitch=False, audio=True)  # laptops and embedded modules
_INTEGRATED = partial(Gpu, board="integrated", nvswitch=False, audio=True)
_UNKNOWN = partial(Gpu, board="unknown", nvswitch=None)
# These also come as boards of four GPUs, which have the same IDs and no switch.
_HGX_A100 = partial(Gpu, board=HGX_A100, nvswitch=None, oldest_driver=450)
_HGX_H100 = partial(Gpu, board="HGX H100", nvswitch=None, oldest_driver=525)
_HGX_H200 = partial(Gpu, board="HGX H200", nvswitch=None, oldest_driver=525)
_HGX_H20 = partial(Gpu, board="HGX H20", nvswitch=True, oldest_driver=525)
_HGX_B200 = partial(Gpu, board="HGX B200", nvswitch=True, oldest_driver=570)
_HGX_B300 = partial(Gpu, board="HGX B300", nvswitch=True, oldest_driver=575)
_GRACE_HOPPER = partial(Gpu, board="Grace Hopper", nvswitch=False)
_GRACE_BLACKWELL = partial(Gpu, board="Grace Blackwell", nvswitch=None)  # a rack has switches, in trays of their own

GPUS = {
    # Turing
    "10de:1e35": _DATA_CENTRE("T10"),
    "10de:1e37": _DATA_CENTRE("T10"),
    "10de:1e38": _DATA_CENTRE("T40"),
    "10de:1e78": _DATA_CENTRE("Quadro RTX 6000/8000 passive"),
    "10de:1eb4": _DATA_CENTRE("T4G"),
    "10de:1eb8": _DATA_CENTRE("T4"),
    "10de:1e30": _WORKSTATION("Quadro RTX 6000/8000"),
    "10de:1e36": _WORKSTATION("Quadro RTX 6000"),
    "10de:1eb0": _WORKSTATION("Quadro RTX 5000"),
    "10de:1eb1": _WORKSTATION("Quadro RTX 4000"),
    "10de:1fb0": _WORKSTATION("T1000"),
    "10de:1fb1": _WORKSTATION("T600"),
    "10de:1fb2": _WORKSTATION("T400"),
    "10de:1ff0": _WORKSTATION("T1000 8GB"),
    "10de:1ff2": _WORKSTATION("T400 4GB"),
    "10de:1eb5": _MOBILE("Quadro RTX 5000"),
    "10de:1eb6": _MOBILE("Quadro RTX 4000"),
    "10de:1ef5": _MOBILE("Quadro RTX 5000"),
    "10de:1f36": _MOBILE("Quadro RTX 3000"),
    "10de:1f76": _MOBILE("Quadro RTX 3000"),
    "10de:1fb6": _MOBILE("T600"),
    "10de:1fb7": _MOBILE("T550"),
    "10de:1fb8": _MOBILE("Quadro T2000"),
    "10de:1fb9": _MOBILE("Quadro T1000"),
    "10de:1fba": _MOBILE("T600"),
    "10de:1fbb": _MOBILE("T500"),
    "10de:1fbc": _MOBILE("T1200"),
    "10de:1ff9": _MOBILE("Quadro T1000"),
    # Ampere
    "10de:20b0": _HGX_A100("A100"),
    "10de:20b2": _HGX_A100("A100"),
    "10de:20b3": _HGX_A100("A100"),
    "10de:20b6": _HGX_A100("A100"),
    "10de:20bd": _HGX_A100("A800", listed_driver=535),
    "10de:20f0": _HGX_A100("A100"),
    "10de:20f2": _HGX_A100("A100"),
    "10de:20f3": _HGX_A100("A800"),
    "10de:20b1": _DATA_CENTRE("A100"),
    "10de:20b5": _DATA_CENTRE("A100"),
    "10de:20b7": _DATA_CENTRE("A30"),
    "10de:20b8": _DATA_CENTRE("A100X"),
    "10de:20b9": _DATA_CENTRE("A30X"),
    "10de:20f1": _DATA_CENTRE("A100"),
    "10de:20f5": _DATA_CENTRE("A800"),
    "10de:20f6": _DATA_CENTRE("A800"),
    "10de:20fd": _DATA_CENTRE("AX800", listed_driver=535),
    "10de:2235": _DATA_CENTRE("A40"),
    "10de:2236": _DATA_CENTRE("A10"),
    "10de:2237": _DATA_CENTRE("A10G"),
    "10de:2238": _DATA_CENTRE("A10M"),
    "10de:25b6": _DATA_CENTRE("A2/A16"),
    "10de:20be": _UNKNOWN("GRID A100A"),
    "10de:20bf": _UNKNOWN("GRID A100B"),
    "10de:2230": _WORKSTATION("RTX A6000"),
    "10de:2231": _WORKSTATION("RTX A5000"),
    "10de:2232": _WORKSTATION("RTX A4500"),
    "10de:2233": _WORKSTATION("RTX A5500"),
    "10de:24b0": _WORKSTATION("RTX A4000"),
    "10de:24b1": _WORKSTATION("RTX A4000H"),
    "10de:2531": _WORKSTATION("RTX A2000"),
    "10de:2571": _WORKSTATION("RTX A2000 12GB"),
    "10de:25b0": _WORKSTATION("RTX A1000", listed_driver=550),
    "10de:25b2": _WORKSTATION("RTX A400", listed_driver=550),
    "10de:2438": _MOBILE("RTX A5500"),
    "10de:24b6": _MOBILE("RTX A5000"),
    "10de:24b7": _MOBILE("RTX A4000"),
    "10de:24b8": _MOBILE("RTX A3000"),
    "10de:24b9": _MOBILE("RTX A3000 12GB"),
    "10de:24ba": _MOBILE("RTX A4500"),
    "10de:24bb": _MOBILE("RTX A3000 12GB"),
    "10de:24fa": _MOBILE("RTX A4500"),
    "10de:25b5": _MOBILE("RTX A4"),
    "10de:25b8": _MOBILE("RTX A2000"),
    "10de:25b9": _MOBILE("RTX A1000"),
    "10de:25ba": _MOBILE("RTX A2000 8GB"),
    "10de:25bb": _MOBILE("RTX A500"),
    "10de:25bc": _MOBILE("RTX A1000 6GB", listed_driver=525),
    "10de:25bd": _MOBILE("RTX A500", listed_driver=525),
    "10de:25f9": _MOBILE("RTX A1000"),
    "10de:25fa": _MOBILE("RTX A2000"),
    "10de:25fb": _MOBILE("RTX A500"),
    # Ada Lovelace
    "10de:26b5": _DATA_CENTRE("L40", listed_driver=525),
    "10de:26b7": _DATA_CENTRE("L20"),
    "10de:26b8": _DATA_CENTRE("L40G", listed_driver=525),
    "10de:26b9": _DATA_CENTRE("L40S", listed_driver=535),
    "10de:26ba": _DATA_CENTRE("L20", listed_driver=535),
    "10de:26bb": _DATA_CENTRE("L30"),
    "10de:26f5": _DATA_CENTRE("L40 CNX"),
    "10de:27b6": _DATA_CENTRE("L2", listed_driver=535),
    "10de:27b7": _DATA_CENTRE("L16"),
    "10de:27b8": _DATA_CENTRE("L4", listed_driver=525),
    "10de:26b1": _WORKSTATION("RTX 6000 Ada", listed_driver=525),
    "10de:26b2": _WORKSTATION("RTX 5000 Ada", listed_driver=535),
    "10de:26b3": _WORKSTATION("RTX 5880 Ada", listed_driver=535),
    "10de:27b0": _WORKSTATION("RTX 4000 SFF Ada", listed_driver=525),
    "10de:27b1": _WORKSTATION("RTX 4500 Ada", listed_driver=535),
    "10de:27b2": _WORKSTATION("RTX 4000 Ada", listed_driver=535),
    "10de:28b0": _WORKSTATION("RTX 2000 Ada", listed_driver=550),
    "10de:2730": _MOBILE("RTX 5000 Ada", listed_driver=525),
    "10de:2770": _MOBILE("RTX 5000 Ada", listed_driver=525),
    "10de:27ba": _MOBILE("RTX 4000 Ada", listed_driver=525),
    "10de:27bb": _MOBILE("RTX 3500 Ada", listed_driver=525),
    "10de:27fa": _MOBILE("RTX 4000 Ada"),
    "10de:27fb": _MOBILE("RTX 3500 Ada", listed_driver=535),
    "10de:2838": _MOBILE("RTX 3000 Ada", listed_driver=525),
    "10de:2878": _MOBILE("RTX 3000 Ada"),
    "10de:28b8": _MOBILE("RTX 2000 Ada", listed_driver=525),
    "10de:28b9": _MOBILE("RTX 1000 Ada", listed_driver=535),
    "10de:28ba": _MOBILE("RTX 500 Ada", listed_driver=535),
    "10de:28bb": _MOBILE("RTX 500 Ada", listed_driver=535),
    "10de:28f8": _MOBILE("RTX 2000 Ada", listed_driver=525),
    # Hopper
    "10de:2324": _HGX_H100("H800", listed_driver=525),
    "10de:2330": _HGX_H100("H100", listed_driver=525),
    "10de:2336": _HGX_H100("H100", listed_driver=525),
    "10de:2337": _HGX_H100("H100", listed_driver=550),
    "10de:2338": _HGX_H100("H100"),
    "10de:2339": _HGX_H100("H100", listed_driver=525),
    "10de:2335": _HGX_H200("H200", listed_driver=550),
    "10de:2329": _HGX_H20("H20", listed_driver=535),
    "10de:232c": _HGX_H20("H20", listed_driver=535),
    "10de:2313": _DATA_CENTRE("H100 CNX"),
    "10de:2321": _DATA_CENTRE("H100 NVL", listed_driver=535),
    "10de:2322": _DATA_CENTRE("H800", listed_driver=525),
    "10de:2331": _DATA_CENTRE("H100", listed_driver=520),
    "10de:233a": _DATA_CENTRE("H800 NVL", listed_driver=535),
    "10de:233b": _DATA_CENTRE("H200 NVL", listed_driver=565),
    "10de:230c": _UNKNOWN("H20 NVL16"),
    "10de:230e": _UNKNOWN("H20 NVL16", listed_driver=570),
    "10de:2328": _UNKNOWN("H20B"),
    "10de:233d": _UNKNOWN("H100"),
    "10de:2342": _GRACE_HOPPER("GH200", listed_driver=535, vfio_variant=GRACE_VFIO_MODULE),
    "10de:2345": _GRACE_HOPPER("GH200", vfio_variant=GRACE_VFIO_MODULE),
    "10de:2348": _GRACE_HOPPER("GH200", listed_driver=565, vfio_variant=GRACE_VFIO_MODULE),
    "10de:237e": _GRACE_HOPPER("H100 GH3"),
    # Blackwell
    "10de:2901": _HGX_B200("B200", listed_driver=570),
    "10de:2909": _HGX_B200("B200"),
    "10de:3182": _HGX_B300("B300", listed_driver=580),
    "10de:2920": _UNKNOWN("B100", oldest_driver=560),
    "10de:29bc": _UNKNOWN("B100", oldest_driver=560),
    "10de:2941": _GRACE_BLACKWELL("GB200", oldest_driver=560, listed_driver=570, vfio_variant=GRACE_VFIO_MODULE),
    "10de:31a1": _GRACE_BLACKWELL("GB300 Max-Q", oldest_driver=575),
    "10de:31c2": _GRACE_BLACKWELL("GB300", oldest_driver=575, listed_driver=580, vfio_variant=GRACE_VFIO_MODULE),
    "10de:31c3": _GRACE_BLACKWELL("GB300", oldest_driver=575),
    "10de:2e12": _INTEGRATED("GB10", oldest_driver=575, listed_driver=580),
    "10de:2bb5": _DATA_CENTRE("RTX PRO 6000 Server", oldest_driver=570, listed_driver=575),
    "10de:2bb9": _DATA_CENTRE("RTX 6000D", oldest_driver=570, listed_driver=580),
    "10de:2c3a": _DATA_CENTRE("RTX PRO 4500 Server", oldest_driver=570, listed_driver=580),
    "10de:2bb1": _WORKSTATION("RTX PRO 6000", oldest_driver=570, listed_driver=570),
    "10de:2bb2": _WORKSTATION("RTX PRO 6000D", oldest_driver=570, listed_driver=580),
    "10de:2bb3": _WORKSTATION("RTX PRO 5000", oldest_driver=570, listed_driver=570),
    "10de:2bb4": _WORKSTATION("RTX PRO 6000 Max-Q", oldest_driver=570, listed_driver=570),
    "10de:2bbc": _WORKSTATION("RTX PRO 6000D Max-Q", oldest_driver=570, listed_driver=580),
    "10de:2c31": _WORKSTATION("RTX PRO 4500", oldest_driver=570, listed_driver=570),
    "10de:2c33": _WORKSTATION("RTX PRO 4000 SFF", oldest_driver=570, listed_driver=570),
    "10de:2c34": _WORKSTATION("RTX PRO 4000", oldest_driver=570, listed_driver=570),
    "10de:2d30": _WORKSTATION("RTX PRO 2000", oldest_driver=570, listed_driver=570),
    "10de:2c38": _MOBILE("RTX PRO 5000", oldest_driver=570, listed_driver=570),
    "10de:2c39": _MOBILE("RTX PRO 4000", oldest_driver=570, listed_driver=570),
    "10de:2c77": _MOBILE("RTX PRO 5000", oldest_driver=570, listed_driver=580),
    "10de:2c79": _MOBILE("RTX PRO 4000", oldest_driver=570, listed_driver=570),
    "10de:2d39": _MOBILE("RTX PRO 2000", oldest_driver=570, listed_driver=570),
    "10de:2d79": _MOBILE("RTX PRO 2000", oldest_driver=570, listed_driver=570),
    "10de:2db8": _MOBILE("RTX PRO 1000", oldest_driver=570, listed_driver=570),
    "10de:2db9": _MOBILE("RTX PRO 500", oldest_driver=570, listed_driver=570),
    "10de:2df9": _MOBILE("RTX PRO 500", oldest_driver=570, listed_driver=570),
    "10de:2f38": _MOBILE("RTX PRO 3000", oldest_driver=570, listed_driver=570),
}
