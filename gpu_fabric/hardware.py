"""What a PCI ID says about a GPU's board. An unknown ID says nothing: the node finds out."""

A100_IDS = frozenset({"10de:20b0", "10de:20b2", "10de:20f3", "10de:20bd"})  # with the A800
A100_SWITCH_ID = "10de:1af1"

# HGX GPUs, with the oldest driver branch that supports their board.
OLDEST_BRANCH = dict.fromkeys(A100_IDS, 450) | {"10de:2330": 525, "10de:2335": 525, "10de:2901": 570}

# T4, A100 PCIe (40 and 80 GB), H100 PCIe, GH200 (two models), L4, L40S.
WITHOUT_SWITCHES = frozenset(
    {"10de:1eb8", "10de:20f1", "10de:20b5", "10de:2331", "10de:2342", "10de:2348", "10de:27b8", "10de:26b9"}
)

A100_REFUSAL = (
    "Fabric Manager trains an A100's links when a partition is activated, which needs the GPUs on the host's driver "
    "and no reset afterwards; use mode full-passthrough"
)
PART_OF_BOARD_WARNING = (
    "a VM gets NVLink only if it has every GPU and every NVSwitch of an HGX board; "
    "for smaller VMs with NVLink, use mode shared-nvswitch"
)
