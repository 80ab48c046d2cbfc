"""`gpu-fabric agent` and `gpu-fabric controller`: what the image runs."""

import socket
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from gpu_fabric.cli.host_options import host_root_option, reporting_host_errors, resolve_state_dir, state_dir_option
from gpu_fabric.host import LAB_FOLDER, Host, HostError
from gpu_fabric.spec import names

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

    from gpu_fabric.daemon.serving import Loop
    from gpu_fabric.kube.api import Api


def _address(_context: click.Context, _option: click.Parameter, value: str) -> tuple[str, int]:
    host, _, port = value.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise click.BadParameter(f"write HOST:PORT, such as 127.0.0.1:{names.HTTP_PORT}")
    return host.strip("[]"), int(port)


_listen = click.option(
    "--listen",
    default=f"127.0.0.1:{names.HTTP_PORT}",
    show_default=True,
    callback=_address,
    metavar="HOST:PORT",
    help="Where /healthz, /readyz and /metrics are served.",
)
_namespace = click.option(
    "--namespace",
    envvar="POD_NAMESPACE",
    default=names.DEFAULT_NAMESPACE,
    show_envvar=True,
    help="This pod's namespace.",
)
_pod = click.option("--pod", envvar="POD_NAME", default=socket.gethostname, show_envvar=True, help="This pod's name.")
_log_level = click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning"], case_sensitive=False),
    default="info",
    show_default=True,
)


@click.command()
@click.option("--node", envvar="NODE_NAME", required=True, show_envvar=True, help="This node's name.")
@click.option("--revision", envvar="POD_REVISION", default="", show_envvar=True, help="This pod's revision annotation.")
@click.option("--kubelet-dir", default=names.KUBELET_DIR, show_default=True, help="The kubelet's --root-dir.")
@host_root_option
@state_dir_option
@_namespace
@_pod
@_listen
@_log_level
@click.pass_obj
def agent(
    open_host: Callable[[Path], Host] | None,
    node: str,
    revision: str,
    kubelet_dir: str,
    host_root: Path,
    state_dir: Path | None,
    namespace: str,
    pod: str,
    listen: tuple[str, int],
    log_level: str,
) -> None:
    """Keep this node as its GpuNode says. Stopping it changes nothing on the node."""
    from gpu_fabric.agent.loop import Agent, Identity
    from gpu_fabric.daemon import logs

    logs.configure(log_level, node=node)
    with reporting_host_errors():
        host = (open_host or _real_host)(host_root)
        host.boot_id()
        host.kubelet_dir = kubelet_dir
        identity = Identity(node, f"{namespace}/{pod}", revision)
        loop = Agent(_connect(names.AGENT), host, resolve_state_dir(host, state_dir), identity)
    _serve(listen, loop, loop.metrics.registry)


@click.command()
@click.option(
    "--pod-deadline-seconds",
    type=click.IntRange(min=1),
    default=300,
    show_default=True,
    help="How long one of our pods may take to start or stop before its node counts as failed.",
)
@click.option("--manage-kubevirt/--no-manage-kubevirt", default=True, help="Whether to edit the KubeVirt resource.")
@_namespace
@_pod
@_listen
@_log_level
def controller(
    pod_deadline_seconds: int, manage_kubevirt: bool, namespace: str, pod: str, listen: tuple[str, int], log_level: str
) -> None:
    """Assign nodes to pools, pace changes and sum up status."""
    from gpu_fabric.controller.loop import Controller
    from gpu_fabric.daemon import logs

    logs.configure(log_level, pod=pod)
    api = _connect(names.CONTROLLER)
    loop = Controller(api, namespace, pod, pod_deadline_seconds=pod_deadline_seconds, manage_kubevirt=manage_kubevirt)
    _serve(listen, loop, loop.metrics.registry)


def _real_host(root: Path) -> Host:
    if (root / LAB_FOLDER).exists():  # no kernel answers writes there, and its programs would be run in a chroot
        raise HostError(
            f"{root} is a simulated host, and this agent works on real ones. Correct --host-root, "
            "or start the lab's agent: python -m gpu_fabric.cli.lab_main agent."
        )
    return Host(root)


def _connect(manager: str) -> "Api":
    from gpu_fabric.kube.api import Api, ApiError

    try:
        return Api(manager=manager)
    except ApiError as error:
        raise click.ClickException(str(error)) from None


def _serve(listen: tuple[str, int], loop: "Loop", registry: "CollectorRegistry") -> None:
    from gpu_fabric.daemon.serving import ProbeServer

    try:
        server = ProbeServer(*listen, loop, registry)
    except OSError as error:
        raise click.ClickException(f"cannot listen on {listen[0]}:{listen[1]} ({error}); change --listen") from None
    server.run()
