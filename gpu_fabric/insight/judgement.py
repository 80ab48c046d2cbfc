"""The controller's judgement of every node and pool, worked out again from the objects that it reads."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from gpu_fabric.controller.node_state import NodeState, Verdict, is_ready
from gpu_fabric.controller.plan import Planner
from gpu_fabric.controller.pools import Pool
from gpu_fabric.controller.snapshot import Snapshot
from gpu_fabric.controller.summary import Member, Summary, summarize
from gpu_fabric.spec import names

_ABOUT_NODES = re.compile(
    r"node (?P<nodes>[^:]+?)(?P<more> and \d+ more)?: (?P<reason>\w+): (?P<message>.*)", re.DOTALL
)


@dataclass(frozen=True)
class Judgement:
    """`members` are the nodes that a pool has or wants, by name."""

    pools: Mapping[str, Pool]
    summaries: Mapping[str, Summary]
    members: Mapping[str, Member]
    controller_runs: bool

    def nodes_of(self, pool: str) -> list[Member]:
        return [member for member in self.members.values() if pool in pool_names(member[0])]


def pool_names(node: NodeState) -> list[str]:
    """The pool that has the node, then the one that it is moving to."""
    return [name for name in dict.fromkeys((node.pool_name, node.owner.name if node.owner else "")) if name]


def judge(snapshot: Snapshot) -> Judgement:
    plan = Planner(math.inf).plan(snapshot, {})
    members = plan.members | dict(_failures_on_record(snapshot, plan.pools, plan.members))
    by_pool = defaultdict(list)
    for member in members.values():
        for name in pool_names(member[0]):
            by_pool[name].append(member)
    summaries = {}
    for name, pool in plan.pools.items():
        notes = _recorded(pool)
        pool.warnings += [note for note in notes if note.startswith("WriteRefused: ")]
        summaries[name] = summarize(pool, by_pool[name], overdue=any(note.startswith("Incomplete: ") for note in notes))
    controllers = (
        p for p in snapshot.pods.values() if p["metadata"]["labels"].get(names.COMPONENT_LABEL) == "controller"
    )
    return Judgement(plan.pools, summaries, members, any(map(is_ready, controllers)))


def _recorded(pool: Pool) -> list[str]:
    status = pool.obj.get("status", {})
    current = status.get("observedGeneration") == pool.obj["metadata"]["generation"]
    return [*status.get("errors", ()), *status.get("warnings", ())] if current else []


def _failures_on_record(
    snapshot: Snapshot, pools: Mapping[str, Pool], members: Mapping[str, Member]
) -> Iterator[tuple[str, Member]]:
    """Only the running controller knows which deadlines have passed and which of its writes were refused. It says so
    in the pool's status, beside lines that agents wrote, so a line counts only if it is what this node could fail with.
    """
    failing = {name: pool for name, pool in pools.items() if pool.obj.get("status", {}).get("nodes", {}).get("failed")}
    if not failing:
        return
    lines = {name: list(filter(None, map(_ABOUT_NODES.fullmatch, _recorded(pool)))) for name, pool in failing.items()}
    overdue = Planner(-1).plan(snapshot, {}).members
    for name, (node, verdict) in members.items():
        late = overdue[name][1]
        expired = late.reason if late.state == "failed" and verdict.state != "failed" else None
        for line in (line for pool in pool_names(node) for line in lines.get(pool, ())):
            named = name in line["nodes"].split(", ")
            refused = named and line["reason"] == "WriteRefused" and verdict.state == "progressing"
            if refused or (line["reason"] == expired and (named or line["more"])):
                yield name, (node, Verdict("failed", line["reason"], line["message"]))
                break
