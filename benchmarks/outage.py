"""A pool's agents while the API server is down: how often they connect, and how soon all watch again once it is back.

A listener on the server's port counts connections and drops them. Kubernetes' own programs and our controller are in
the count, which a run with one node shows.

Usage: python -m benchmarks.outage [--seconds 120] [NODES]
"""

import argparse
import contextlib
import socket
import tempfile
import time
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.audit import Audit
from benchmarks.fleet import Fleet
from benchmarks.scale import converge
from benchmarks.stacks import POOL, prepare_process, seconds
from gpu_fabric.lab.control_plane import running_control_plane
from gpu_fabric.lab.processes import wait_for


def connections_a_second(listener, duration):
    count, end = 0, time.monotonic() + duration
    while time.monotonic() < end:
        with contextlib.suppress(TimeoutError):
            listener.accept()[0].close()
            count += 1
    return count / duration


def watching_agents(plane):
    time.sleep(0.5)  # the metrics are large
    lines = (line for line in plane.api.text("metrics").splitlines() if line.startswith("apiserver_longrunning"))
    samples = (sample for family in text_string_to_metric_families("\n".join(lines)) for sample in family.samples)
    wanted = {"resource": "gpunodes", "verb": "WATCH", "scope": "resource"}
    return sum(sample.value for sample in samples if wanted.items() <= sample.labels.items())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nodes", nargs="?", type=int, default=500)
    parser.add_argument("--seconds", type=int, default=120)
    options = parser.parse_args()
    prepare_process()
    with tempfile.TemporaryDirectory() as scratch:
        audit = Audit(Path(scratch))
        with running_control_plane(api_flags=audit.flags) as plane:
            fleet = Fleet(plane, options.nodes, POOL)
            converge(plane, options.nodes, audit)
            plane.kill_api_server()
            with socket.create_server(("127.0.0.1", plane.port), backlog=4096) as listener:
                listener.settimeout(0.1)
                for half in ("first", "second"):
                    rate = connections_a_second(listener, options.seconds / 2)
                    print(f"connections a second, {half} half: {rate:.0f}")
            plane.start_api_server()
            back = seconds(lambda: wait_for(lambda: watching_agents(plane) >= options.nodes, "the agents", 300))
            print(f"until every agent watches again, s: {back:.0f}")
            fleet.close()


if __name__ == "__main__":
    main()
