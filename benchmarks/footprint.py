"""What the shipped image and its idle pods cost, beside a Python that does nothing in the same image.

Usage, from the repository, as root: python -m benchmarks.footprint [--seconds 120]

It needs the packages in .ci/packages/image.txt and kubelet.txt.

A real kubelet runs the shipped pods on a simulated H100 board. Each state settles for 15 s and is then watched, with
the probes running. CPU is the container's cgroup's, and memory the sum of VmRSS at the end. Writes are counted in the
API server's audit log, without the lease. The agent's budget when idle is 80 MiB, 1 % of a core and no write.
"""

import argparse
import functools
import re
import tempfile
import time
from pathlib import Path
from unittest import mock

from benchmarks.audit import Audit
from gpu_fabric.kube import kinds
from gpu_fabric.spec import names
from tests.image.builder import BASE, IMAGE, built_image
from tests.image.shipped import POOL, SHARED, running_cluster
from tests.kubelet import cgroups, namespaces

_SETTLING_SECONDS = 15
_TENANT_SIZES = (4, 2, 1, 1)
_ACCOUNTS = {"agent": names.AGENT, "controller": names.CONTROLLER}
_BARE_PYTHON = {"name": "main", "image": IMAGE, "command": ["python3", "-c", "import signal; signal.pause()"]}


def _cpu_seconds(cluster, pod) -> float:
    """The cgroup's count, which includes children that have ended."""
    folder = cluster.cgroup(pod, "cpuacct")
    if cgroups.is_v2():
        return int(re.search(r"usage_usec (\d+)", cluster.read(folder / "cpu.stat"))[1]) / 1e6
    return int(cluster.read(folder / "cpuacct.usage")) / 1e9


def _mib(cluster, pod, field: str) -> float:
    """A field of /proc/PID/status, summed over the container's processes."""
    statuses = (cluster.node.run("cat", f"/proc/{pid}/status", check=False).stdout for pid in cluster.processes(pod))
    return sum(int(kib) for status in statuses for kib in re.findall(rf"{field}:\s+(\d+)", status)) / 1024


def _measure(cluster, audit, title: str, seconds: float) -> None:
    pods = {
        "agent": cluster.pod("agent"),
        "controller": cluster.pod("controller"),
        "bare Python": cluster.node.pod("bare", "kube-system"),
    }
    time.sleep(_SETTLING_SECONDS)
    assert audit.by_account()[names.AGENT], "the log lacks the writes that brought the node here"
    before = {name: (_cpu_seconds(cluster, pod), time.monotonic()) for name, pod in pods.items()}
    time.sleep(seconds)
    writes = audit.by_account()
    for name, pod in pods.items():
        used, since = before[name]
        share = (_cpu_seconds(cluster, pod) - used) / (time.monotonic() - since)
        resident, peak = (_mib(cluster, pod, field) for field in ("VmRSS", "VmHWM"))
        count = len(cluster.processes(pod))
        cost = f"{resident:.0f} | {peak:.0f} | {share * 100:.2f} | {writes[_ACCOUNTS.get(name)]}"
        print(f"| {title} | {name} | {count} | {cost} |", flush=True)
    assert cluster.api.get(kinds.GPU_POOL, POOL)["status"]["phase"] == "Ready"


def _start_tenants(cluster) -> None:
    for index, size in enumerate(_TENANT_SIZES):
        name = f"tenant-{index}"
        cluster.node.create_pod(name, {f"gpu-fabric.io/{POOL}-x{size}": size, f"gpu-fabric.io/{POOL}-slots": size})
        cluster.wait_for(lambda name=name: cluster.node.report(name), f"{name} to start")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=120, help="how long each state is watched")
    seconds = parser.parse_args().seconds
    with built_image() as builder, tempfile.TemporaryDirectory() as scratch:
        base, image = (builder.layer_bytes(name) / 1e6 for name in (BASE, IMAGE))
        print(f"Uncompressed: base {base:.1f} MB, image {image:.1f} MB, added {image - base:.1f} MB\n", flush=True)
        audit = Audit(Path(scratch))
        audited = functools.partial(namespaces.running_control_plane, api_flags=audit.flags)
        with (
            mock.patch.object(namespaces, "running_control_plane", audited),
            running_cluster(builder.archive()) as cluster,
        ):
            cluster.node.create_pod("bare", namespace="kube-system", containers=[_BARE_PYTHON])
            cluster.wait_for(lambda: cluster.node.pod("bare", "kube-system")["status"]["phase"] == "Running", "Python")
            print("| Node | Container | Processes | Resident, MiB | Peak, MiB | CPU, % of a core | API writes |")
            print("|---|---|---|---|---|---|---|")
            cluster.declare()
            _measure(cluster, audit, "full passthrough", seconds)
            cluster.declare(fabricManager=SHARED)
            _measure(cluster, audit, "shared", seconds)
            _start_tenants(cluster)
            _measure(cluster, audit, f"shared, {len(_TENANT_SIZES)} tenants", seconds)


if __name__ == "__main__":
    main()
