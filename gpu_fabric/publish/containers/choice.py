"""Which GPUs of a node go to containers. Pure functions."""

from collections.abc import Callable, Collection, Iterable, Sequence

Gpus = frozenset[str]


def by_groups(groups: Sequence[Gpus], cost: Callable[[str], int]) -> dict[int, Gpus]:
    """For each number of GPUs that whole IOMMU groups add up to, the cheapest. Some GPU is always left for VMs."""
    best: dict[int, Gpus] = {0: frozenset()}
    for group in groups:
        best = _cheapest([*best.values(), *(share | group for share in best.values())], cost)
    return {size: share for size, share in best.items() if size < sum(map(len, groups))} | {0: frozenset()}


def by_partitions(groups: Sequence[Gpus], partitions: Iterable[Gpus], cost: Callable[[str], int]) -> dict[int, Gpus]:
    """The same where the share must also be one partition."""
    every = frozenset[str]().union(*groups)
    return _cheapest([frozenset(), *(each for each in partitions if each < every and is_whole(each, groups))], cost)


def is_whole(share: Gpus, groups: Collection[Gpus]) -> bool:
    return all(group <= share or group.isdisjoint(share) for group in groups)


def _cheapest(shares: Iterable[Gpus], cost: Callable[[str], int]) -> dict[int, Gpus]:
    """By size. Among equals the last addresses win, since VMs fill a node from the first."""
    ranked = sorted(shares, key=lambda share: (-sum(map(cost, share)), sorted(share, reverse=True)))
    return {len(share): share for share in ranked}
