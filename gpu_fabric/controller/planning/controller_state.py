"""What only the running controller knows: which deadlines have passed, and which of its writes were refused.

It goes into each pool's `status.record`, so that `gpu-fabric status` comes to the same result. Nodes stand there as
digests, which keeps the status small whatever their names and numbers. The controller never reads it back.
"""

from collections.abc import Iterable, Mapping

from gpu_fabric.api.gpu_pool import MOST_LISTED, MOST_RECORDED, ControllerState, Refusal
from gpu_fabric.api.status import clip
from gpu_fabric.controller.planning.deadlines import Deadlines, digest, pool_subject
from gpu_fabric.controller.snapshot import Snapshot

# The API server's answer to each write that it turned down, by kind and name.
Refused = Mapping[tuple[str, str], str]

_NODE_KINDS = ("Node", "GpuNode")
_UNRECORDED = "the pool's status has no room for the API server's answer; see the controller's log"


def refusal_of(node: str, refused: Refused) -> str | None:
    return refused.get(("Node", node)) or refused.get(("GpuNode", node))


def shared_refusals(refused: Refused) -> list[tuple[str, str, str]]:
    """The kind, name and answer of the refusals that concern every pool."""
    return sorted((kind, name, text) for (kind, name), text in refused.items() if kind not in (*_NODE_KINDS, "Event"))


def of_pool(pool: str, nodes: Iterable[str], deadlines: Deadlines, refused: Refused) -> ControllerState | None:
    """The part that concerns one pool. None while all is well."""
    if not refused and not deadlines.overdue:
        return None
    own = list(nodes)
    overdue = [each for subject in (pool_subject(pool), *own) for each in deadlines.overdue.get(subject, ())]
    of_nodes = [(kind, name, refused[kind, name]) for name in own for kind in _NODE_KINDS if (kind, name) in refused]
    answered = [*shared_refusals(refused)[:MOST_LISTED], *of_nodes[:MOST_LISTED]]
    if not overdue and not answered:
        return None
    return ControllerState.model_construct(
        deadline_seconds=round(deadlines.seconds) if overdue else 0,
        overdue=tuple(overdue[:MOST_RECORDED]),
        refusals=tuple(
            Refusal.model_construct(kind=kind, name=name, answer=clip(text)) for kind, name, text in answered
        ),
        refused_nodes=tuple(digest(name) for _, name, _ in of_nodes[MOST_LISTED:][:MOST_RECORDED]),
    )


def read(snapshot: Snapshot) -> tuple[Deadlines, Refused]:
    """The running controller's deadlines and refusals, from every pool's status."""
    parts = [pool.status.controller_state for pool in snapshot.pools.values()]
    refused = {(each.kind, each.name): each.answer for part in parts for each in part.refusals}
    if unanswered := {each for part in parts for each in part.refused_nodes}:
        nodes = [name for name in snapshot.nodes if digest(name) in unanswered and not refusal_of(name, refused)]
        refused |= {("Node", name): _UNRECORDED for name in nodes}
    seconds = max((part.deadline_seconds for part in parts), default=0)
    return Deadlines(seconds, frozenset(each for part in parts for each in part.overdue)), refused
