"""`pulumi preview` of the HGX stack beside the same objects as literals, on a small and a large cluster in turn.

Usage: python -m benchmarks.preview [--rounds 9] [NODES...]
"""

import argparse
import contextlib
import statistics

from benchmarks.fleet import Fleet
from benchmarks.stacks import ARGUMENTS, POOL, Project, component_program, prepare_process, seconds
from gpu_fabric.kube import kinds
from gpu_fabric.lab.control_plane import running_control_plane
from gpu_fabric.manifests.cluster import render
from gpu_fabric.spec import ClusterSpec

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


def compare(title, projects, rounds):
    """Every round previews each project, so that a slow minute of the machine hits all alike. One more warms up."""
    times = [[seconds(project.preview) for project in projects.values()] for _ in range(rounds + 1)][1:]
    print(title)
    for (count, name), column in zip(projects, zip(*times, strict=True), strict=True):
        spread = f"({min(column):.2f} to {max(column):.2f})"
        print(f"{count:6} nodes  {name:9} {statistics.median(column):5.2f} s  {spread}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nodes", nargs="*", type=int, default=[1, 1000])
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    prepare_process()
    programs = {
        "ours": component_program(ARGUMENTS),
        "literals": LITERALS.format(objects=render(ClusterSpec.parse(ARGUMENTS))),
    }
    with contextlib.ExitStack() as running:
        planes, projects = {}, {}
        for count in options.nodes:
            plane = planes[count] = running.enter_context(running_control_plane())
            running.callback(Fleet(plane, count, POOL).close)
            projects |= {(count, name): Project(plane, name, program) for name, program in programs.items()}
        compare("Before the first update", projects, options.rounds)
        for project in projects.values():
            project.up()
        for count, plane in planes.items():
            assert plane.api.get(kinds.GPU_POOL, POOL["name"])["status"]["nodes"]["ready"] == count
        compare("Deployed", projects, options.rounds)


if __name__ == "__main__":
    main()
