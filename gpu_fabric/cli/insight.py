"""`gpu-fabric status` and `gpu-fabric explain`."""

import contextlib
import json
import logging
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import click

from gpu_fabric.cli.cluster_access import checked_name, connected, context_option, kubeconfig_option, not_found, whole
from gpu_fabric.cli.host_options import json_option
from gpu_fabric.controller.evaluation import evaluate
from gpu_fabric.insight import live
from gpu_fabric.insight.cluster import Cluster
from gpu_fabric.insight.explanation import Explanation, explain_node, explain_pool
from gpu_fabric.insight.overview import Overview, overview
from gpu_fabric.insight.presenting import as_data, explanation_text, status_text
from gpu_fabric.insight.reading import Reader
from gpu_fabric.insight.workload_reading import WorkloadReader
from gpu_fabric.insight.workloads import explain_workload
from gpu_fabric.kube.api import Api, ApiError

__all__ = ["explain", "status"]

_SPELLINGS = {
    "node": ("node", "no", "gpunode"),
    "pool": ("pool", "gpupool"),
    "vm": ("vm", "vmi", "virtualmachine", "virtualmachineinstance"),
    "pod": ("pod", "po"),
}
_KIND_BY_SPELLING = {each + end: kind for kind, words in _SPELLINGS.items() for each in words for end in ("", "s")}
_FINDERS = {"vm": WorkloadReader.virtual_machine, "pod": WorkloadReader.pod}
_LOST = "The API server does not answer, or refuses. Trying again."


@click.command()
@click.option("--pool", metavar="NAME", help="Show only this pool.")
@click.option("--devices", is_flag=True, help="Also list every PCI function, partition and resource.")
@click.option("--watch", "-w", is_flag=True, help="Show each change until Ctrl-C. With --json, one object a line.")
@json_option
@kubeconfig_option
@context_option
def status(pool: str | None, devices: bool, watch: bool, as_json: bool, kubeconfig: Path | None, context: str) -> None:
    """Show the pools, their nodes, who holds which GPUs and partitions, and which GPUs are out of service.

    FREE says how many VMs of each size could start now: `1:14 2:7` is fourteen with one GPU, or seven with two.
    """
    only = None if pool is None else checked_name(pool, "--pool")

    def seen_in(cluster: Cluster) -> Overview:
        seen = overview(cluster, evaluate(cluster.snapshot))
        # A watch may be started before its pool exists, and goes on after it.
        if only and not watch and only not in cluster.snapshot.pools:
            raise not_found("pool", only, whole(cluster).snapshot.pools)
        return seen.of_pool(only) if only else seen

    def frame(cluster: Cluster) -> str:
        seen = seen_in(cluster)
        return json.dumps(as_data(seen), indent=None if watch else 2) if as_json else status_text(seen, devices=devices)

    with connected(kubeconfig, context) as api:
        reader = Reader(api)
        if watch:
            _follow(reader.watch(), frame, as_json)
        else:
            click.echo(frame(reader.read()))


@click.command()
@click.argument("subject", nargs=-1, required=True, metavar="[node|pool|vm|pod] NAME")
@click.option("--namespace", "-n", metavar="NAME", help="The VM's or pod's namespace. The default is the context's.")
@json_option
@kubeconfig_option
@context_option
def explain(
    subject: tuple[str, ...], namespace: str | None, as_json: bool, kubeconfig: Path | None, context: str
) -> None:
    """Give the one reason why a node, pool, VM or pod is not ready, and the fix.

    Without a kind, the first of those four with that name is taken; with a namespace, the first of VM and pod.
    A VM or pod can be written NAMESPACE/NAME. With rights in that namespace alone, the reason comes from there.
    """
    kinds, written_namespace, name = _subject(subject, namespaced=namespace is not None)
    namespace = None if namespace is None else checked_name(namespace, "--namespace")
    if written_namespace and namespace not in (None, written_namespace):
        raise click.UsageError(f"the namespace is given as both {written_namespace} and {namespace}; keep one")
    with connected(kubeconfig, context) as api:
        namespace = written_namespace or namespace or api.namespace
        try:
            kind, found = _explanation(api, kinds, namespace, name)
        except ApiError as error:
            if error.code != 403 or ("pod" not in kinds and "vm" not in kinds):
                raise
            kind, found = _for_a_tenant(api, kinds, namespace, name)
    within = namespace if kind in ("vm", "pod") else None
    if as_json:
        click.echo(json.dumps(as_data(found, kind=kind, namespace=within, name=name), indent=2))
    else:
        click.echo(explanation_text(f"{kind} {within}/{name}" if within else f"{kind} {name}", found))


def _explanation(api: Api, kinds: list[str], namespace: str, name: str) -> tuple[str, Explanation]:
    cluster = whole(Reader(api).read())
    snapshot, evaluation = cluster.snapshot, evaluate(cluster.snapshot)
    if "node" in kinds and name in snapshot.nodes:
        return "node", explain_node(snapshot.nodes[name], cluster, evaluation)
    if "pool" in kinds and name in snapshot.pools:
        return "pool", explain_pool(evaluation.pools[name], cluster, evaluation)
    for kind, find in _FINDERS.items():
        if kind in kinds and (workload := find(WorkloadReader(api, namespace), name)):
            return kind, explain_workload(workload, cluster, evaluation)
    known = [*(snapshot.nodes if "node" in kinds else ()), *(snapshot.pools if "pool" in kinds else ())]
    raise not_found(" or ".join(kinds), name, known, namespace if {"vm", "pod"} & set(kinds) else "")


def _for_a_tenant(api: Api, kinds: list[str], namespace: str, name: str) -> tuple[str, Explanation]:
    for kind, find in _FINDERS.items():
        if kind in kinds and (workload := find(reader := WorkloadReader(api, namespace), name)):
            return kind, live.explain_within(reader, workload)
    raise not_found(" or ".join(kind for kind in kinds if kind in _FINDERS), name, (), namespace)


def _subject(words: tuple[str, ...], *, namespaced: bool = False) -> tuple[list[str], str | None, str]:
    """The kinds to try, the namespace and the name. kubectl's `pod/NAME` is understood."""
    parts = "/".join(words).split("/")
    kind = _KIND_BY_SPELLING.get(parts[0].strip().lower().partition(".")[0]) if parts[1:] else None
    rest = parts[1:] if kind else parts
    if len(words) > 2 or len(rest) > (1 if kind in ("node", "pool") else 2) or (len(words) == 2 and not kind):
        raise click.UsageError("write `node NAME`, `pool NAME`, `vm [NAMESPACE/]NAME` or `pod [NAMESPACE/]NAME`")
    *namespace, name = (checked_name(part, "NAME") for part in rest)
    kinds = [kind] if kind else ["vm", "pod"] if namespace or namespaced else list(_SPELLINGS)
    return kinds, next(iter(namespace), None), name


def _follow(clusters: Iterator[Cluster | None], frame: Callable[[Cluster], str], as_json: bool) -> None:
    logging.getLogger("gpu_fabric.kube").setLevel(logging.ERROR)  # each watch would report each retry
    redraw, shown = sys.stdout.isatty() and not as_json, None
    with contextlib.suppress(KeyboardInterrupt):
        for cluster in clusters:
            try:
                text = frame(cluster) if cluster else None
            except ApiError as error:
                if error.code:
                    raise
                text = None
            if text is None:
                click.echo(_LOST, err=True)
            elif text != shown:
                if redraw:
                    click.clear()
                click.echo(text if redraw or as_json or shown is None else f"\n---\n\n{text}")
            shown = text or ""
