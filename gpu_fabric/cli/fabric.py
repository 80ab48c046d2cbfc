"""`gpu-fabric fabric`: the partitions and the module map of one host's HGX board."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import click

from gpu_fabric.cli.device_options import checked_addresses
from gpu_fabric.cli.host_options import host_root_option, json_option, resolve_state_dir, state_dir_option, working_on
from gpu_fabric.fabric import Board, Driver, FabricError, ModuleMap, Partition
from gpu_fabric.host import Host
from gpu_fabric.pci import Kind, holders, scan

__all__ = ["fabric"]

_CELL = 6
_partition_argument = click.argument("partition", type=click.IntRange(0, 2**32 - 1), metavar="ID")


class _Node:
    def __init__(self, host: Host, state_dir: Path | None) -> None:
        self.host = host
        self.inventory = scan(self.host)
        if not self.inventory.nvswitches:
            raise FabricError("This host has no NVSwitch, so it has no partitions. Run this on an HGX node, as root.")
        driver = Driver.find(self.host)
        known = ModuleMap.load(self.host, self.inventory, resolve_state_dir(self.host, state_dir))
        if any(gpu.driver == "nvidia" for gpu in known.unknown(self.inventory)):
            known = known.with_reading(driver)
        self.modules, self.unknown = known.modules, [gpu.address for gpu in known.unknown(self.inventory)]
        self.board = Board(driver, lambda: self.modules)

    def partition(self, id_: int) -> Partition | None:
        return next((partition for partition in self.board.table() if partition.id == id_), None)


@contextlib.contextmanager
def _node(host_root: Path, state_dir: Path | None) -> Iterator[_Node]:
    try:
        with working_on(host_root) as host:
            yield _Node(host, state_dir)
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
    with _node(host_root, state_dir) as node:
        table = node.board.table()
    if as_json:
        click.echo(json.dumps({"partitions": [vars(partition) for partition in table]}))
    else:
        click.echo("\n".join(_draw(table, node.modules)))


@fabric.command("map")
@_host_options
def show_map(host_root: Path, state_dir: Path | None, as_json: bool) -> None:
    """Show which PCI address each module ID has."""
    with _node(host_root, state_dir) as node:
        modules = sorted(node.modules.items())
    if as_json:
        listed = [{"id": module, "address": address} for module, address in modules]
        click.echo(json.dumps({"modules": listed, "unknown": node.unknown}))
    else:
        click.echo("MODULE  ADDRESS")
        for module, address in (*modules, *(("?", address) for address in node.unknown)):
            click.echo(f"{module:>6}  {address}")
    if node.unknown:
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
    with _node(host_root, state_dir) as node:
        wanted = node.partition(partition) if vfs else None
        node.board.activate(partition, _in_module_order(node, wanted, vfs) if wanted else vfs)
        _report(node, partition, as_json)


@fabric.command()
@_partition_argument
@click.option("--force", is_flag=True, help="Even if a VM is using it. That VM loses NVLink.")
@_host_options
def deactivate(partition: int, force: bool, host_root: Path, state_dir: Path | None, as_json: bool) -> None:
    """Take a partition's NVLinks down."""
    with _node(host_root, state_dir) as node:
        wanted = node.partition(partition)
        if wanted and wanted.active and not force:
            _refuse_if_used(node, wanted)
        node.board.deactivate(partition)
        _report(node, partition, as_json)


def _in_module_order(node: _Node, partition: Partition, vfs: list[str]) -> list[str]:
    by_gpu = {}
    for address in vfs:
        function = node.inventory.functions.get(address)
        if function is None or function.kind is not Kind.VF:
            raise FabricError(f"{address} is not a virtual function on this host. See `gpu-fabric inventory`.")
        by_gpu[node.host.link(f"sys/bus/pci/devices/{address}/physfn")] = address
    gpus = [node.modules.get(module, f"module {module}") for module in partition.modules]
    if len(vfs) != len(gpus) or by_gpu.keys() != set(gpus):
        raise FabricError(f"Partition {partition.id} needs one virtual function of each of {', '.join(gpus)}.")
    return [by_gpu[gpu] for gpu in gpus]


def _refuse_if_used(node: _Node, partition: Partition) -> None:
    vfs = [vf for activation in node.board.activations() if activation.id == partition.id for vf in activation.vfs]
    unmapped = node.unknown if len(partition.addresses) < len(partition.modules) else []
    found = holders(node.host, node.inventory, vfs or [*partition.addresses, *unmapped])
    if users := dict.fromkeys(str(holder) for holder in found if not holder.is_persistence_daemon):
        raise FabricError(f"Partition {partition.id} is in use by {', '.join(users)}. Stop that, or add --force.")


def _report(node: _Node, id_: int, as_json: bool) -> None:
    partition = next(each for each in node.board.last_table() if each.id == id_)
    state = "active" if partition.active else "inactive"
    gpus = ", ".join(node.modules.get(module, f"module {module}") for module in partition.modules)
    click.echo(json.dumps(vars(partition)) if as_json else f"Partition {id_} is {state}: {gpus}")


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
