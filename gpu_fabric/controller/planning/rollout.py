"""Whose turn it is to change."""

from collections import Counter
from collections.abc import Mapping

from gpu_fabric.api.reasons import Reason
from gpu_fabric.api.status import NodeStatus
from gpu_fabric.api.views.pool import GpuPoolView
from gpu_fabric.controller.planning.pools import Pool
from gpu_fabric.controller.planning.transition import Decision, Transition


def pace(transitions: list[Transition], pools: Mapping[str, Pool]) -> dict[str, Decision]:
    """The decision for each node. A node that moves between two pools needs a turn in both."""
    decisions: dict[str, Decision] = {}
    queue = []
    taken, moving, failed = Counter[str](), Counter[str](), Counter[str]()
    for transition in transitions:
        state = transition.state
        if transition.needs_turn and _must_queue(transition, pools):
            queue.append(transition)
            continue
        decision = decisions[state.name] = transition.decide(admitted=transition.needs_turn)
        if decision.status.state == "failed":  # it counts against maxFailed instead
            failed.update(state.pool_names)
        elif (state.changing or transition.needs_turn) and state.takes_turn:
            taken.update(state.pool_names)
            moving.update(state.pool_names if decision.status.state != "waiting" else ())

    for transition in sorted(queue, key=lambda each: (each.state.busy, each.state.name)):
        own = _pacing_pools(transition, pools)
        obstacle = next(filter(None, (_obstacle(p, taken[p.name], moving[p.name], failed[p.name]) for p in own)), None)
        decision = transition.decide(admitted=obstacle is None)
        if obstacle is None:
            taken.update(transition.state.pool_names)
            moving.update(transition.state.pool_names)
        decisions[transition.state.name] = decision._replace(status=obstacle or decision.status)
    return decisions


def _pacing_pools(transition: Transition, pools: Mapping[str, Pool]) -> list[GpuPoolView]:
    """The pools whose limits apply to a node. Those of a pool that is being deleted do not: a destroy is no rollout."""
    own = (pools[name].view for name in sorted(transition.state.pool_names) if name in pools)
    return [pool for pool in own if not pool.deleting]


def _must_queue(transition: Transition, pools: Mapping[str, Pool]) -> bool:
    state = transition.state
    if not state.offers_gpus and not state.out_of_service:
        return False
    # A failed node that serves nobody gets the fix at once, or a halted rollout could never be mended.
    # Nodes whose driver restarts wait for each other, so none may wait for a turn.
    broken = transition.status.state == "failed" and not state.refuses_spec and not state.serves_in_part
    at_once = broken or state.out_of_service or state.has_dead_driver_root or transition.driver_restarts
    return not at_once or any(pool.paused for pool in _pacing_pools(transition, pools))


def _obstacle(pool: GpuPoolView, taken: int, moving: int, failed: int) -> NodeStatus | None:
    if pool.paused:
        return NodeStatus("waiting", Reason.PAUSED, f"pool {pool.name} is paused; set paused to false")
    if failed > pool.max_failed:
        message = "more nodes have failed than maxFailed allows; mend them, or raise it"
        return NodeStatus("waiting", Reason.ROLLOUT_HALTED, message)
    if taken < pool.max_unavailable:
        return None
    if moving:
        return NodeStatus("progressing", Reason.QUEUED)
    message = "the nodes before it are waiting; let them finish, or raise maxUnavailable"
    return NodeStatus("waiting", Reason.QUEUED, message)
