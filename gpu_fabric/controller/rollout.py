"""Whose turn it is to change."""

from collections import Counter
from collections.abc import Mapping

from gpu_fabric.controller.node_state import Verdict
from gpu_fabric.controller.pools import Pool
from gpu_fabric.controller.transition import Step, Transition


def pace(transitions: list[Transition], pools: Mapping[str, Pool]) -> dict[str, Step]:
    """Each node's step. A node that moves between two pools needs a turn in both."""
    steps: dict[str, Step] = {}
    queue = []
    for transition in transitions:
        if transition.wants_slot and _must_queue(transition, pools):
            queue.append(transition)
        else:
            steps[transition.state.name] = transition.step(admitted=transition.wants_slot)

    taken, moving, failed = Counter[str](), Counter[str](), Counter[str]()
    for transition in transitions:
        step = steps.get(transition.state.name)
        names = [pool.name for pool in _pools_of(transition, pools)]
        if step and step.verdict.state == "failed":  # it counts against maxFailed instead
            failed.update(names)
        elif step and (transition.state.changing or transition.wants_slot) and transition.state.takes_turn:
            taken.update(names)
            moving.update(names if step.verdict.state != "waiting" else ())

    for transition in sorted(queue, key=lambda each: (each.state.busy, each.state.name)):
        own = _pools_of(transition, pools)
        obstacle = next(filter(None, (_obstacle(p, taken[p.name], moving[p.name], failed[p.name]) for p in own)), None)
        step = transition.step(admitted=obstacle is None)
        if obstacle is None:
            taken.update(pool.name for pool in own)
            moving.update(pool.name for pool in own)
        steps[transition.state.name] = step._replace(verdict=obstacle or step.verdict)
    return steps


def _pools_of(transition: Transition, pools: Mapping[str, Pool]) -> list[Pool]:
    """A pool that is being deleted paces nothing: a destroy is no rollout."""
    state = transition.state
    names = {state.pool_name, state.owner.name if state.owner else ""}
    return [pools[name] for name in sorted(names) if name in pools and not pools[name].deleting]


def _must_queue(transition: Transition, pools: Mapping[str, Pool]) -> bool:
    if not transition.state.offers_gpus:
        return False
    # A failed node gets the fix at once, or a halted rollout could never be mended. Gated nodes wait for each other.
    broken = transition.verdict.state == "failed" and not transition.state.refuses_spec
    at_once = broken or transition.gated
    return not at_once or any(pool.paused for pool in _pools_of(transition, pools))


def _obstacle(pool: Pool, taken: int, moving: int, failed: int) -> Verdict | None:
    if pool.paused:
        return Verdict("waiting", "Paused", f"pool {pool.name} is paused; set paused to false")
    if failed > pool.max_failed:
        return Verdict(
            "waiting", "RolloutHalted", "more nodes have failed than maxFailed allows; mend them, or raise it"
        )
    if taken < pool.max_unavailable:
        return None
    if moving:
        return Verdict("progressing", "Queued")
    return Verdict("waiting", "Queued", "the nodes before it are waiting; let them finish, or raise maxUnavailable")
