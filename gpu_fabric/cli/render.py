"""`gpu-fabric render`."""

import json
from pathlib import Path

import click

from gpu_fabric.formats import yaml_text
from gpu_fabric.manifests.cluster import render as render_objects
from gpu_fabric.spec import SpecError, load_cluster


@click.command()
@click.argument("file", type=click.Path(path_type=Path, readable=False))
@click.option("--json", "as_json", is_flag=True, help="Print one JSON List instead of YAML documents.")
def render(file: Path, as_json: bool) -> None:
    """Print the Kubernetes objects of a cluster file or stack file.

    Needs no Pulumi and no cluster. The warnings of a preview go to standard error.
    """
    try:
        cluster = load_cluster(file)
    except SpecError as error:
        raise click.ClickException(str(error)) from None
    for warning in cluster.warnings():
        click.echo(f"warning: {warning}", err=True)
    objects = render_objects(cluster)
    if as_json:
        click.echo(json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}, indent=2))
    else:
        click.echo(yaml_text.dump(*objects), nl=False)
