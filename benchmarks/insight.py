"""Looking at a live fleet: a preview that carries a plan, and `status` beside kubectl's listing of the same objects.

Usage: python -m benchmarks.insight [--rounds 5] [NODES...]

Each size has a control plane of its own with a deployed pool, and every round times each command on each of them.
The previewed program has a mistyped selector, so its plan releases every node. The first round only warms up.
"""

import argparse
import contextlib
import functools
import statistics
import subprocess
import sys

from benchmarks.fleet import Fleet
from benchmarks.stacks import ARGUMENTS, POOL, Project, component_program, prepare_process, seconds
from gpu_fabric.lab import programs
from gpu_fabric.lab.control_plane import running_control_plane

MISTYPED = ARGUMENTS | {"pools": [POOL | {"nodeSelector": {"example.com/pool": "hgz"}}]}


def commands(plane, project, count):
    def run(*command):
        subprocess.run([*command, "--kubeconfig", plane.kubeconfig], check=True, capture_output=True)

    def preview():
        assert f"{count} released" in project.preview()

    return {
        "preview with a plan": preview,
        "status": functools.partial(run, sys.executable, "-m", "gpu_fabric", "status"),
        "kubectl get": functools.partial(
            run, programs.program("kubectl"), "get", "nodes,gpunodes,pods", "-A", "-ojson"
        ),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nodes", nargs="*", type=int, default=[1, 1000])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    prepare_process()
    timed = {}
    with contextlib.ExitStack() as running:
        for count in options.nodes:
            plane = running.enter_context(running_control_plane())
            running.callback(Fleet(plane, count, POOL).close)
            project = Project(plane, "ours", component_program(ARGUMENTS))
            project.up()
            project.rewrite(component_program(MISTYPED))
            timed |= {(count, name): each for name, each in commands(plane, project, count).items()}
        rounds = [[seconds(each) for each in timed.values()] for _ in range(options.rounds + 1)][1:]
    for (count, name), column in zip(timed, zip(*rounds, strict=True), strict=True):
        print(
            f"{count:6} nodes  {name:20} {statistics.median(column):5.2f} s  ({min(column):.2f} to {max(column):.2f})"
        )


if __name__ == "__main__":
    main()
