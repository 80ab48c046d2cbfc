"""Copying cordoned and retired GPUs from a Node's annotations into its GpuNode. It takes no turn, and never waits."""

from gpu_fabric.api import cordons
from gpu_fabric.api.reasons import Reason
from gpu_fabric.api.status import Note
from gpu_fabric.api.views.gpu_node import GpuNodeView
from gpu_fabric.controller.planning.node_state import NodeState
from gpu_fabric.controller.writes import Write, patch, write
from gpu_fabric.kube.api import Object
from gpu_fabric.spec import names
from gpu_fabric.text import listing

_ByKey = dict[str, dict[str, str]]  # by key of the spec, the administrator's words by address


def for_new_gpu_node(state: NodeState) -> tuple[Object, dict[str, str]]:
    """The keys and annotations that it starts with, so that its agent never offers a cordoned GPU."""
    wanted = _wanted(state)
    return {key: notes for key, notes in _as_spec(wanted).items() if notes}, _origin(state, wanted)


def update(state: NodeState, gpu_node: GpuNodeView) -> list[Write]:
    copied = {"cordons": dict(gpu_node.cordons), "retired": dict(gpu_node.retired)}
    if gpu_node.annotations.get(names.COPIED_FROM_ANNOTATION, state.node.uid) != state.node.uid:
        # The Node was registered again, and lost its annotations. Nobody meant to lift them.
        lost = {
            cordons.key_for(cordons.PREFIXES[key], address): words
            for key, notes in copied.items()
            for address, words in notes.items()
            if address not in cordons.read(cordons.PREFIXES[key], state.node.annotations).reasons
        }
        adopt = gpu_node.replacement({}, {**gpu_node.annotations, names.COPIED_FROM_ANNOTATION: state.node.uid})
        return [patch(state.node, {"metadata": {"annotations": lost}}), write("replace", gpu_node, adopt)]
    wanted = _wanted(state)
    if wanted == copied:
        return []
    annotations = {key: value for key, value in gpu_node.annotations.items() if key != names.COPIED_FROM_ANNOTATION}
    annotations[names.GENERATIONS_ANNOTATION] = f"{gpu_node.asked_since}-{gpu_node.generation + 1}"
    return [write("replace", gpu_node, gpu_node.replacement(_as_spec(wanted), annotations | _origin(state, wanted)))]


def warnings(state: NodeState) -> list[Note]:
    if not state.node.annotations:
        return []
    found = [cordons.read(prefix, state.node.annotations) for prefix in cordons.PREFIXES.values()]
    notes = []
    if ignored := [key for each in found for key in each.ignored]:
        message = f"the annotation {listing(ignored)} is ignored; remove it, and use `gpu-fabric cordon`"
        notes.append(Note(Reason.INVALID_CORDON, message))
    if not _understood(state) and (addresses := [address for each in found for address in each.reasons]):
        message = f"its agent is too old to cordon or retire {listing(addresses)}; let the upgrade reach this node"
        notes.append(Note(Reason.CORDON_PENDING, message))
    return notes


def _wanted(state: NodeState) -> _ByKey:
    annotations = state.node.annotations if state.node.annotations and _understood(state) else {}
    return {key: cordons.read(prefix, annotations).reasons for key, prefix in cordons.PREFIXES.items()}


def _understood(state: NodeState) -> bool:
    return all(names.KNOWS_CORDONS_ANNOTATION in pod.annotations for pod in state.pods_of("agent"))


def _as_spec(wanted: _ByKey) -> Object:
    return {
        key: [{"address": address, "reason": words} for address, words in notes.items()]
        for key, notes in wanted.items()
    }


def _origin(state: NodeState, wanted: _ByKey) -> dict[str, str]:
    return {names.COPIED_FROM_ANNOTATION: state.node.uid} if any(wanted.values()) else {}
