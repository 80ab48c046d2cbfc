"""What the commands that talk to a cluster share: their options, names, and the words for a failed request."""

import contextlib
import difflib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import click

from gpu_fabric.insight.cluster import Cluster
from gpu_fabric.insight.explanation import crds_missing
from gpu_fabric.insight.reading import NotInstalledError
from gpu_fabric.kube.api import Api, ApiError
from gpu_fabric.spec.base.values import DNS_NAME_PATTERN
from gpu_fabric.text import inert, listing

_LONGEST_NAME = 253

kubeconfig_option = click.option(
    "--kubeconfig",
    type=click.Path(dir_okay=False, exists=True, path_type=Path),
    help="The kubeconfig file. The default is $KUBECONFIG, or ~/.kube/config.",
)
context_option = click.option(
    "--context", default="", metavar="NAME", help="Its context. The default is the current one."
)


def checked_name(text: str, hint: str) -> str:
    name = text.strip().lower()
    if len(name) > _LONGEST_NAME or not re.fullmatch(DNS_NAME_PATTERN, name):
        fix = f"is not a Kubernetes name; those have up to {_LONGEST_NAME} letters, digits, dots and inner hyphens"
        raise click.BadParameter(f"'{inert(text[:80])}' {fix}", param_hint=hint)
    return name


def not_found(kind: str, name: str, known: Iterable[str], namespace: str = "") -> click.ClickException:
    known = sorted(known)
    if close := difflib.get_close_matches(name, known, n=1):
        fix = f"did you mean {close[0]}?"
    elif namespace:
        fix = f"namespace {namespace} was searched, so give another with -n"
    else:
        fix = f"there are {listing(known)}" if known else "there are none"
    return click.ClickException(inert(f"there is no {kind} named {name}; {fix}"))


def whole(cluster: Cluster) -> Cluster:
    """The cluster, provided that it has all our CRDs. Without one, a node or pool would merely seem absent."""
    if cluster.snapshot.missing_kinds:
        cause = crds_missing(cluster.snapshot.missing_kinds)
        raise click.ClickException(f"{cause.reason}: {cause.message}")
    return cluster


@contextlib.contextmanager
def connected(kubeconfig: Path | None, context: str) -> Iterator[Api]:
    try:
        api = Api(kubeconfig, context=context)
    except ApiError as error:
        raise click.ClickException(inert(f"{error}, or check --kubeconfig and --context")) from None
    try:
        yield api
    except NotInstalledError:
        fix = "run `pulumi up` on a stack with a GpuPassthroughCluster, or check --context"
        raise click.ClickException(f"gpu-fabric is not installed in this cluster; {fix}") from None
    except ApiError as error:
        fixes = {401: "log in to the cluster again", 403: "ask for the read-only role in docs/how-to/debug.md"}
        fix = fixes.get(error.code, "check that the cluster is up, and --kubeconfig and --context")
        raise click.ClickException(inert(f"{error}; {fix}")) from None
