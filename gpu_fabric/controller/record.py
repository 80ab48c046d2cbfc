"""What only the running controller knows: which deadlines have passed, and which of its writes were refused.

It goes into each pool's status, so that `gpu-fabric status` can make the same plan. Nodes stand there as digests, which
keeps the status small whatever their names and numbers. The controller never reads it back.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from gpu_fabric.api.gpu_pool import MOST_LISTED, MOST_RECORDED
from gpu_fabric.api.status import clip
from gpu_fabric.controller.health import Patience, digest
from gpu_fabric.controller.snapshot import Snapshot
from gpu_fabric.kube.api import Object

# The API server's answer to each write that it turned down, by kind and name.
Refused = Mapping[tuple[str, str], str]

_NODE_KINDS = ("Node", "GpuNode")
_UNRECORDED = "the pool's status has no room for the API server's answer; see the controller's log"


class Recalled(NamedTuple):
    deadline_seconds: float
    overdue: frozenset[str]
    refused: Refused


def refusal_of(node: str, refused: Refused) -> str | None:
    return refused.get(("Node", node)) or refused.get(("GpuNode", node))


def shared_refusals(refused: Refused) -> list[tuple[str, str, str]]:
    """The kind, name and answer of those that concern every pool."""
    return sorted((kind, name, text) for (kind, name), text in refused.items() if kind not in (*_NODE_KINDS, "Event"))


def record(pool: str, nodes: Iterable[str], patience: Patience, refused: Refused) -> Object:
    """Empty while all is well."""
    if not refused and not patience.overdue:
        return {}
    own = list(nodes)
    overdue = [each for subject in (pool_subject(pool), *own) for each in patience.overdue.get(subject, ())]
    of_nodes = [(kind, name, refused[kind, name]) for name in own for kind in _NODE_KINDS if (kind, name) in refused]
    answered = [*shared_refusals(refused)[:MOST_LISTED], *of_nodes[:MOST_LISTED]]
    parts = {
        "deadlineSeconds": round(patience.seconds) if overdue else None,
        "overdue": overdue[:MOST_RECORDED],
        "refusals": [{"kind": kind, "name": name, "answer": clip(answer)} for kind, name, answer in answered],
        "refusedNodes": [digest(name) for _, name, _ in of_nodes[MOST_LISTED:][:MOST_RECORDED]],
    }
    return {key: value for key, value in parts.items() if value}


def pool_subject(pool: str) -> str:
    """Stands for a pool where deadlines are kept by node. No node has such a name."""
    return f"pool/{pool}"


def recall(snapshot: Snapshot) -> Recalled:
    records = [pool.get("status", {}).get("record", {}) for pool in snapshot.pools.values()]
    refused = {(each["kind"], each["name"]): each["answer"] for one in records for each in one.get("refusals", ())}
    if unanswered := {each for one in records for each in one.get("refusedNodes", ())}:
        nodes = [name for name in snapshot.nodes if digest(name) in unanswered and not refusal_of(name, refused)]
        refused |= {("Node", name): _UNRECORDED for name in nodes}
    seconds = max((one.get("deadlineSeconds", 0) for one in records), default=0)
    return Recalled(seconds, frozenset(each for one in records for each in one.get("overdue", ())), refused)
