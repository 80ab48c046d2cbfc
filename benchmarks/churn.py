"""Pods of mixed sizes under churn on a real kubelet, through our DRA driver and through our device plugin.

Usage, from the repository, as root: python -m benchmarks.churn [--pods 500] [--rounds 30]

It needs the packages in .ci/packages/kubelet.txt. The board and Fabric Manager are simulated.

Twelve pods of seeded sizes compete for one board, and each runs for up to a second. A set of GPUs is wrong unless it is
one partition of the size asked for, active at the pod's start and end, and nobody else's meanwhile. Start times are
medians, and leave out a real activation. The plugin's race depends on timing, so a run may not show it.
"""

import argparse
import itertools
import json
import random
import statistics
import time

from gpu_fabric.kube import kinds
from gpu_fabric.lab.processes import wait_for
from tests.dra.contract import KEYS
from tests.kubelet.claims import ClaimsBoard
from tests.kubelet.installation import make_board
from tests.kubelet.namespaces import running_node
from tests.kubelet.test_partitions import Board as PluginBoard

_WEIGHT_BY_SIZE = {1: 10, 2: 7, 4: 5, 8: 2}
_AT_ONCE = 12  # more than fit, so that every freed GPU is fought over
_STATE = ".gpu-fabric-lab/nvidia.json"


class _Claims(ClaimsBoard):
    def ask(self, name, size, **options):
        self.create_pod(name, f"x{size}", watch=self.host.path(_STATE), **options)

    def checked_partition(self, name, size):
        number = self.partition_of(name)
        assert len(self.nvidia.partitions()[number]) == size
        return number


class _Plugin(PluginBoard):
    checked_partition = PluginBoard.partition_of

    def __init__(self, node):
        super().__init__(node)
        self.layout = "flexible"
        self.declare(fabricManager=KEYS["fabricManager"])


def _churn(board, count: int) -> tuple[int, int, int]:
    """How many pods failed admission, how many had a wrong set, and how often one had to be prepared again."""
    chance, table = random.Random(500), board.nvidia.partitions()
    waiting = [
        (f"pod-{n}", *chance.choices(list(_WEIGHT_BY_SIZE), list(_WEIGHT_BY_SIZE.values()))) for n in range(count)
    ]
    sizes, runs, failed, wrong = {}, [], 0, 0
    while waiting or sizes:
        while waiting and len(sizes) < _AT_ONCE:
            name, sizes[name] = waiting.pop(0)
            board.ask(name, sizes[name], seconds=chance.uniform(0.2, 1.0))
        time.sleep(0.2)
        for pod in board.api.items(kinds.POD, "default"):
            name, phase = pod["metadata"]["name"], pod["status"]["phase"]
            if name not in sizes or phase not in ("Succeeded", "Failed"):
                continue
            size = sizes.pop(name)
            if phase == "Failed":
                failed += 1
            else:
                report = board.node.report(name)
                try:
                    number = board.checked_partition(name, size)
                    assert [number in json.loads(state)["routed"] for state in report.watched] == [True, True]
                    runs.append((set(table[number]), report))
                except (AssertionError, ValueError):
                    wrong += 1
            board.api.delete(kinds.POD, name, "default")
    for (gpus, one), (others, other) in itertools.combinations(runs, 2):
        wrong += bool(gpus & others) and one.started < other.ended and other.started < one.ended
    return failed, wrong, board.log("agent").count("refused claim")


def _seconds_to_start(board, rounds: int) -> tuple[list[float], list[float]]:
    """From the request to the container's first instruction, with two GPUs and with no device, in turns."""
    times = [], []
    for number, has_gpus in itertools.product(range(rounds), (True, False)):
        name, began = f"timed-{number}-{has_gpus:d}", time.time()
        board.ask(name, 2) if has_gpus else board.node.create_pod(name, watch=board.host.path(_STATE))
        wait_for(lambda name=name: board.node.pod(name)["status"]["phase"] == "Running", "the pod to run")
        times[not has_gpus].append(board.node.report(name).started - began)
        board.node.delete_pods(name)
        wait_for(lambda: not board.nvidia.active(), "its partition to be freed")
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pods", type=int, default=500)
    parser.add_argument("--rounds", type=int, default=30)
    options = parser.parse_args()
    for title, kind in (("DRA driver", _Claims), ("device plugin", _Plugin)):
        with running_node(make_board) as node:
            board = kind(node)
            with_gpus, without = map(statistics.median, _seconds_to_start(board, options.rounds))
            print(f"{title}: starts in {with_gpus:.2f} s, no device in {without:.2f} s: {with_gpus / without:.2f}x")
            began = time.monotonic()
            failed, wrong, refused = _churn(board, options.pods)
            took = time.monotonic() - began
            print(
                f"  {took:.0f} s of churn: {failed} failed admission, {wrong} wrong sets, {refused} refused claims",
                flush=True,
            )


if __name__ == "__main__":
    main()
