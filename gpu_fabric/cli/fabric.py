"""`gpu-fabric fabric`: the partitions and the module map of one host's HGX board."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import click

from gpu_fabric.cli.device_options import checked_addresses
from gpu_fabric.cli.host_options import host_root_option, json_option, resolve_state_dir, state_dir_option, working_on
from gpu_fabric.fabric import FabricError, Partition
from gpu_fabric.fabric.manual import ManualBoard

__all__ = ["fabric"]

_CELL = 6
_partition_argument = click.argument("partition", type=click.IntRange(0, 2**32 - 1), metavar="ID")


@contextlib.contextmanager
def _board(host_root: Path, state_dir: Path | None) -> Iterator[ManualBoard]:
    try:
        with working_on(host_root) as host:
            yield ManualBoard(host, resolve_state_dir(host, state_dir))
    except FabricError as error:
        raise click.ClickException(str(error)) from None


def _host_options(command: Callable[..., None]) -> Callable[..., None]:
    return host_root_option(state_dir_option(json_option(command)))


def _addresses(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> list[str]:
    addresses = list(checked_addresses(ctx, param, values))
    if len(set(addresses)) < len(addresses):
        raise click.BadParameter("an address is repeated. Give one virtual function for each GPU.")
    return addresses


@click.group()
def fabric() -> None:
    """List, activate and deactivate this host's NVLink partitions."""


@fabric.command("list")
@_host_options
def list_partitions(host_root: Path, state_dir: Path | None, as_json: bool) -> None:
    """Draw the partitions that Fabric Manager offers."""
    with _board(host_root, state_dir) as board:
        table = board.table()
    if as_json:
        click.echo(json.dumps({"partitions": [vars(partition) for partition in table]}))
    else:
        click.echo("\n".join(_draw(table, board.modules)))


@fabric.command("map")
@_host_options
def show_map(host_root: Path, state_dir: Path | None, as_json: bool) -> None:
    """Show which PCI address each module ID has."""
    with _board(host_root, state_dir) as board:
        modules = sorted(board.modules.items())
    if as_json:
        listed = [{"id": module, "address": address} for module, address in modules]
        click.echo(json.dumps({"modules": listed, "unknown": board.unknown}))
    else:
        click.echo("MODULE  ADDRESS")
        for module, address in (*modules, *(("?", address) for address in board.unknown)):
            click.echo(f"{module:>6}  {address}")
    if board.unknown:
        raise click.ClickException(
            "Only a GPU on nvidia can tell its module ID. Check --state-dir, or run `gpu-fabric restore` first."
        )


@fabric.command()
@_partition_argument
@click.option(
    "--vf",
    "vfs",
    multiple=True,
    callback=_addresses,
    metavar="ADDR",
    help="In vGPU mode, a virtual function. Repeat it for each GPU of the partition, in any order.",
)
@_host_options
def activate(partition: int, vfs: list[str], host_root: Path, state_dir: Path | None, as_json: bool) -> None:
    """Join a partition's GPUs by NVLink."""
    with _board(host_root, state_dir) as board:
        _report(board, board.activate(partition, vfs), as_json)


@fabric.command()
@_partition_argument
@click.option("--force", is_flag=True, help="Even if a VM is using it. That VM loses NVLink.")
@_host_options
def deactivate(partition: int, force: bool, host_root: Path, state_dir: Path | None, as_json: bool) -> None:
    """Take a partition's NVLinks down."""
    with _board(host_root, state_dir) as board:
        _report(board, board.deactivate(partition, force=force), as_json)


def _report(board: ManualBoard, partition: Partition, as_json: bool) -> None:
    state, gpus = "active" if partition.active else "inactive", ", ".join(board.gpus_of(partition))
    click.echo(json.dumps(vars(partition)) if as_json else f"Partition {partition.id} is {state}: {gpus}")


def _draw(table: list[Partition], addresses: Mapping[int, str]) -> Iterator[str]:
    """A row for each partition and a column for each module."""
    columns = sorted({module for partition in table for module in partition.modules})
    taken = {module for partition in table if partition.active for module in partition.modules}

    def line(heading: str, cells: list[str], state: str = "") -> str:
        return f"{heading:<9}{''.join(cell.center(_CELL) for cell in cells)}  {state}".rstrip()

    yield line("module", [str(module) for module in columns])
    yield line("PCI bus", [addresses[module].split(":")[1] if module in addresses else "?" for module in columns])
    for partition in sorted(table, key=lambda each: (-len(each.modules), each.id)):
        state = "active" if partition.active else "free" if taken.isdisjoint(partition.modules) else "overlaps"
        mark = "####" if partition.active else "----"
        yield line(f"ID {partition.id}", [mark if module in partition.modules else "" for module in columns], state)
