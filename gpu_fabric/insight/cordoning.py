"""Cordoning, uncordoning and retiring GPUs: what may be asked, the annotations for it, and how far it has got."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from gpu_fabric.api import cordons
from gpu_fabric.api.reasons import Reason
from gpu_fabric.api.views.gpu_node import DeviceView
from gpu_fabric.api.views.node import NodeView
from gpu_fabric.controller.evaluation import Evaluation, NodeEvaluation
from gpu_fabric.insight.cluster import Cluster
from gpu_fabric.insight.explanation import CONTROLLER_DOWN
from gpu_fabric.insight.overview import OUT_OF_SERVICE, STATEFUL_KINDS, node_overview
from gpu_fabric.plan.publishers import RunBy
from gpu_fabric.spec import names
from gpu_fabric.text import listing

Verb = Literal["cordon", "uncordon", "retire"]

_PREFIXES = {"cordon": names.CORDON_ANNOTATION_PREFIX, "retire": names.RETIRED_ANNOTATION_PREFIX}
_MOST_CHOICES = 24
_UPGRADE = "set `image` to the version of this command, and run `pulumi up`"


class RefusedError(Exception):
    """The request cannot be carried out. The message has the cause and the fix."""


@dataclass(frozen=True)
class Request:
    """What an administrator asks for. Without a `reason`, earlier words stay."""

    verb: Verb
    node: str
    addresses: tuple[str, ...]
    reason: str | None = None


@dataclass(frozen=True)
class Progress:
    """How a request stands. Until the agent has confirmed it, `unconfirmed` says why."""

    unconfirmed: str | None = None
    lasting: bool = False  # someone has to act before it can be confirmed
    lines: list[str] = field(default_factory=list)  # one for each address
    holders: list[str] = field(default_factory=list)  # the pods that a cordon waits for
    ignored: str | None = None  # why a confirmed cordon keeps nobody off


def annotations_for(request: Request, view: NodeView, evaluation: Evaluation) -> dict[str, str | None]:
    """The changes to the Node's annotations: none if it is so already. Raises `RefusedError`."""
    marked = _marked(view)
    _check(request, evaluation.nodes.get(request.node), set(marked.values()))
    theirs = [key for key, address in marked.items() if address in request.addresses]
    if request.verb == "uncordon":
        return dict.fromkeys(theirs)
    prefix = _PREFIXES[request.verb]
    earlier = cordons.read(prefix, view.annotations).reasons
    # A key that was written by hand may spell the address otherwise.
    wanted: dict[str, str | None] = dict.fromkeys(key for key in theirs if key.startswith(prefix))
    for address in request.addresses:
        wanted[cordons.key_for(prefix, address)] = request.reason or earlier.get(address, "")
    return {key: words for key, words in wanted.items() if view.annotations.get(key) != words}


def progress(request: Request, cluster: Cluster, evaluation: Evaluation) -> Progress:
    """How far the node has got with a request whose annotations are written. Raises `RefusedError` if it never will."""
    view, node = cluster.snapshot.nodes.get(request.node), evaluation.nodes.get(request.node)
    if view is None:
        raise RefusedError(f"node {request.node} has been deleted meanwhile, and its cordons with it")
    if not _holds(request, *(cordons.read(prefix, view.annotations).reasons for prefix in _PREFIXES.values())):
        raise RefusedError(f"someone has undone this {request.verb} meanwhile; see `gpu-fabric status`")
    if node is None and request.verb == "uncordon":
        return Progress(lines=[f"{view.name} {address}: the node is in no pool" for address in request.addresses])
    if node is None:
        raise RefusedError(f"node {request.node} has left its pool meanwhile; see `gpu-fabric explain {request.node}`")
    gpus = [each for each in node.report.devices if each.selected and each.kind == "gpu"]
    too_old = node.report.reason == Reason.SPEC_NOT_UNDERSTOOD.value or (gpus and not any(each.state for each in gpus))
    if too_old and request.verb != "uncordon":
        return Progress(f"the agent on {node.name} is too old to {request.verb} a GPU; {_UPGRADE}", lasting=True)
    gpu_node = cluster.snapshot.gpu_nodes.get(node.name)
    if gpu_node is None or not _holds(request, gpu_node.cordons, gpu_node.retired):
        advice = "see its log, and check that it is no older than this command"
        cause = advice if evaluation.controller_runs else CONTROLLER_DOWN.message
        return Progress(f"the controller has not passed it on: {cause}")
    # A report from before a cordon still counts for the node, but confirms nothing.
    if node.stale or node.report.observed_generation != gpu_node.generation:
        return Progress(f"the agent on {node.name} is down or has not answered; see `gpu-fabric explain {node.name}`")
    seen = node_overview(cluster, node)
    devices = {device.address: device for device in seen.devices}
    lines = [f"{node.name} {each}: {_outcome(request.verb, devices.get(each))}" for each in request.addresses]
    if request.verb != "cordon":
        return Progress(lines=lines)
    holders = {each.holder for each in seen.devices if each.holder and each.address in request.addresses}
    return Progress(lines=lines, holders=sorted(holders), ignored=_ignored_by(node, request.addresses))


