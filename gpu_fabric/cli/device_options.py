"""How the host commands choose devices."""

from collections.abc import Callable
from typing import Any

import click
from click.core import ParameterSource

from gpu_fabric.pci import Selection, normalize_address

__all__ = ["boot_display_option", "checked_addresses", "device_option", "nvswitches_option", "selected"]


def checked_addresses(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> tuple[str, ...]:
    try:
        return tuple(map(normalize_address, values))
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


device_option = click.option(
    "--device-id",
    "-d",
    "addresses",
    multiple=True,
    callback=checked_addresses,
    metavar="ADDR",
    help="A PCI address, as lspci or nvidia-smi prints it. May be repeated.",
)
boot_display_option = click.option(
    "--allow-boot-display", is_flag=True, help="Take the boot display too, though the host's console goes dark."
)


def nvswitches_option(verb: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return click.option(
        f"--{verb}-nvswitches/--no-{verb}-nvswitches",
        "nvswitches",
        envvar="BIND_NVSWITCHES",
        show_envvar=True,
        help="With every GPU, take every NVSwitch too.",
    )


def selected(addresses: tuple[str, ...], nvswitches: bool, allow_boot_display: bool) -> Selection:
    """As in vfio-manage, asking for the NVSwitches never widens a request for named devices."""
    typed = click.get_current_context().get_parameter_source("nvswitches") is ParameterSource.COMMANDLINE
    if addresses and nvswitches and typed:
        click.echo("warning: with --device-id, only the NVSwitches that it names count. Name each one.", err=True)
    return Selection((), addresses, nvswitches and not addresses, allow_boot_display)
