"""The whole life of a stack in the lab: a cluster and a VM, in one program."""

import contextlib
import re
import time
from collections.abc import Iterator
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from gpu_fabric import __version__, pci
from gpu_fabric.kube import kinds
from gpu_fabric.lab import pulumi_cli
from gpu_fabric.lab.cluster import POOL_LABEL, Lab, running_lab
from gpu_fabric.lab.console import LabError, say
from gpu_fabric.lab.nvidia import SimulatedNvidia
from gpu_fabric.lab.processes import wait_for

_NODES = {"hgx-1": ("hgx-h100", "hgx"), "desk-1": ("workstation", "desk")}
_VM = "trainer"
_PROGRAM = f"""\
from pulumi_gpu_fabric import GpuPassthroughCluster, GpuVirtualMachine

cluster = GpuPassthroughCluster(
    "gpus",
    image="registry.example.com/gpu-fabric:{__version__}",
    timeout_seconds=300,
    pools=[
        {{"name": "hgx", "node_selector": {{"{POOL_LABEL}": "hgx"}}, "fabric_manager": {{"mode": "shared-nvswitch"}}}},
        {{"name": "desk", "node_selector": {{"{POOL_LABEL}": "desk"}}}},
    ],
)
GpuVirtualMachine("{_VM}", pool=cluster.pools["hgx"], gpus=2, image="registry.example.com/ubuntu:24.04")
"""


def run() -> None:
    """Results go to standard output. Raises LabError if a step does not do what it should."""
    pulumi_cli.install()
    began = time.monotonic()
    say("Starting a control plane, with two simulated nodes and a simulated KubeVirt. No real device is touched.")
    with running_lab(kubevirt=True) as lab:
        for name, (machine, pool) in _NODES.items():
            lab.add_node(name, machine, {POOL_LABEL: pool})
        before = {name: lab.nodes[name].host.drivers() for name in _NODES}
        project = _write_project(lab.folder / "demo")
        print(f"\n$ cat __main__.py\n{_PROGRAM}", end="", flush=True)
        pulumi_cli.run(lab.plane, project, "stack", "init", "demo")

        def pulumi(*arguments: str) -> None:
            with _step(f"pulumi {' '.join(arguments)}"):
                unattended = () if arguments[0] == "preview" else ("--yes", "--skip-preview")
                print(f"  {_changes(pulumi_cli.run(lab.plane, project, *arguments, *unattended))}")

        pulumi("preview")
        pulumi("up")
        with _step(f"KubeVirt, simulated, starts the VM {_VM}"):
            print(f"  {wait_for(lambda: _running_vm(lab), 'the VM to run with its partition')}")
        _show(lab, "After pulumi up")
        pulumi("up", "--expect-no-changes")
        pulumi("destroy")
        _show(lab, "After pulumi destroy")
        if {name: lab.nodes[name].host.drivers() for name in _NODES} != before:
            raise LabError("a function is not back on the driver that it began with")
    print(f"Every function is on the driver that it began with. The demo took {time.monotonic() - began:.0f} s.")


def _write_project(folder: Path) -> Path:
    folder.mkdir()
    (folder / "Pulumi.yaml").write_text("name: demo\nruntime: python\n")
    (folder / "__main__.py").write_text(_PROGRAM)
    return folder


@contextlib.contextmanager
def _step(title: str) -> Iterator[None]:
    print(f"\n$ {title}" if title.startswith("pulumi") else f"\n# {title}", flush=True)
    began = time.monotonic()
    yield
    print(f"  done in {time.monotonic() - began:.0f} s", flush=True)


def _changes(output: str) -> str:
    summary = output.rpartition("Resources:")[2]
    return "resources: " + ", ".join(re.findall(r"\d+ (?:to \w+|created|updated|deleted|unchanged)", summary))


def _running_vm(lab: Lab) -> str | None:
    """A line about the VM, once its pod holds the GPUs of an active partition and its node has said so."""
    status = (lab.api.get(kinds.VIRTUAL_MACHINE_INSTANCE, _VM, "default") or {}).get("status", {})
    if status.get("phase") != "Running":
        return None
    node = status["nodeName"]
    nvidia, held = SimulatedNvidia(lab.nodes[node].host), _holders(lab, node)
    for partition in nvidia.active():
        if set(nvidia.partitions()[partition]) == held.keys():
            return f"{_VM} runs on {node} with NVLink partition {partition}: {', '.join(sorted(held))}"
    return None


def _holders(lab: Lab, node: str) -> dict[str, str]:
    gpu_node = lab.api.get(kinds.GPU_NODE, node) or {}
    return {
        each["address"]: each["holder"] for each in gpu_node.get("status", {}).get("devices", ()) if "holder" in each
    }


def _show(lab: Lab, title: str) -> None:
    """Drivers and partitions are read from the simulated hardware, not from our own status."""
    table = Table(
        "Node",
        "Address",
        "Function",
        "Driver",
        "Partition",
        "Holder",
        title=title,
        box=box.SIMPLE_HEAD,
        title_justify="left",
    )
    for name in _NODES:
        host = lab.nodes[name].host
        nvidia, holders = SimulatedNvidia(host), _holders(lab, name)
        active = {address: f"{each} (active)" for each in nvidia.active() for address in nvidia.partitions()[each]}
        for card in pci.scan(host).cards:
            for function in card.functions:
                address = function.address
                table.add_row(
                    name, address, function.kind, function.driver or "none", active.get(address), holders.get(address)
                )
    print()
    Console(width=110).print(table)
