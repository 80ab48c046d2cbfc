"""Which cards a user means."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from gpu_fabric.pci.address import normalize_address, normalize_id
from gpu_fabric.pci.inventory import Card, Function, Inventory, Kind
from gpu_fabric.pci.report import Notice, Reason

__all__ = ["Selected", "Selection", "select"]


class _SelectionFields(NamedTuple):
    ids: tuple[str, ...]
    addresses: tuple[str, ...]
    nvswitches: bool
    allow_boot_display: bool


class Selection(_SelectionFields):
    """The cards with a function that has one of `ids` or `addresses`; with neither, every NVIDIA GPU.

    `nvswitches` adds the host's NVSwitches, if it has any. Raises ValueError for a malformed ID or address.
    """

    __slots__ = ()

    def __new__(
        cls,
        ids: Sequence[str] = (),
        addresses: Sequence[str] = (),
        nvswitches: bool = False,
        allow_boot_display: bool = False,
    ) -> Self:
        ids = tuple(dict.fromkeys(map(normalize_id, ids)))
        addresses = tuple(dict.fromkeys(map(normalize_address, addresses)))
        return super().__new__(cls, ids, addresses, nvswitches, allow_boot_display)


class Selected(NamedTuple):
    """What a `Selection` matches on one host."""

    cards: tuple[Card, ...]
    companions: tuple[Function, ...]  # other vendors' functions, named by address, in a selected card's IOMMU group
    refusals: tuple[Notice, ...]

    @property
    def functions(self) -> tuple[Function, ...]:
        return (*(function for card in self.cards for function in card.functions), *self.companions)

    @property
    def addresses(self) -> tuple[str, ...]:
        """Every function that `bind` would put on vfio."""
        return tuple(function.address for function in self.functions)

    @property
    def gpus(self) -> tuple[Function, ...]:
        return tuple(function for function in self.functions if function.kind is Kind.GPU)

    @property
    def nvswitches(self) -> tuple[Function, ...]:
        return tuple(function for function in self.functions if function.kind is Kind.NVSWITCH)


def select(inventory: Inventory, selection: Selection) -> Selected:
    """Resolve a selection. What it names and the host cannot give is listed in `refusals`."""
    ids, addresses = set(selection.ids), set(selection.addresses)

    def named(card: Card) -> bool:
        if not ids and not addresses:
            return card.kind is Kind.GPU
        return any(function.id in ids or function.address in addresses for function in card.functions)

    with_switches = selection.nvswitches and any(map(named, inventory.cards))
    cards = tuple(card for card in inventory.cards if named(card) or (with_switches and card.kind is Kind.NVSWITCH))
    groups = {function.group for card in cards for function in card.functions} - {None}

    companions, refusals = [], []
    for address in selection.addresses:
        function = inventory.functions.get(address)
        if function is None:
            message = f"There is no PCI function at {address}. {_choices(inventory)}"
            refusals.append(Notice(address, Reason.NO_SUCH_DEVICE, message))
        elif inventory.card_of(address):
            continue
        elif function.group in groups and function.kind is not Kind.BRIDGE:
            companions.append(function)
        else:
            what = "an SR-IOV virtual function" if function.kind is Kind.VF else "not part of an NVIDIA GPU or NVSwitch"
            message = f"{address} ({function.id}) is {what}. {_choices(inventory)}"
            refusals.append(Notice(address, Reason.NOT_A_GPU, message))
    if not cards and not refusals:
        problem = f"No card has the ID {' or '.join(selection.ids)}." if ids else "Nothing to select."
        refusals.append(Notice(None, Reason.NO_MATCH, f"{problem} {_choices(inventory)}"))
    return Selected(cards, tuple(companions), tuple(refusals))


def _choices(inventory: Inventory) -> str:
    if not inventory.gpus:
        return "This host has no NVIDIA GPU: check that it is the right host, with `lspci -d 10de:`."
    listed = ", ".join(f"{gpu.address} ({gpu.id})" for gpu in inventory.gpus[:16])
    return f"Choose from this host's GPUs: {listed}."
