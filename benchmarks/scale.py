"""A pool of many nodes on a real API server: time to Ready, writes, the controller's memory, and `pulumi preview`.

Usage: python -m benchmarks.scale [NODES...]
"""

import json
import logging
import re
import resource
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.fleet import LABELS, THREADS, Fleet
from gpu_fabric.kube import kinds
from gpu_fabric.kube.informer import Informer
from gpu_fabric.lab import pulumi_cli
from gpu_fabric.lab.control_plane import running_control_plane
from gpu_fabric.lab.processes import wait_for
from gpu_fabric.manifests.cluster import render
from gpu_fabric.spec import ClusterSpec

POOL = {"name": "hgx", "nodeSelector": LABELS, "fabricManager": {"mode": "shared-nvswitch"}}
ARGUMENTS = {"image": "registry.example.com/gpu-fabric:0.1.0", "pools": [POOL]}
IDLE_SECONDS = 20
PREVIEWS = 3
AUDIT_POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["RequestReceived"],
    "rules": [
        {"level": "None", "resources": [{"group": "coordination.k8s.io"}]},
        {"level": "Metadata", "verbs": ["create", "update", "patch", "delete"]},
    ],
}
LITERALS = """
import pulumi
import pulumi_kubernetes as k8s

for index, obj in enumerate({objects!r}):
    group, _, version = obj["apiVersion"].rpartition("/")
    # It takes over the objects that the component made, so that both previews look at one cluster.
    annotations = obj["metadata"].setdefault("annotations", {{}})
    annotations |= {{"pulumi.com/skipAwait": "true", "pulumi.com/patchForce": "true"}}
    if group == "gpu-fabric.io":
        k8s.apiextensions.CustomResource(str(index), obj["apiVersion"], obj["kind"], obj["spec"], obj["metadata"])
    else:
        module = getattr(getattr(k8s, group.partition(".")[0] or "core"), version)
        fields = {{"role_ref" if key == "roleRef" else key: value for key, value in obj.items() if key != "apiVersion"}}
        getattr(module, obj["kind"])(str(index), **fields)
"""


def project(plane, name, program):
    folder = plane.folder.parent / name
    folder.mkdir()
    (folder / "Pulumi.yaml").write_text(f"name: {name}\nruntime: python\n")
    (folder / "__main__.py").write_text(program)
    pulumi_cli.run(plane, folder, "stack", "init", "bench")
    return folder


def seconds(action):
    began = time.monotonic()
    action()
    return time.monotonic() - began


def previews(plane, *folders):
    """The median of each project, run in turn after one round to warm up."""
    rounds = [[seconds(lambda f=f: pulumi_cli.run(plane, f, "preview")) for f in folders] for _ in range(PREVIEWS + 1)]
    return [round(statistics.median(column), 2) for column in zip(*rounds[1:], strict=True)]


class Audit:
    """Writes by who made them, leases aside, failed ones included."""

    def __init__(self, path):
        self._file = path.open()

    def since_last(self):
        users = (json.loads(line)["user"]["username"] for line in self._file.readlines())
        return Counter("ours" if ":gpu-fabric-" in user else "others" for user in users)


def converge(plane, folder, count, audit):
    """Seconds from the GpuPool's creation until it has every node Ready, and the writes in that time."""
    moments, writes, lock = {}, Counter(), threading.Lock()

    def note():
        with lock:
            status = informer.objects().get("hgx", {}).get("status", {})
            if informer.objects() and "made" not in moments:
                moments["made"] = time.monotonic()
                audit.since_last()
            if status.get("phase") == "Ready" and status["nodes"]["ready"] == count:
                moments.setdefault("ready", time.monotonic())

    (folder / "__main__.py").write_text(component_program(ARGUMENTS | {"pools": []}))
    pulumi_cli.run(plane, folder, "up", "--yes", "--skip-preview")
    informer = Informer(plane.api, kinds.GPU_POOL, note)
    informer.start()
    (folder / "__main__.py").write_text(component_program(ARGUMENTS))
    pulumi_cli.run(plane, folder, "up", "--yes", "--skip-preview")
    wait_for(lambda: "ready" in moments, "the pool")
    informer.stop()
    time.sleep(3)
    writes.update(audit.since_last())
    return moments["ready"] - moments["made"], writes


def bare_writes(plane, count, nodes):
    def annotate(index):
        plane.api.patch(
            kinds.NODE, f"hgx-{index % nodes}", {"metadata": {"annotations": {"example.com/n": str(index)}}}
        )

    with ThreadPoolExecutor(THREADS) as workers:
        return seconds(lambda: list(workers.map(annotate, range(count))))


def component_program(arguments):
    return f"from pulumi_gpu_fabric import GpuPassthroughCluster\n\nGpuPassthroughCluster('gpus', {arguments!r})\n"


def measure(count, scratch):
    (scratch / "policy.json").write_text(json.dumps(AUDIT_POLICY))
    log = scratch / f"audit-{count}.log"
    flags = [f"--audit-policy-file={scratch / 'policy.json'}", f"--audit-log-path={log}", "--audit-log-maxsize=2000"]
    with running_control_plane(api_flags=flags) as plane:
        fleet, audit = Fleet(plane, count, POOL), Audit(log)
        ours = project(plane, "ours", component_program(ARGUMENTS))
        literals = project(plane, "literals", LITERALS.format(objects=render(ClusterSpec.parse(ARGUMENTS))))
        result = {"nodes": count, "first preview s (ours, literals)": previews(plane, ours, literals)}
        took, writes = converge(plane, ours, count, audit)
        time.sleep(IDLE_SECONDS)
        idle = audit.since_last()["ours"]
        peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{fleet.controller.process.pid}/status").read_text())
        bare = [round(bare_writes(plane, number, count), 1) for number in (writes["ours"], writes.total())]
        result |= {
            "to Ready s": round(took, 1),
            "bare writes s (as many as ours, as all)": bare,
            "our writes a node": round(writes["ours"] / count, 1),
            "all writes a node": round(writes.total() / count, 1),
            "our writes when idle": idle,
            "controller peak MiB": round(int(peak[1]) / 1024),
        }
        print(json.dumps(result), flush=True)
        (deployed,) = previews(plane, ours)
        pulumi_cli.run(plane, literals, "up", "--yes", "--skip-preview")
        print(json.dumps({"deployed preview s (ours, literals)": [deployed, *previews(plane, literals)]}), flush=True)
        fleet.close()


def main():
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    pulumi_cli.install()
    logging.disable(logging.WARNING)  # every agent would report the end of its server
    with tempfile.TemporaryDirectory() as scratch:
        for count in map(int, sys.argv[1:] or (1, 100, 1000)):
            measure(count, Path(scratch))


if __name__ == "__main__":
    main()
