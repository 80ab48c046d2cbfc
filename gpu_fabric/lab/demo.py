"""The whole life of a stack in the lab."""

import contextlib
import json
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
_ARGUMENTS = {
    "image": f"registry.example.com/gpu-fabric:{__version__}",
    "timeoutSeconds": 300,
    "pools": [
        {"name": "hgx", "nodeSelector": {POOL_LABEL: "hgx"}, "fabricManager": {"mode": "shared-nvswitch"}},
        {"name": "desk", "nodeSelector": {POOL_LABEL: "desk"}},
    ],
}
_WORKLOAD = "two-gpu-vm"


def run() -> None:
    """Results go to standard output. Raises LabError if a step does not do what it should."""
    pulumi_cli.install()
    began = time.monotonic()
    say("Starting a control plane and two simulated nodes. No real device is touched.")
    with running_lab() as lab:
        for name, (machine, pool) in _NODES.items():
            lab.add_node(name, machine, {POOL_LABEL: pool})
        before = {name: lab.nodes[name].host.drivers() for name in _NODES}
        project = _write_project(lab.folder / "demo")
        pulumi_cli.run(lab.plane, project, "stack", "init", "demo")

        def pulumi(*arguments: str) -> None:
            with _step(f"pulumi {' '.join(arguments)}"):
                unattended = () if arguments[0] == "preview" else ("--yes", "--skip-preview")
                print(f"  {_changes(pulumi_cli.run(lab.plane, project, *arguments, *unattended))}")

        pulumi("preview")
        pulumi("up")
        _show(lab, "After pulumi up")
        pulumi("up", "--expect-no-changes")
        with _step("a workload asks for two NVLinked GPUs"):
            lab.start_workload(_WORKLOAD, {"gpu-fabric.io/hgx-x2": 2, "gpu-fabric.io/hgx-slots": 2})
            wait_for(lambda: lab.workload_phase(_WORKLOAD) == "Running" and _holders(lab, "hgx-1"), "the workload")
        _show(lab, "With the workload running")
        lab.stop_workload(_WORKLOAD)
        pulumi("destroy")
        _show(lab, "After pulumi destroy")
        if {name: lab.nodes[name].host.drivers() for name in _NODES} != before:
            raise LabError("a function is not back on the driver that it began with")
    print(f"Every function is on the driver that it began with. The demo took {time.monotonic() - began:.0f} s.")


def _write_project(folder: Path) -> Path:
    folder.mkdir()
    config = {f"demo:{key}": value for key, value in _ARGUMENTS.items()}
    (folder / "Pulumi.yaml").write_text("name: demo\nruntime: python\n")
    (folder / "Pulumi.demo.yaml").write_text(json.dumps({"config": config}))
    (folder / "__main__.py").write_text("from pulumi_gpu_fabric import stack\n\nstack.run()\n")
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
    Console(width=100).print(table)
