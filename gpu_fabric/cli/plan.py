"""`gpu-fabric plan`."""

import json
from pathlib import Path

import click

from gpu_fabric.cli.cluster_access import connected, context_option, kubeconfig_option
from gpu_fabric.cli.cluster_file import file_argument, loaded
from gpu_fabric.cli.host_options import json_option
from gpu_fabric.insight import live
from gpu_fabric.insight.impact_text import impact_text
from gpu_fabric.insight.presenting import as_data
from gpu_fabric.manifests.cluster import render
from gpu_fabric.spec.files import has_secrets

__all__ = ["plan"]

_DISRUPTIVE = 3


@click.command()
@file_argument
@json_option
@kubeconfig_option
@context_option
def plan(file: Path, as_json: bool, kubeconfig: Path | None, context: str) -> None:
    """Say what applying a cluster file or stack file would do to each live node, and which VMs it would wait for.

    Changes nothing. The exit status is 3 if a node would be drained or released, and else 0.
    """
    cluster = loaded(file)
    if has_secrets(file):
        click.echo("warning: only Pulumi can read this file's secrets, so each of them counts as changed", err=True)
    with connected(kubeconfig, context) as api:
        impact = live.impact(api, render(cluster), cluster.namespace)
    click.echo(json.dumps(as_data(impact), indent=2) if as_json else impact_text(impact))
    if impact.disruptive:
        raise click.exceptions.Exit(_DISRUPTIVE)
