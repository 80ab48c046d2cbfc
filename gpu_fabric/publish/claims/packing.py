"""Which partition to give out, and how much of a board can be promised. Pure functions."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence

Table = Mapping[int, frozenset[str]]
"""The PCI addresses of each partition, by its ID."""


def without(table: Table, taken: Collection[str]) -> dict[int, frozenset[str]]:
    return {number: members for number, members in table.items() if members.isdisjoint(taken)}


def best_fit(candidates: Iterable[int], free: Table) -> int | None:
    """The candidate that spoils the fewest large free partitions."""

    def cost(number: int) -> tuple[list[int], int]:
        spoilt = [len(members) for members in free.values() if not members.isdisjoint(free[number])]
        return sorted(spoilt, reverse=True), number

    return min(candidates, key=cost, default=None)


def first_fit_order(table: Table, taken: Collection[str]) -> list[str]:
    """The table's GPUs, ordered so that the first partition of a size that is free is also its best fit.

    GPUs come first whose largest free partition is smallest. The GPUs of each free partition stand together.
    """
    free = without(table, taken)

    def rank(address: str) -> tuple[float, list[tuple[int, list[str]]], str]:
        around = sorted((members for members in table.values() if address in members), key=len, reverse=True)
        room = max((len(members) for members in free.values() if address in members), default=math.inf)
        return room, [(len(members.difference(taken)), sorted(members)) for members in around], address

    return sorted({address for members in table.values() for address in members}, key=rank)


def fixed_layout(sizes: Sequence[int], table: Table, held: Collection[int] = ()) -> dict[int, frozenset[str]]:
    """Disjoint partitions of these sizes, as many as fit, keeping those that are `held`."""
    chosen: dict[int, frozenset[str]] = {}
    for liked in (held, table):
        for size in sorted(set(sizes), reverse=True):
            while sum(len(members) == size for members in chosen.values()) < sizes.count(size):
                free = without(table, {address for members in chosen.values() for address in members})
                number = best_fit((n for n in free if n in liked and len(free[n]) == size), free)
                if number is None:
                    break
                chosen[number] = table[number]
    return chosen


def safe_slots(free: Table) -> int:
    """How many more GPUs the scheduler may promise at once, in any mix of sizes, so that every request fits.

    It is the number of free GPUs, except on a fragmented board. With one free half and two unpaired GPUs, six are
    free, a 4 fits and a 2 fits, but not both: the answer is five.
    """
    sizes = sorted({len(members) for members in free.values()})
    reach = {size: len({a for members in free.values() if len(members) == size for a in members}) for size in sizes}
    return min((reach[size] + size - 1 for size in sizes[:-1]), default=sum(reach.values()))
