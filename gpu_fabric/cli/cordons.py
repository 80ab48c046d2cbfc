"""`gpu-fabric cordon`, `uncordon` and `retire`."""

from collections.abc import Callable
from pathlib import Path

import click

from gpu_fabric.api.gpu_node import LONGEST_NOTE
from gpu_fabric.cli.cluster_access import checked_name, connected, context_option, kubeconfig_option, not_found, whole
from gpu_fabric.cli.device_options import checked_addresses
from gpu_fabric.clock import Clock
from gpu_fabric.controller.evaluation import evaluate
from gpu_fabric.insight import cordoning
from gpu_fabric.insight.cordoning import Progress, RefusedError, Request
from gpu_fabric.insight.reading import Reader
from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import Api, ApiError
from gpu_fabric.text import inert, listing

_CONFIRM_SECONDS = 30
_QUICK_POLL_SECONDS = 0.5
_SLOW_POLL_SECONDS = 3.0


def _checked_node(_context: click.Context, _argument: click.Parameter, text: str) -> str:
    kind, _, name = text.partition("/")
    return checked_name(name if name and kind.lower() in ("node", "nodes") else text, "NODE")


def _checked_reason(_context: click.Context, _option: click.Parameter, text: str | None) -> str | None:
    words = " ".join((text or "").lstrip("\ufeff").split())
    if len(words) > LONGEST_NOTE:
        raise click.BadParameter(f"it has {len(words)} characters; shorten it to {LONGEST_NOTE}")
    if odd := next((each for each in words if not each.isprintable()), None):
        raise click.BadParameter(f"it holds {odd!a}, which is not printable text; remove that")
    return words or None


_node = click.argument("node", callback=_checked_node)
_addresses = click.option(
    "--device-id",
    "-d",
    "addresses",
    multiple=True,
    required=True,
    callback=checked_addresses,
    metavar="ADDR",
    help="The GPU's PCI address, as lspci or nvidia-smi prints it. May be repeated.",
)
_reason = click.option(
    "--reason", callback=_checked_reason, metavar="TEXT", help=f"Why, in up to {LONGEST_NOTE} characters."
)


@click.command()
@_node
@_addresses
@_reason
@click.option("--wait", is_flag=True, help="Return only when no pod holds the GPUs, however long that takes.")
@kubeconfig_option
@context_option
def cordon(
    node: str, addresses: tuple[str, ...], reason: str | None, wait: bool, kubeconfig: Path | None, context: str
) -> None:
    """Take GPUs of one node out of service. A VM that holds one keeps it."""
    _carry_out(Request("cordon", node, tuple(dict.fromkeys(addresses)), reason), kubeconfig, context, wait=wait)


@click.command()
@_node
@_addresses
@kubeconfig_option
@context_option
def uncordon(node: str, addresses: tuple[str, ...], kubeconfig: Path | None, context: str) -> None:
    """Undo `cordon` or `retire` for GPUs of one node."""
    _carry_out(Request("uncordon", node, tuple(dict.fromkeys(addresses))), kubeconfig, context)


@click.command()
@_node
@_addresses
@_reason
@kubeconfig_option
@context_option
def retire(node: str, addresses: tuple[str, ...], reason: str | None, kubeconfig: Path | None, context: str) -> None:
    """Accept that one node lacks GPUs that have left its PCI bus."""
    _carry_out(Request("retire", node, tuple(dict.fromkeys(addresses)), reason), kubeconfig, context)


def _carry_out(request: Request, kubeconfig: Path | None, context: str, *, wait: bool = False) -> None:
    with connected(kubeconfig, context) as api:
        reader, clock = Reader(api), Clock()

        def look(node: str | None = request.node) -> Progress:
            cluster = whole(reader.read(node))
            try:
                return cordoning.progress(request, cluster, evaluate(cluster.snapshot))
            except RefusedError as error:
                raise click.ClickException(inert(str(error))) from None

        _annotate(api, reader, request)
        deadline = clock.monotonic() + _CONFIRM_SECONDS
        while (found := look()).unconfirmed and not found.lasting and clock.monotonic() < deadline:
            clock.sleep(_QUICK_POLL_SECONDS)
        if found.unconfirmed:
            found = look(None)  # only the whole cluster shows whether the controller runs
        if found.unconfirmed:
            pending = inert(f"the {request.verb} is recorded, but not yet in force: {found.unconfirmed}")
            if not wait:
                raise click.ClickException(pending)
            click.echo(f"Waiting: {pending}", err=True)
            found = _await(look, lambda each: not each.unconfirmed, clock)
        _show(found)
        if found.holders and wait:
            click.echo(inert(f"Waiting for {listing(found.holders)} to end. Ctrl-C leaves the cordon."), err=True)
            _show(_await(look, lambda each: not each.unconfirmed and not each.holders, clock))


def _annotate(api: Api, reader: Reader, request: Request) -> None:
    cluster = whole(reader.read())
    evaluation = evaluate(cluster.snapshot)
    if request.node not in cluster.snapshot.nodes:
        raise not_found("node", request.node, evaluation.nodes)
    try:
        annotations = cordoning.annotations_for(request, cluster.snapshot.nodes[request.node], evaluation)
        if annotations:
            api.patch(kinds.NODE, request.node, {"metadata": {"annotations": annotations}})
    except RefusedError as error:
        raise click.ClickException(inert(f"{error}. Nothing was changed.")) from None
    except ApiError as error:
        if error.code != 403:
            raise
        fix = "ask for the right to patch nodes, as in docs/how-to/debug.md"
        raise click.ClickException(inert(f"{error}; {fix}. Nothing was changed.")) from None


def _await(look: Callable[[], Progress], reached: Callable[[Progress], bool], clock: Clock) -> Progress:
    """Waits without a limit. A VM may run for days, so an API server that is away for a while ends nothing."""
    while True:
        clock.sleep(_SLOW_POLL_SECONDS)
        try:
            if reached(found := look()):
                return found
        except ApiError as error:
            if error.code in (401, 403):
                raise


def _show(found: Progress) -> None:
    for line in found.lines:
        click.echo(inert(line))
    if found.ignored:
        raise click.ClickException(inert(found.ignored))
