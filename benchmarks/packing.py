"""How often a large VM could start on a busy fleet: with packing, without it, and at the best possible.

Usage, from the repository: python -m benchmarks.packing [--boards 20] [--load 0.7] [--events 1500] [--seed 1]

The real scheduler places each VM's launcher pod, by the slices that our DRA driver makes. The nodes have no kubelet.

One seeded trace aims at the load, with VMs of 1 (45 %), 2 (30 %), 4 (17 %) and 8 GPUs. A misfit is turned away.
"""

import argparse
import random
import statistics
import time

from gpu_fabric.kube import kinds
from gpu_fabric.lab.control_plane import running_control_plane
from gpu_fabric.publish.claims import packing
from gpu_fabric.spec import own_dra
from tests.dra import scheduling
from tests.dra.scheduling import GPUS, POOL, TABLE

_WEIGHT_BY_SIZE = {1: 45, 2: 30, 4: 17, 8: 8}
_SIZES = (8, 4)


def _trace(capacity: int, load: float, events: int, seed: int) -> tuple[list[tuple[int, int]], int]:
    """Each event as a VM's number and size, or 0 for its end, and how many events first filled the fleet."""
    chance, running, trace, filled = random.Random(seed), {}, [], 0
    while not filled or len(trace) < filled + events:
        if sum(running.values()) < capacity * load:
            (running[len(trace)],) = chance.choices(list(_WEIGHT_BY_SIZE), list(_WEIGHT_BY_SIZE.values()))
            trace.append((len(trace), running[len(trace)]))
        else:
            filled = filled or len(trace)
            del running[number := chance.choice(list(running))]
            trace.append((number, 0))
    return trace, filled


def _fits(held: dict[str, set[str]], size: int) -> bool:
    return any(len(members) == size for taken in held.values() for members in packing.without(TABLE, taken).values())


def _scheduled(trace: list[tuple[int, int]], boards: int, *, pack: bool):
    """After each event: the GPUs in use, whether each large size fits, and whether a VM was turned away."""
    with running_control_plane() as plane:
        api, held, placed = plane.api, {f"board-{n:02}": set() for n in range(boards)}, {}

        def publish(node: str) -> None:
            devices = scheduling.gpu_devices(held[node])
            in_order = devices if pack else sorted(devices, key=lambda device: device["name"])
            scheduling.put_slice(api, node, own_dra.DRIVER, in_order)

        scheduling.add_classes(api)
        for node in held:
            scheduling.add_node(api, node)
            publish(node)
        for number, size in trace:
            refused = bool(size) and not _fits(held, size)
            if size and not refused:
                pod = scheduling.place(api, f"vm-{number}", scheduling.vm(POOL, gpus=size, pack=pack))
                gpus = set(map(own_dra.address_of, scheduling.results_of(api, pod).values()))
                placed[number], node = (pod, gpus), pod["spec"]["nodeName"]
                held[node] |= gpus
                publish(node)
            elif not size and number in placed:
                pod, gpus = placed.pop(number)
                api.delete(kinds.POD, pod["metadata"]["name"], "default", gracePeriodSeconds=0)
                claim = pod["status"]["resourceClaimStatuses"][0]["resourceClaimName"]
                while api.get(kinds.RESOURCE_CLAIM, claim, "default"):
                    time.sleep(0.02)
                held[node := pod["spec"]["nodeName"]] -= gpus
                publish(node)
            yield sum(map(len, held.values())), [_fits(held, each) for each in _SIZES], refused


def _repacked(trace: list[tuple[int, int]], capacity: int):
    """As if every VM could move at every event. Sizes are powers of two, so then no GPU is stranded."""
    running = {}
    for number, size in trace:
        refused = sum(running.values()) + size > capacity
        running[number] = 0 if refused else size
        yield (used := sum(running.values())), [capacity - used >= each for each in _SIZES], refused


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--boards", type=int, default=20)
    parser.add_argument("--load", type=float, default=0.7)
    parser.add_argument("--events", type=int, default=1500)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    capacity = options.boards * len(GPUS)
    trace, filled = _trace(capacity, options.load, options.events, options.seed)
    arrivals = sum(size > 0 for _, size in trace[filled:])
    print(f"{'':15} {'load':>5} {'8 fits':>7} {'4 fits':>7}  turned away, of {arrivals}")
    for name, run in (
        ("best possible", _repacked(trace, capacity)),
        ("with packing", _scheduled(trace, options.boards, pack=True)),
        ("without", _scheduled(trace, options.boards, pack=False)),
    ):
        used, fits, refused = zip(*list(run)[filled:], strict=True)
        eight, four = (statistics.mean(each) for each in zip(*fits, strict=True))
        print(f"{name:15} {statistics.mean(used) / capacity:5.0%} {eight:7.1%} {four:7.1%}  {sum(refused)}", flush=True)


if __name__ == "__main__":
    main()
