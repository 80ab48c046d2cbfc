"""How many VMs of each size a node has room for. Each size is counted alone, as if only such VMs came."""

from collections.abc import Collection, Iterable

from gpu_fabric.plan.node_plan import GpuGroup
from gpu_fabric.plan.publishers import RunBy
from gpu_fabric.spec.publishing import BOARD_GPUS, PARTITION_SIZES

Free = dict[int, int]
"""By a VM's number of GPUs, how many could start."""


def sizes_of(group: GpuGroup, gpus: int) -> tuple[int, ...]:
    """The sizes that are counted on a node with so many GPUs for VMs. There are none where we offer VMs nothing."""
    if group.workload == "container" or group.publisher.run_by is RunBy.USER:
        return ()
    if group.whole_board:
        return (BOARD_GPUS,)
    if group.fabric_mode == "shared-nvswitch":
        return tuple(size for size in group.partition_sizes or PARTITION_SIZES if size <= gpus)
    return cut_sizes(gpus)


def cut_sizes(gpus: int) -> tuple[int, ...]:
    """The sizes that are counted where a VM can have any number of GPUs: the usual ones, and all of them."""
    return tuple(sorted({size for size in (*PARTITION_SIZES, gpus) if 0 < size <= gpus}))


def in_partitions(partitions: Iterable[Collection[str]], free_gpus: Collection[str]) -> Free:
    """The room among the partitions whose GPUs are all free."""
    left: dict[int, set[str]] = {}
    found: Free = {}
    for members in partitions:
        size = len(members)
        if size and left.setdefault(size, set(free_gpus)).issuperset(members):
            left[size].difference_update(members)
            found[size] = found.get(size, 0) + 1
    return found
