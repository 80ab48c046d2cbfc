"""A lab in which the first release runs a plain, a shared-NVSwitch and a DRA pool, with a VM in each."""

import contextlib
import subprocess
from pathlib import Path

from gpu_fabric.kube import kinds
from gpu_fabric.lab import containers, pulumi_cli
from gpu_fabric.lab.cluster import running_lab
from gpu_fabric.lab.nvidia import SimulatedNvidia
from gpu_fabric.lab.processes import PYTHON, wait_for
from tests.compatibility import commands, lab_hosts, release
from tests.e2e.stacks import Stacks

OLD_IMAGE, NEW_IMAGE = "registry.example.com/gpu-fabric:old", "registry.example.com/gpu-fabric:new"

PROGRAM = """
    import sys

    sys.path[:0] = {path}

    import pulumi
    import pulumi_gpu_fabric
    from pulumi_gpu_fabric import GpuPassthroughCluster, GpuVirtualMachine

    shared = dict(mode="shared-nvswitch")
    driver = dict(version="595.91.07", os="ubuntu24.04")
    pools = dict(
        plain=dict(max_unavailable=1),
        shared=dict(fabric_manager=dict(shared, driver=driver), paused=True),
        dra=dict(fabric_manager=shared, device_plugin=dict(enabled=False), dra=dict(enabled=True)),
    )
    cluster = GpuPassthroughCluster(
        "gpus",
        image="{image}",
        timeout_seconds=240,
        pools=[dict(keys, name=name, node_selector={{"example.com/pool": name}}) for name, keys in pools.items()],
    )
    for name, gpus in dict(plain=1, shared=4, dra=2).items():
        GpuVirtualMachine(name, name=name, namespace="default", pool=cluster.pools[name], gpus=gpus, image="disk:1")
    pulumi.export("sdk", pulumi_gpu_fabric.__file__)
"""


class Installation:
    def __init__(self, lab, tree, program):
        self.lab, self.old_tree, self.old_program = lab, tree, program
        for number in (1, 2, 3):
            lab.add_node(f"plain-{number}", "workstation", {"example.com/pool": "plain"})
        lab.add_node("shared", "hgx-h100", {"example.com/pool": "shared"}, nvidia_driver=False)
        lab.add_node("dra", "hgx-h100", {"example.com/pool": "dra"})
        self.hosts = {name: node.host for name, node in lab.nodes.items() if node.has_gpus}
        self.boards = {name: SimulatedNvidia(self.hosts[name]) for name in ("shared", "dra")}
        self.stack = Stacks(lab).new("upgrade")

    def up(self, tree, image):
        """`pulumi up` with that tree's components. Returns once every VM runs."""
        self.stack.write_program(PROGRAM.format(path=release.import_path(tree), image=image))
        result = self.stack.up()
        assert Path(result.outputs["sdk"].value).is_relative_to(tree)
        wait_for(lambda: len(self.launchers()) == 3, "every VM to run")
        return result

    def launchers(self):
        pods = self.lab.api.items(kinds.POD, "default")
        return {pod["metadata"]["uid"]: pod["metadata"]["name"] for pod in pods if pod["status"]["phase"] == "Running"}

    def live_surface(self, program):
        """As `program` and the pods that run now show it."""

        def run(*arguments):
            command = [*program, *arguments, "--kubeconfig", self.lab.plane.kubeconfig]
            return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout

        pods = [*self.lab.pods("controller"), *self.lab.pods("agent", "shared")]
        urls = [f"http://{pod.address}:9465/metrics" for pod in pods]
        return commands.collect_live(run, urls, ["node/shared", "vm/default/shared"])


@contextlib.contextmanager
def released_installation(tree):
    """The shared pool is paused."""
    pulumi_cli.install()
    with running_lab(kubevirt=True) as lab:
        socket = lab.folder / "hosts.sock"
        program = [*PYTHON, str(Path(__file__).with_name("released_image.py")), str(tree), str(socket)]
        with lab_hosts.served(socket), containers.image(OLD_IMAGE, program):
            installation = Installation(lab, tree, program)
            installation.up(tree, OLD_IMAGE)
            wait_for(lambda: _reports_its_vm(lab, "shared"), "the agent to report its VM")
            yield installation


def _reports_its_vm(lab, node):
    status = lab.api.get(kinds.GPU_NODE, node)["status"]
    return status["workloads"] and any(partition["active"] for partition in status["fabric"]["partitions"])
