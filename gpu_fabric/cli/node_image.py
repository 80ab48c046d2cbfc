"""`gpu-fabric node-image`."""

import json
from pathlib import Path

import click

from gpu_fabric.node_image import render
from gpu_fabric.node_image.merge.user_data import MAX_BYTES
from gpu_fabric.spec import ClusterSpec, PoolSpec, SpecError, load_cluster
from gpu_fabric.spec.rules import node_image as node_image_rules
from gpu_fabric.spec.warnings import warning_lines


@click.command("node-image")
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--pool", "pool_name", metavar="NAME", help="The pool. Not needed if only one has a nodeImage.")
@click.option("--user-data", metavar="FILE", help="Your own user data, to merge in; - for standard input.")
@click.option("--schematic", is_flag=True, help="Talos: print the Image Factory schematic instead of the patch.")
@click.option("--json", "as_json", is_flag=True, help="Print the text and the data as one JSON object.")
def node_image(file: Path, pool_name: str | None, user_data: str | None, schematic: bool, as_json: bool) -> None:
    """Print the user data that makes a pool's nodes boot ready.

    FILE is a cluster file or a Pulumi stack file.
    """
    if schematic and as_json:
        raise click.UsageError("give either --schematic or --json, which includes the schematic")
    try:
        cluster = load_cluster(file)
        pool = _choose(cluster, pool_name, file)
        image = render(pool, None if user_data is None else _read(user_data))
    except SpecError as error:
        raise click.ClickException(str(error)) from None
    text = image.schematic_text if schematic else image.text
    if text is None:
        raise click.ClickException(f"only Talos has a schematic, and pool {pool.name} is {image.os}; drop --schematic")
    # The image's own warnings know what the user data has settled.
    about_image = list(node_image_rules.warnings(pool))
    others = [warning for warning in pool.warnings() if warning not in about_image]
    for warning in warning_lines([*others, *image.warnings], cluster.accept_warnings):
        click.echo(f"warning: {warning}", err=True)
    if not schematic and not as_json and image.schematic and image.schematic["customization"]:
        click.echo("note: these nodes also need an image built from the schematic that --schematic prints", err=True)
    # As bytes, so that the locale cannot change them.
    click.echo((json.dumps(image.to_data(), indent=2) + "\n" if as_json else text).encode(), nl=False)


def _choose(cluster: ClusterSpec, name: str | None, file: Path) -> PoolSpec:
    if not cluster.pools:
        raise click.ClickException(f"{file} has no pools; add one with a nodeImage")
    if name is None:
        found = [pool for pool in cluster.pools if pool.node_image] or list(cluster.pools)
    else:
        found = [pool for pool in cluster.pools if pool.name == name.strip().lower()]
    if len(found) != 1:
        cause = "several pools" if name is None else f"no pool {name}"
        names = ", ".join(pool.name for pool in cluster.pools)
        raise click.ClickException(f"{file} has {cause}; give --pool with one of {names}")
    return found[0]


def _read(path: str) -> bytes:
    try:
        with click.open_file(path, "rb") as source:
            content: bytes = source.read(MAX_BYTES + 1)
    except OSError as error:
        raise click.ClickException(f"{path} cannot be read ({error.strerror}); check --user-data") from None
    return content
