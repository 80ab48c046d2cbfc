"""`gpu-fabric demo` and `gpu-fabric lab`."""

import re
import shlex
from pathlib import Path

import click

from gpu_fabric.cli.lab_errors import lab_errors
from gpu_fabric.cli.lab_fault import fault
from gpu_fabric.lab.hardware import MACHINES

_DEFAULT_NODES = {"hgx-1": "hgx-h100", "hgx-2": "hgx-b200", "workstation-1": "workstation"}
_MOST_NODES = 32


@click.command()
def demo() -> None:
    """Run the whole life of a stack against a real control plane and simulated GPU nodes."""
    with lab_errors():
        from gpu_fabric.lab import demo as lab_demo

        lab_demo.run()


@click.group()
def lab() -> None:
    """Keep a local cluster with simulated GPU nodes, to run your own stacks against."""


lab.add_command(fault)


def _nodes(_context: click.Context, _option: click.Parameter, given: tuple[str, ...]) -> list[tuple[str, str]]:
    nodes = [(name, machine) for name, _, machine in (each.lower().partition("=") for each in given)]
    for name, machine in nodes:
        if not re.fullmatch(r"[a-z]([-a-z0-9]{0,14}[a-z0-9])?", name) or name == "control" or machine not in MACHINES:
            fix = (
                f"a name of up to 16 letters, digits and hyphens, other than control, and one of {', '.join(MACHINES)}"
            )
            raise click.BadParameter(f"{name}={machine}: write NAME=MACHINE, with {fix}")
    if len(dict(nodes)) < len(nodes) or len(nodes) > _MOST_NODES:
        raise click.BadParameter(f"give at most {_MOST_NODES} nodes, each with its own name")
    return nodes


@lab.command()
@click.option(
    "--node",
    "nodes",
    multiple=True,
    callback=_nodes,
    metavar="NAME=MACHINE",
    help="A simulated node, labelled example.com/pool=<NAME without its number>. Repeat for more. "
    f"MACHINE is one of {', '.join(MACHINES)}.  "
    f"[default: {' '.join(map('='.join, _DEFAULT_NODES.items()))}]",
)
def up(nodes: list[tuple[str, str]]) -> None:
    """Start the lab unless it is up, and print its environment: eval "$(gpu-fabric lab up)"."""
    with lab_errors():
        from gpu_fabric.lab import background, cluster, keeper, programs, pulumi_cli

        with programs.cache_lock("lab"):
            record = background.running()
            if record is None:
                pulumi_cli.install()
                wanted = nodes or list(_DEFAULT_NODES.items())
                record = keeper.start([keeper.NodeRequest(*node) for node in wanted])
            elif nodes and nodes != list(map(tuple, record["nodes"])):
                raise click.ClickException("a lab with other nodes is up; run `gpu-fabric lab down` first")
            environment = pulumi_cli.variables(Path(record["folder"]), Path(record["kubeconfig"]))
            selected = keeper.select_stack(environment)
        for node in (keeper.NodeRequest(*each) for each in record["nodes"]):
            click.echo(f"Node {node.name}: {node.machine}, labelled {cluster.POOL_LABEL}={node.pool}", err=True)
        click.echo(f"Host trees are in {record['folder']}/n, and pod logs in {record['folder']}/pods.", err=True)
        first = "" if selected else f"`pulumi stack init {keeper.STACK}` and "
        click.echo(f"With this environment, run {first}`pulumi up`. End with `gpu-fabric lab down`.", err=True)
        for key, value in environment.items():
            click.echo(f"export {key}={shlex.quote(value)}")


@lab.command()
def down() -> None:
    """Stop the lab and delete everything in it, Pulumi's state included."""
    with lab_errors():
        from gpu_fabric.lab import background, programs

        with programs.cache_lock("lab"):
            was_up = background.stop()
        click.echo(
            "The lab is down. A shell that has its environment now points at nothing." if was_up else "No lab is up.",
            err=True,
        )
