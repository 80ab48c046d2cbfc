"""`gpu-fabric render`, `images` and `monitoring`: what a declaration deploys, with no cluster."""

import json
from pathlib import Path

import click

from gpu_fabric.cli.cluster_file import file_argument, loaded
from gpu_fabric.formats import yaml_text
from gpu_fabric.manifests import gitops
from gpu_fabric.manifests.cluster import images_of
from gpu_fabric.manifests.cluster import render as render_objects
from gpu_fabric.manifests.monitoring import alerts, dashboard, scraping
from gpu_fabric.spec import names
from gpu_fabric.spec.files import has_secrets
from gpu_fabric.store import replace_file

__all__ = ["images", "monitoring", "render"]


@click.command()
@file_argument
@click.option("--json", "as_json", is_flag=True, help="Print one JSON List instead of YAML documents.")
@click.option(
    "--output-dir",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help=f"Write the folders {', '.join(gitops.PARTS)} there, to apply in that order and delete in the reverse.",
)
def render(file: Path, as_json: bool, output_dir: Path | None) -> None:
    """Print the Kubernetes objects of a cluster file or stack file.

    Needs no Pulumi and no cluster. The warnings of a preview go to standard error. For kubectl, Argo CD or Flux, use
    --output-dir: as one stream, the objects can be neither applied for the first time nor deleted.
    """
    if as_json and output_dir:
        raise click.UsageError("give either --json or --output-dir, which writes YAML")
    cluster = loaded(file)
    objects = render_objects(cluster)
    if output_dir:
        _refuse_secrets(file, has_secrets(file))
        _write(
            {output_dir / part / "objects.yaml": yaml_text.dump(*each) for part, each in gitops.parts(objects).items()}
        )
    elif as_json:
        click.echo(json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}, indent=2))
    else:
        click.echo(yaml_text.dump(*objects), nl=False)


@click.command()
@file_argument
@click.option("--sources", is_flag=True, help="Put before each image the one to copy into `registryMirror` for it.")
def images(file: Path, sources: bool) -> None:
    """Print every image that a cluster file or stack file deploys, one to a line."""
    cluster = loaded(file, warn=False)
    deployed = images_of(cluster)
    _refuse_secrets(file, has_secrets(file, "image"))
    originals = images_of(cluster.model_copy(update={"registry_mirror": None}))
    lines = map(" ".join, zip(originals, deployed, strict=True)) if sources else deployed
    click.echo("\n".join(sorted(set(lines))))


@click.command()
@click.argument("part", type=click.Choice(["scrape-config", "rules", "dashboard"], case_sensitive=False))
@click.option("--namespace", "-n", default=names.DEFAULT_NAMESPACE, show_default=True, help="gpu-fabric's namespace.")
def monitoring(part: str, namespace: str) -> None:
    """Print Prometheus's scrape configuration or alert rules, or Grafana's dashboard, for use without an operator."""
    if part == "dashboard":
        click.echo(json.dumps(dashboard.model(), indent=1))
    else:
        content = alerts.rule_groups() if part == "rules" else {"scrape_configs": [scraping.job(namespace)]}
        click.echo(yaml_text.dump(content), nl=False)


def _refuse_secrets(file: Path, found: bool) -> None:
    if found:
        fix = "copy the values that `pulumi config --show-secrets` gives into a cluster file, and give that"
        raise click.ClickException(f"{file} holds secrets, which only Pulumi can read; {fix}")


def _write(files: dict[Path, str]) -> None:
    try:
        for path in files:  # first, so that a folder that cannot be made leaves every file as it was
            path.parent.mkdir(parents=True, exist_ok=True)
        for path, text in files.items():
            replace_file(path, text.encode())
            click.echo(path)
    except OSError as error:
        raise click.ClickException(f"cannot write {error.filename} ({error.strerror}); check --output-dir") from None
