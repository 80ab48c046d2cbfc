"""One reading of one function's health. It writes nothing and resets nothing, so it is safe under a VM.

A single bad reading proves little: whoever acts on it repeats it first.
"""

from collections.abc import Mapping
from typing import NamedTuple

from gpu_fabric.host import BlockedError, Host
from gpu_fabric.pci.inventory import DEVICES, bridges_above, natural
from gpu_fabric.pci.report import Notice, Reason

# The command and status registers, which have reserved bits. The vendor ID would not do: a VF's reads as all ones.
_COMMAND_OFFSET, _ALL_ONES = 4, b"\xff\xff"
_ANSWER_SECONDS = 1
_WIDTHS = (1, 2, 4, 8, 12, 16, 32)  # a link that is down shows 0, and a function that is dead 63
_ATTEMPTS, _PAUSE_SECONDS = 3, 0.1


class Link(NamedTuple):
    """The PCIe link of a card, in lanes."""

    width: int
    most: int  # what both of its ends could do

    @property
    def narrowed(self) -> bool:
        return self.width < self.most


class Health(NamedTuple):
    """What a function shows at one moment. None means that it does not tell, which proves nothing."""

    address: str
    present: bool
    reachable: bool | None
    asleep: bool
    fatal_errors: Mapping[str, int]  # of the function and the bridges above it, each since it was enumerated
    link: Link | None


def read_health(host: Host, address: str, *, wake: bool = True) -> Health:
    """Read a function once. That powers up one whose power is cut, so without `wake` such a one is not asked."""
    folder = f"{DEVICES}/{address}"
    if not host.exists(folder):
        return Health(address, present=False, reachable=None, asleep=False, fatal_errors={}, link=None)
    asleep = host.read(f"{folder}/power/runtime_status") == "suspended"
    spared = asleep and not wake and host.read(f"{folder}/power_state") == "D3cold"
    reachable = None if spared else _answers(host, address)
    bridges = bridges_above(host, address)
    counts = {each: count for each in (address, *bridges) if (count := _fatal_errors(host, each)) is not None}
    link = _link(host, address, bridges[0] if bridges else None) if reachable else None
    return Health(address, True, reachable, asleep, counts, link)


def stays_unreachable(host: Host, address: str) -> bool:
    """Whether a function fails several readings in a row. For a command, which cannot come back later."""
    for attempt in range(_ATTEMPTS):
        if attempt:
            host.clock.sleep(_PAUSE_SECONDS)
        if _answers(host, address) is not False:
            return False
    return True


def _answers(host: Host, address: str) -> bool | None:
    try:
        word = host.read_register(f"{DEVICES}/{address}/config", _COMMAND_OFFSET, 2, timeout=_ANSWER_SECONDS)
    except BlockedError:  # the kernel holds readers back during a reset, which can last a minute on a dying card
        return False
    return word != _ALL_ONES if word else None


def _fatal_errors(host: Host, address: str) -> int | None:
    folder = f"{DEVICES}/{address}"
    # The kernel will not ask a card about its fatal error, so it counts that only in the total of the root port.
    total = natural(host.read(f"{folder}/aer_rootport_total_err_fatal"))
    own = natural((host.read(f"{folder}/aer_dev_fatal") or "").partition("TOTAL_ERR_FATAL ")[2])
    return max((count for count in (total, own) if count is not None), default=None)


def _link(host: Host, address: str, port: str | None) -> Link | None:
    def lanes(of: str, name: str) -> int | None:
        number = natural(host.read(f"{DEVICES}/{of}/{name}_link_width"))
        return number if number in _WIDTHS else None

    width, most = lanes(address, "current"), lanes(address, "max")
    if width is None or most is None:
        return None
    return Link(width, min(most, (port and lanes(port, "max")) or most))


def missing(address: str) -> Notice:
    return Notice(
        address,
        Reason.GPU_MISSING,
        f"{address} is gone from the PCI bus. Look for the cause in the kernel log, then power-cycle the node or "
        "replace the GPU.",
    )


def unreachable(address: str) -> Notice:
    return Notice(
        address,
        Reason.GPU_UNREACHABLE,
        f"{address} does not answer: its configuration space reads as all ones. Look for the cause in the kernel "
        "log, and power-cycle the node once it is idle.",
    )


def fatal_error(address: str, where: str) -> Notice:
    subject = address if where == address else f"The bridge {where}, above {address},"
    return Notice(
        address,
        Reason.FATAL_PCIE_ERROR,
        f"{subject} has counted a fatal PCIe error. The kernel log's AER lines name the device that sent it; if it "
        "recurs, reseat or replace that card.",
    )


def narrowed(address: str, width: int, expected: int) -> Notice:
    return Notice(
        address,
        Reason.LINK_NARROWED,
        f"The PCIe link of {address} has {width} of {expected} lanes. Unless the slot is wired so, reseat the card "
        "or its riser.",
    )
