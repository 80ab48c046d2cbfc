"""The HGX stack that the benchmarks deploy, as a Pulumi project beside a control plane."""

import resource
import time

from benchmarks.fleet import LABELS
from gpu_fabric.lab import pulumi_cli

POOL = {"name": "hgx", "nodeSelector": LABELS, "fabricManager": {"mode": "shared-nvswitch"}}
ARGUMENTS = {"image": "registry.example.com/gpu-fabric:0.1.0", "pools": [POOL]}


def prepare_process():
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    pulumi_cli.install()


def seconds(action):
    began = time.monotonic()
    action()
    return time.monotonic() - began


def component_program(arguments):
    return f"from pulumi_gpu_fabric import GpuPassthroughCluster\n\nGpuPassthroughCluster('gpus', {arguments!r})\n"


class Project:
    def __init__(self, plane, name, program):
        self._plane, self._folder = plane, plane.folder.parent / name
        self._folder.mkdir()
        (self._folder / "Pulumi.yaml").write_text(f"name: {name}\nruntime: python\n")
        self.rewrite(program)
        pulumi_cli.run(plane, self._folder, "stack", "init", "bench")

    def rewrite(self, program):
        (self._folder / "__main__.py").write_text(program)

    def preview(self):
        return pulumi_cli.run(self._plane, self._folder, "preview")

    def up(self):
        pulumi_cli.run(self._plane, self._folder, "up", "--yes", "--skip-preview")
