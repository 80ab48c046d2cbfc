"""A pool of many nodes on a real API server: time to Ready beside bare writes, and the controller's memory.

Usage: python -m benchmarks.scale [--runs 3] [NODES...]
"""

import argparse
import re
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.audit import Audit
from benchmarks.fleet import THREADS, Fleet
from benchmarks.stacks import ARGUMENTS, POOL, Project, component_program, prepare_process, seconds
from gpu_fabric.kube import kinds
from gpu_fabric.kube.informer import Informer
from gpu_fabric.lab.control_plane import running_control_plane
from gpu_fabric.lab.processes import wait_for

IDLE_SECONDS = 20


def converge(plane, count, audit):
    """Seconds from the GpuPool's creation until it has every node Ready, and the writes in that time."""
    moments, lock = {}, threading.Lock()

    def note():
        with lock:
            status = informer.objects().get(POOL["name"], {}).get("status", {})
            if informer.objects() and "made" not in moments:
                moments["made"] = time.monotonic()
                audit.since_last()
            if status.get("phase") == "Ready" and status["nodes"]["ready"] == count:
                moments.setdefault("ready", time.monotonic())

    project = Project(plane, "ours", component_program(ARGUMENTS | {"pools": []}))
    project.up()
    informer = Informer(plane.api, kinds.GPU_POOL, note)
    informer.start()
    project.rewrite(component_program(ARGUMENTS))
    project.up()
    wait_for(lambda: "ready" in moments, "the pool")
    informer.stop()
    time.sleep(3)
    return moments["ready"] - moments["made"], audit.since_last()


def bare_writes(plane, count, nodes):
    def annotate(index):
        plane.api.patch(
            kinds.NODE, f"hgx-{index % nodes}", {"metadata": {"annotations": {"example.com/n": str(index)}}}
        )

    with ThreadPoolExecutor(THREADS) as workers:
        return seconds(lambda: list(workers.map(annotate, range(count))))


def measure(count, scratch):
    audit = Audit(scratch)
    with running_control_plane(api_flags=audit.flags) as plane:
        fleet = Fleet(plane, count, POOL)
        took, writes = converge(plane, count, audit)
        time.sleep(IDLE_SECONDS)
        idle = audit.since_last()["ours"]
        peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{fleet.controller.process.pid}/status").read_text())
        bare = bare_writes(plane, writes["ours"], count)
        fleet.close()
    return {
        "to Ready, s": took,
        "as many bare writes as ours, s": bare,
        "times the bare writes": took / bare,
        "our writes a node": writes["ours"] / count,
        "all writes a node": writes.total() / count,
        "our writes when idle": idle,
        "the controller's peak, MiB": int(peak[1]) / 1024,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nodes", nargs="*", type=int, default=[100, 1000])
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    prepare_process()
    runs = {count: [] for count in options.nodes}
    for count in options.nodes * options.runs:
        with tempfile.TemporaryDirectory() as scratch:
            runs[count].append(measure(count, Path(scratch)))
    for count, its in runs.items():
        print(f"{count} nodes: the median, then each run")
        for name in its[0]:
            values = [run[name] for run in its]
            print(f"  {name:32} {statistics.median(values):7.2f}  ({', '.join(f'{value:.2f}' for value in values)})")


if __name__ == "__main__":
    main()
