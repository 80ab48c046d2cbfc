"""The options that every command working on one host shares."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import click

from gpu_fabric.host import LAB_FOLDER, Host, HostError

__all__ = ["host_root_option", "json_option", "state_dir_option", "working_on"]


def _state_dir(ctx: click.Context, param: click.Parameter, value: str | None) -> Path | None:
    if value is not None and not value.strip():  # as a Path it would mean the working directory
        raise click.BadParameter("it is empty. Name a directory, or leave the flag out.")
    return None if value is None else Path(value)


host_root_option = click.option(
    "--host-root",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    default="/",
    envvar="HOST_ROOT",
    show_default=True,
    show_envvar=True,
    metavar="DIR",
    help="Where the host's sys, proc, dev and lib/modules are.",
)
state_dir_option = click.option(
    "--state-dir",
    type=click.Path(file_okay=False),
    callback=_state_dir,
    metavar="DIR",
    help="Where the journal and module map are kept.  [default: var/lib/gpu-fabric under the host root]",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


def resolve_state_dir(host: Host, state_dir: Path | None) -> Path:
    """The value of `--state-dir`, or its default."""
    return state_dir or host.path("var/lib/gpu-fabric")


@contextlib.contextmanager
def reporting_host_errors() -> Iterator[None]:
    """Ends the command with the message of a HostError, and no traceback."""
    try:
        yield
    except HostError as error:
        raise click.ClickException(str(error)) from None


@contextlib.contextmanager
def working_on(root: Path) -> Iterator[Host]:
    """The host under `root`, for a host command: simulated if the lab made that tree. A HostError ends the command."""
    with reporting_host_errors():
        if (root / LAB_FOLDER).exists():
            from gpu_fabric.lab.hardware import SimulatedHost

            yield SimulatedHost(root)
        else:
            yield Host(root)
