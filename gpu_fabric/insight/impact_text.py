"""An impact in words, for `gpu-fabric plan` and `pulumi preview`."""

from collections import defaultdict
from collections.abc import Iterator
from typing import get_args

from gpu_fabric.insight.impact import DISRUPTIVE, Effect, Impact, NodeImpact, PoolImpact
from gpu_fabric.text import inert, listing

_MEANINGS: dict[Effect, str] = {
    "released": "drained, and then undone",
    "drained": "no new VM starts there until the running ones have ended",
    "taken-over": "from the GPU Operator or another pool's pods, once no pod has a GPU there",
    "resplit": "it waits only for the workloads on GPUs that change sides",
    "restarted": "our pods only; VMs keep running",
}
_MOST_BUSY_NODES = 50


def impact_text(impact: Impact) -> str:
    return "\n\n".join(map(pool_text, impact.pools)) or "No pool changes."


def pool_text(pool: PoolImpact) -> str:
    return "\n".join(map(_inert_line, _lines(pool)))


def _lines(pool: PoolImpact) -> Iterator[str]:
    pace = "once it is no longer paused" if pool.paused else f"{pool.max_unavailable} node(s) at a time"
    paced = pool.change == "updated" and any(node.effect not in ("untouched", "set-up") for node in pool.nodes)
    yield f"Pool {pool.name} is {pool.change}{f', {pace}' if paced else ''}."
    if pool.obstacle:
        yield f"  It changes no node until this is mended: {pool.obstacle}"
    for effect in get_args(Effect):
        by_meaning = defaultdict(list)
        for node in pool.nodes:
            if node.effect == effect:
                by_meaning[_meaning(node)].append(node)
        for meaning, nodes in by_meaning.items():
            yield f"  {len(nodes)} {effect}{meaning}: {listing(_with_move(node, pool) for node in nodes)}"
    if pool.change != "deleted" and not any(node.pool_after == pool.name for node in pool.nodes):
        yield "  No node is left in it: check its nodeSelector." if pool.nodes else "  No node joins it."
    busy = [node for node in pool.nodes if node.effect in DISRUPTIVE and node.waits_for]
    for node in busy[:_MOST_BUSY_NODES]:
        holders = (f"VM {each.vm}" if each.vm else each.name for each in node.waits_for)
        yield f"  {node.name} waits for {listing(holders, 16)}"
    if len(busy) > _MOST_BUSY_NODES:
        yield f"  {len(busy) - _MOST_BUSY_NODES} more nodes wait; `gpu-fabric plan --json` names them all"


def _meaning(node: NodeImpact) -> str:
    if node.effect == "released" and node.pool_after:
        return " (drained, undone, and then set up anew)"
    return f" ({_MEANINGS[node.effect]})" if node.effect in _MEANINGS else ""


def _with_move(node: NodeImpact, pool: PoolImpact) -> str:
    if node.pool_before in (None, node.pool_after):
        return node.name
    if node.pool_after == pool.name:
        return f"{node.name} (from pool {node.pool_before})"
    return f"{node.name} (to pool {node.pool_after})" if node.pool_after else f"{node.name} (leaves)"


def _inert_line(line: str) -> str:
    return " " * (len(line) - len(line.lstrip())) + inert(line)
