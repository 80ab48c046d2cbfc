"""`gpu-fabric lab fault`."""

from pathlib import Path

import click

from gpu_fabric.cli.device_options import checked_addresses
from gpu_fabric.cli.lab_errors import lab_errors
from gpu_fabric.host import LAB_FOLDER, HostError
from gpu_fabric.lab import faults
from gpu_fabric.lab.hardware import SimulatedHost

__all__ = ["fault"]

_CATALOGUE = "\b\nFAULT is one of:\n" + "\n".join(f"  {name:<17}{each.summary}" for name, each in faults.FAULTS.items())


@click.command(epilog=_CATALOGUE)
@click.argument("node")
@click.argument("name", metavar="FAULT", type=click.Choice(list(faults.FAULTS), case_sensitive=False))
@click.option(
    "--device-id",
    "-d",
    "addresses",
    multiple=True,
    callback=checked_addresses,
    metavar="ADDR",
    help="The GPU's PCI address.",
)
@click.option("--mend", is_flag=True, help="End the fault. For a GPU, that ends all of its faults.")
@click.option(
    "--host-root",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    metavar="DIR",
    help="NODE's simulated tree, if it is not in the lab of `lab up`.",
)
def fault(node: str, name: str, addresses: tuple[str, ...], mend: bool, host_root: Path | None) -> None:
    """Break a simulated GPU or Fabric Manager, or mend it, to rehearse a failure."""
    chosen = faults.FAULTS[name]
    if len(addresses) > 1:
        raise click.UsageError("Give one --device-id, and run the command again for the next GPU.")
    if addresses and chosen.device == "none":
        raise click.UsageError(f"{name} strikes the whole node. Leave out --device-id.")
    action = chosen.mend if mend else chosen.cause
    if isinstance(action, str):
        raise click.UsageError(f"{name} needs no --mend. {action}")
    root = host_root or _tree_of(node)
    if not (root / LAB_FOLDER).exists():
        raise click.ClickException(f"{root} is not a simulated host. Give a node's tree, as `lab up` prints it.")
    address = addresses[0] if addresses else ""
    try:
        host = SimulatedHost(root)
        if address:
            faults.require_gpu(host, address)
        elif chosen.device == "required":
            raise click.UsageError(f"{name} needs --device-id. The GPUs of {node} are {faults.gpus_of(host)}.")
        action(host, address)
    except HostError as error:
        raise click.ClickException(str(error)) from None
    click.echo(f"{' '.join(filter(None, [node, address]))}: {'Mended' if mend else chosen.summary}.")


def _tree_of(node: str) -> Path:
    with lab_errors():
        from gpu_fabric.lab import background, programs

        with programs.cache_lock("lab"):
            record = background.running()
    if record is None:
        raise click.ClickException('No lab is up. Start one with eval "$(gpu-fabric lab up)".')
    names = [name for name, _ in record["nodes"]]
    if node.lower() not in names:
        raise click.ClickException(f"The lab has no node {node[:40]!r}. Choose from {', '.join(names)}.")
    return Path(record["folder"], "n", node.lower())
