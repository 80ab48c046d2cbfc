"""Pulumi projects for end-to-end tests."""

import contextlib
import functools
import json
import os
import textwrap
from unittest import mock

import pytest
from pulumi import automation

from gpu_fabric import pci
from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import ApiError
from gpu_fabric.lab import pulumi_cli
from gpu_fabric.lab.console import LabError
from gpu_fabric.lab.processes import wait_for
from gpu_fabric.manifests.cluster import render
from gpu_fabric.spec import ClusterSpec

IMAGE = "registry.example.com/gpu-fabric:0.1.0"
CLUSTER_PROGRAM = "from pulumi_gpu_fabric import stack\n\nstack.run()\n"


class Update:
    """What `up` or `destroy` came to. `outputs` and `summary` are fetched on use, so use them before another update."""

    def __init__(self, raw, stdout):
        self._raw, self.stdout = raw, stdout

    @functools.cached_property
    def outputs(self):
        return self._raw.outputs()

    @functools.cached_property
    def summary(self):
        return self._raw.info()


class Stack:
    """`raw` is the Automation API's own stack."""

    def __init__(self, lab, project, program, env=None, **options):
        self.project = project
        self.folder = lab.folder / "projects" / project
        self.folder.mkdir(parents=True)
        (self.folder / "Pulumi.yaml").write_text(f"name: {project}\nruntime: python\n")
        self.write_program(program)
        self.env = pulumi_cli.environment(lab.plane) | lab.plane.processes.marker | (env or {})
        # Saving the state after each step is most of the CLI's work, and matters only if it is killed.
        self.env["PULUMI_SKIP_CHECKPOINTS"] = "true"
        with mock.patch.dict(os.environ, self.env):  # it looks the CLI up on this process's PATH
            command = automation.PulumiCommand(root=str(lab.folder))
        workspace = automation.LocalWorkspaceOptions(env_vars=self.env, pulumi_command=command, **options)
        self.raw = automation.create_stack("test", work_dir=str(self.folder), opts=workspace)
        self._file = self.folder / "Pulumi.test.yaml"
        self._header = self._file.read_text() if self._file.exists() else ""

    def write_program(self, program):
        (self.folder / "__main__.py").write_text(textwrap.dedent(program))

    def configure(self, **arguments):
        """Replace the stack's whole configuration."""
        config = {f"{self.project}:{key}": value for key, value in arguments.items()}
        self._file.write_text(f"{self._header}config: {json.dumps(config)}\n")

    def declare(self, pools, **arguments):
        """Configure the cluster program."""
        self.configure(**({"image": IMAGE, "timeoutSeconds": 240, "pools": pools} | arguments))
        return self

    def up(self, *, refresh=False, on_output=None):
        return self._change("up", *["--refresh"] * refresh, on_output=on_output)

    def failing_up(self):
        """The closing diagnostics of an update that must fail."""
        with pytest.raises(automation.CommandError) as caught:
            self.up()
        return diagnostics(str(caught.value))

    def preview(self, **options):
        return self.raw.preview(color="never", **options)

    def destroy(self, *, on_output=None):
        return self._change("destroy", on_output=on_output)

    def _change(self, *command, on_output):
        """As the Automation API would, but without the commands that it runs afterwards."""
        arguments = [*command, "--yes", "--skip-preview", "--color=never", f"--stack={self.raw.name}"]
        done = self.raw.workspace.pulumi_command.run(arguments, str(self.folder), self.env, on_output)
        return Update(self.raw, done.stdout)


class Stacks:
    def __init__(self, lab):
        self._lab = lab

    def new(self, project, program=CLUSTER_PROGRAM, **options):
        """Other stacks refer to it as organization/<project>/test."""
        return Stack(self._lab, project, program, **options)


def apply_cluster(lab, pools, image=IMAGE):
    """As `gpu-fabric render | kubectl apply` would: quicker than Pulumi, and it waits for nothing."""

    def applied(obj):
        with contextlib.suppress(ApiError):  # a CRD that is not established yet
            return lab.api.apply(obj)

    for obj in render(ClusterSpec.parse({"image": image, "pools": pools})):
        wait_for(lambda obj=obj: applied(obj), f"{obj['kind']} {obj['metadata']['name']} to be accepted")


def diagnostics(output):
    """What Pulumi prints last, which is what people read."""
    return output.partition("\nDiagnostics:\n")[2]


def pool(name, label=None, **keys):
    return {"name": name, "nodeSelector": {"example.com/pool": label or name}, **keys}


def pool_status(lab, name):
    return (lab.api.get(kinds.GPU_POOL, name) or {}).get("status", {})


def node_status(lab, name):
    """Empty until the agent has answered the current spec."""
    gpu_node = lab.api.get(kinds.GPU_NODE, name) or {"metadata": {"generation": 0}}
    status = gpu_node.get("status", {})
    return status if status.get("observedGeneration") == gpu_node["metadata"]["generation"] else {}


def on_vfio(lab, name):
    """The addresses that the simulated kernel has on a vfio driver."""
    return sorted(address for address, driver in lab.nodes[name].host.drivers().items() if pci.is_vfio(driver))


def settled(lab, name, **counts):
    """Waits until the pool has settled with these node counts, and returns its status."""

    def done():
        obj = lab.api.get(kinds.GPU_POOL, name) or {}
        status = obj.get("status", {})
        current = status.get("progress") == "Settled" and status["observedGeneration"] == obj["metadata"]["generation"]
        return status if current and counts.items() <= status["nodes"].items() else None

    try:
        return wait_for(done, f"pool {name} to settle with {counts}")
    except LabError as error:
        pytest.fail(f"{error}: {pool_status(lab, name)}")


def our_marks(lab, name):
    """The labels, annotations, taints and resources of ours that a Node has."""
    node = lab.api.get(kinds.NODE, name)
    keys = [
        *node["metadata"]["labels"],
        *node["metadata"].get("annotations", ()),
        *(taint["key"] for taint in node["spec"].get("taints", ())),
        *(key for key, count in node["status"]["allocatable"].items() if count != "0"),
    ]
    return sorted(key for key in keys if key.startswith(("gpu-fabric.io/", "nvidia.com/gpu.deploy.operands")))
