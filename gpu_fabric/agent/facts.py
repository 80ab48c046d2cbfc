"""Which GPUs a pool takes on a node, counting those that have left the bus."""

import contextlib
from collections.abc import Collection, Iterable

from gpu_fabric import pci
from gpu_fabric.agent.gpus.roster import Roster
from gpu_fabric.agent.step import NodeFacts
from gpu_fabric.api.gpu_node import GpuNodeSpec, GpuNote
from gpu_fabric.host import Host
from gpu_fabric.plan.node_plan import GpuGroup
from gpu_fabric.plan.selection import selection_of


def facts_of(
    host: Host, inventory: pci.Inventory, roster: Roster, group: GpuGroup, spec: GpuNodeSpec, held: Collection[str]
) -> NodeFacts:
    # Selected among all that the node has shown, so that losing a GPU changes nothing about the others.
    shown = roster.with_absent(inventory)
    selection = selection_of(group, shown)
    wanted = pci.select(shown, selection)
    cordons, retired = _by_address(spec.cordons), _by_address(spec.retired)

    cards = tuple(card for each in wanted.cards if (card := inventory.card_of(each.address)))
    refusals = tuple(
        notice
        for notice in wanted.refusals
        if not (notice.reason is pci.Reason.NO_SUCH_DEVICE and notice.address in retired)
    )
    selected = pci.Selected(cards, wanted.companions, refusals)
    gone = [card for card in wanted.cards if not inventory.card_of(card.address)]
    gone_gpus = {card.address for card in gone if card.kind is pci.Kind.GPU}
    has_enough = group.count is not None and len(selected.gpus) >= group.count - len(gone_gpus & retired.keys())
    # A retired GPU that was never seen stands for one that `count` asks for.
    given_up = {a for a in retired if a not in shown.functions or any(card.address == a for card in gone)}
    given_up = given_up.union(gone_gpus if has_enough else ()).difference(held)
    return NodeFacts(
        host,
        inventory,
        selected,
        whole_board=selection.nvswitches,
        absent=tuple(card.address for card in gone if card.address not in given_up),
        given_up=frozenset(given_up),
        cordons=cordons,
        excused=frozenset({*roster.served_under(group.binder), *cordons}),
    )


def _by_address(notes: Iterable[GpuNote]) -> dict[str, str]:
    found = {}
    for note in notes:
        address = note.address
        with contextlib.suppress(ValueError):  # it then names no GPU, and is warned of as such
            address = pci.normalize_address(address)
        found[address] = note.reason
    return found
