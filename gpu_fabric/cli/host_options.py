"""The options that every command working on one host shares."""

from pathlib import Path

import click

from gpu_fabric.host import Host

__all__ = ["host_root_option", "json_option", "open_host", "resolve_state_dir", "state_dir_option"]

_LAB_MARKER = ".gpu-fabric-lab"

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
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Where the journal and module map are kept.  [default: var/lib/gpu-fabric under the host root]",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


def open_host(root: Path) -> Host:
    """The lab's simulated host if the tree is one of the lab's, else the real one."""
    if (root / _LAB_MARKER).exists():
        from gpu_fabric.lab.hardware import SimulatedHost

        return SimulatedHost(root)
    return Host(root)


def resolve_state_dir(host: Host, state_dir: Path | None) -> Path:
    """The value of `--state-dir`, or its default."""
    return state_dir or host.path("var/lib/gpu-fabric")
