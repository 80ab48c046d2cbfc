"""`gpu-fabric discover` and `gpu-fabric support-bundle`."""

import io
import tarfile
import time
from pathlib import Path

import click

from gpu_fabric import __version__
from gpu_fabric.api.views.base import Labels
from gpu_fabric.cli.cluster_access import checked_name, connected, context_option, kubeconfig_option
from gpu_fabric.controller.sources import snapshot_sources
from gpu_fabric.kube.api import Api
from gpu_fabric.site import bundle, hardware
from gpu_fabric.site.cluster_file import cluster_file
from gpu_fabric.spec import SpecError
from gpu_fabric.spec.cluster import Installation
from gpu_fabric.text import inert

__all__ = ["discover", "support_bundle"]

_LARGEST_INVENTORY = 1024 * 1024


@click.command()
@click.option(
    "--inventory",
    "inventories",
    multiple=True,
    type=click.Path(path_type=Path, readable=False),
    metavar="NODE.json",
    help="What `gpu-fabric inventory --json` printed on a node, in place of the cluster. Repeat for more.",
)
@click.option("--image", default=f"registry.example.com/gpu-fabric:{__version__}", help="The file's `image`.")
@kubeconfig_option
@context_option
def discover(inventories: tuple[Path, ...], image: str, kubeconfig: Path | None, context: str) -> None:
    """Print a cluster file with a pool for each kind of GPU node.

    A node is known by its agent's report, or before that by the labels of Node Feature Discovery or the GPU Operator.
    """
    try:
        image = Installation.parse({"image": image}).image
    except SpecError as error:
        raise click.BadParameter(error.problems[0].message, param_hint="--image") from None
    others: list[Labels] = []
    if inventories:
        machines = list(filter(None, map(_of_inventory, inventories)))
    else:
        with connected(kubeconfig, context) as api:
            machines, others = _of_cluster(api)
    if not machines:
        fix = "install Node Feature Discovery, or give each node's `gpu-fabric inventory --json` with --inventory"
        raise click.ClickException(
            "no NVIDIA GPU is listed there" if inventories else f"no node shows an NVIDIA GPU; {fix}"
        )
    click.echo(cluster_file(machines, others, image), nl=False)


@click.command("support-bundle")
@click.option(
    "--output",
    "-o",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="The archive to write. The default is gpu-fabric-support-TIME.tar.gz.",
)
@click.option(
    "--node",
    "nodes",
    multiple=True,
    metavar="NAME",
    help=f"Take this node's logs. The default is {bundle.MOST_NODES_WITH_LOGS} nodes, those in trouble first.",
)
@kubeconfig_option
@context_option
def support_bundle(output: Path | None, nodes: tuple[str, ...], kubeconfig: Path | None, context: str) -> None:
    """Collect one archive for a bug report: status, our objects, their nodes, events and logs.

    It holds no Secret and no user data. It does name nodes, images, and the pods that hold GPUs.
    """
    output = output or Path(time.strftime("gpu-fabric-support-%Y%m%dT%H%M%SZ.tar.gz", time.gmtime()))
    with connected(kubeconfig, context) as api:
        files = bundle.collect(api, [checked_name(name, "--node") for name in nodes])
    try:
        with tarfile.open(output, "x:gz") as archive:
            for name, text in files.items():
                entry, content = tarfile.TarInfo(f"gpu-fabric-support/{name}"), text.encode(errors="replace")
                entry.size, entry.mtime = len(content), int(time.time())
                archive.addfile(entry, io.BytesIO(content))
    except OSError as error:
        raise click.ClickException(f"cannot write {output} ({error.strerror}); give another --output") from None
    if missed := files.get("errors.txt", "").count("\n"):
        click.echo(f"warning: {missed} files could not be read; errors.txt in the archive says why", err=True)
    click.echo(output)


def _of_inventory(path: Path) -> hardware.Machine | None:
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_INVENTORY + 1)
        if len(content) > _LARGEST_INVENTORY:
            raise ValueError("it is larger than 1 MiB, which no inventory is")
        return hardware.of_inventory(path.name.removesuffix(path.suffix), content)
    except (OSError, ValueError, SpecError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        fix = "save the output of `gpu-fabric inventory --json` as NODE.json"
        raise click.ClickException(inert(f"cannot use {path}: {cause}; {fix}")) from None


def _of_cluster(api: Api) -> tuple[list[hardware.Machine], list[Labels]]:
    sources = snapshot_sources("")
    nodes = dict(sources["nodes"].read(api))
    machines = hardware.of_cluster(nodes, dict(sources["gpu_nodes"]._replace(optional=True).read(api)))
    with_gpus = {machine.name for machine in machines}
    return machines, [node.labels for name, node in nodes.items() if name not in with_gpus]
