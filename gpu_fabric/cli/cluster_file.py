"""What the commands that take a cluster file share."""

from pathlib import Path

import click

from gpu_fabric.spec import ClusterSpec, SpecError, load_cluster
from gpu_fabric.spec.warnings import warning_lines

file_argument = click.argument("file", type=click.Path(path_type=Path, readable=False))


def loaded(file: Path, *, warn: bool = True) -> ClusterSpec:
    """The file's cluster. Its warnings go to standard error."""
    try:
        cluster = load_cluster(file)
    except SpecError as error:
        raise click.ClickException(str(error)) from None
    for line in warning_lines(cluster.warnings(), cluster.accept_warnings) if warn else ():
        click.echo(f"warning: {line}", err=True)
    return cluster
