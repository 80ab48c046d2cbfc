"""The controller's judgement of every node and pool, worked out again from the objects that it reads."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from gpu_fabric.controller.node_state import NodeState, is_ready
from gpu_fabric.controller.plan import Planner
from gpu_fabric.controller.pools import Pool
from gpu_fabric.controller.record import recall
from gpu_fabric.controller.snapshot import Snapshot
from gpu_fabric.controller.summary import Member, Summary
from gpu_fabric.insight.fields import listed
from gpu_fabric.kube.api import Object
from gpu_fabric.spec import names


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
    controllers = [
        pod for pod in snapshot.pods.values() if pod["metadata"]["labels"].get(names.COMPONENT_LABEL) == "controller"
    ]
    if not any(map(_manages_kubevirt, controllers)):
        snapshot = replace(snapshot, kubevirts={})
    known = recall(snapshot)
    plan = Planner(known.deadline_seconds, known.overdue).plan(snapshot, known.refused)
    return Judgement(plan.pools, plan.summaries, plan.members, any(map(is_ready, controllers)))


def _manages_kubevirt(controller: Object) -> bool:
    containers = listed(controller, "spec", "containers")
    return any("--manage-kubevirt" in (*listed(each, "command"), *listed(each, "args")) for each in containers)
