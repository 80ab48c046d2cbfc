"""A lab that stays up between commands, kept by a process in the background."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from gpu_fabric.lab import background, pulumi_cli
from gpu_fabric.lab.cluster import POOL_LABEL, running_lab
from gpu_fabric.lab.console import LabError, say
from gpu_fabric.lab.processes import PYTHON

STACK = "lab"


class NodeRequest(NamedTuple):
    name: str
    machine: str

    @property
    def pool(self) -> str:
        """`hgx` for hgx-1."""
        return self.name.rstrip("0123456789").rstrip("-") or self.name


def start(nodes: Sequence[NodeRequest]) -> background.Record:
    return background.start([*PYTHON, "-m", "gpu_fabric.lab.keeper", json.dumps(nodes)])


def select_stack(environment: Mapping[str, str]) -> bool:
    """In a project that has a file for the lab's stack, make that stack and select it. A later choice stands."""
    if not Path("Pulumi.yaml").exists() or not any(
        Path(each, f"Pulumi.{STACK}.yaml").exists() for each in (".", "stacks")
    ):
        return False

    def stack(*arguments: str) -> str:
        command = ["pulumi", "stack", *arguments, "--non-interactive", "--color=never"]
        return subprocess.run(
            command, env={**os.environ, **environment}, capture_output=True, text=True, check=True
        ).stdout

    try:
        is_current = {each["name"]: each["current"] for each in json.loads(stack("ls", "--json"))}
        if STACK not in is_current or not any(is_current.values()):
            stack("select", "--create", STACK)
    except subprocess.CalledProcessError as error:
        say(f"The stack {STACK} could not be made: {error.stderr.strip()}")
        return False
    return True


def _keep(nodes: str, *held: str) -> None:
    requests = [NodeRequest(*node) for node in json.loads(nodes)]
    with background.kept(*held) as stay, running_lab(kubevirt=True) as lab:
        for node in requests:
            lab.add_node(node.name, node.machine, {POOL_LABEL: node.pool})
        pulumi_cli.link_programs(lab.folder)
        stay({"nodes": requests, "folder": str(lab.folder), "kubeconfig": str(lab.plane.kubeconfig)})


if __name__ == "__main__":
    try:
        _keep(*sys.argv[1:])
    except LabError as error:
        sys.exit(str(error))