def _marked(view: NodeView) -> dict[str, str]:
    """The address of each annotation that cordons or retires one."""
    found = ((key, cordons.address_in(prefix, key)) for key in view.annotations for prefix in _PREFIXES.values())
    return {key: address for key, address in found if address}


def _holds(request: Request, cordoned: Mapping[str, str], retired: Mapping[str, str]) -> bool:
    if request.verb == "uncordon":
        return {*cordoned, *retired}.isdisjoint(request.addresses)
    return set(request.addresses) <= (cordoned if request.verb == "cordon" else retired).keys()


def _check(request: Request, node: NodeEvaluation | None, marked: set[str]) -> None:
    """Refuses an address that is neither the pool's nor marked already, as a retired GPU that has gone is."""
    name, devices = request.node, node.report.devices if node else ()
    choices = sorted({*marked, *(each.address for each in devices if each.selected and each.kind in STATEFUL_KINDS)})
    unknown = [address for address in request.addresses if address not in choices]
    if unknown and choices:
        causes = "; ".join(_why_not(address, name, devices) for address in unknown[:_MOST_CHOICES])
        raise RefusedError(f"{causes}; choose from {listing(choices, _MOST_CHOICES)}")
    if node is None and (unknown or request.verb != "uncordon"):
        raise RefusedError(f"node {name} is in no pool, so none of its GPUs is ours; see `gpu-fabric explain {name}`")
    if node and unknown:
        cause = f"the agent on {name} has reported no GPU of its pool ({node.status.reason})"
        raise RefusedError(f"{cause}; see `gpu-fabric explain {name}`")


def _why_not(address: str, node: str, devices: tuple[DeviceView, ...]) -> str:
    device = next((each for each in devices if each.address == address), None)
    if device is None:
        return f"node {node} has no GPU at {address}"
    if device.selected:
        return f"{address} is a card's {device.kind} function, which goes with its GPU"
    return f"the pool does not take the {device.kind} at {address}"


def _outcome(verb: Verb, device: DeviceView | None) -> str:
    if device is None:
        return {"cordon": "cordoned, and not on the bus", "uncordon": "not cordoned, and not listed"}.get(
            verb, "retired; the node need not have it"
        )
    state = f"faulty ({device.reason})" if device.state == "faulty" else device.state or "not in service"
    held = f" by {device.holder}" if device.state == "held" and device.holder else ""
    if verb == "retire":
        return f"retired for when it leaves the bus; until then it is {state}{held}"
    if verb == "uncordon":
        kept = f": {device.message}" if device.state in OUT_OF_SERVICE and device.message else ""
        return f"not cordoned, but still {state}{kept}" if kept else f"not cordoned, and {state}{held}"
    cordoned = f"cordoned, and {state}" if device.state == "faulty" else "cordoned"
    return f"{cordoned}; {device.holder} keeps it until it ends" if device.holder else f"{cordoned}; no pod holds it"


def _ignored_by(node: NodeEvaluation, addresses: Sequence[str]) -> str | None:
    in_share = node.report.share is not None and not set(addresses).isdisjoint(node.report.share.gpus)
    publisher = node.current.plan.groups[-1 if in_share else 0].publisher if node.current else None
    if publisher is None or publisher.run_by is RunBy.AGENT:
        return None
    who = "a publisher of your own" if publisher.run_by is RunBy.USER else publisher.title
    return (
        f"the cordon is recorded, but {who} knows nothing of it and may still hand the GPU out; "
        f"keep new pods off the whole node with `kubectl cordon {node.name}`"
    )
