"""Text for a terminal, and JSON. Nodes and tenants write much of what is shown, so all of it is made inert."""

import dataclasses
import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import click
from pydantic.alias_generators import to_camel

from gpu_fabric.api.views.gpu_node import DeviceView
from gpu_fabric.insight.explanation import CONTROLLER_DOWN, Explanation, crds_missing
from gpu_fabric.insight.impact import Impact
from gpu_fabric.insight.overview import FORMAT_VERSION, OUT_OF_SERVICE, NodeOverview, Overview, PoolOverview
from gpu_fabric.spec.base.model import Model
from gpu_fabric.text import inert, listing

_WIDEST_PADDED_CELL = 64
_COLOURS = {"ready": "green", "progressing": "cyan", "failed": "red", "free": "green", "held": "cyan", "faulty": "red"}
_COLOURED_COLUMNS = ("PHASE", "STATE")
_STEP_RESULTS = {"True": "done", "False": "failed"}


def as_data(report: Overview | Explanation | Impact, **first: object) -> dict[str, Any]:
    return {"formatVersion": FORMAT_VERSION, **first, **_plain(report)}


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, Model):
        return value.to_data()
    keys = _json_keys(value.__class__)
    return {key: _plain(getattr(value, name)) for name, key in keys} if keys else value


@functools.cache
def _json_keys(kind: type) -> list[tuple[str, str]]:
    return (
        [(each.name, to_camel(each.name)) for each in dataclasses.fields(kind)]
        if dataclasses.is_dataclass(kind)
        else []
    )


def status_text(seen: Overview, *, devices: bool = False) -> str:
    causes = [] if seen.controller_runs else [CONTROLLER_DOWN]
    causes += [crds_missing(seen.missing_crds)] if seen.missing_crds else []
    blocks = [
        [_note("error", f"{each.reason}: {each.message}") for each in causes],
        _table("POOL PHASE NODES GPUS HELD OUT WORKLOAD MODE PUBLISHER FREE", map(_pool_row, seen.pools))
        or ["No pools."],
        _table("NODE POOL STATE REASON GPUS HELD OUT DRIVER FREE", map(_node_row, seen.nodes)),
        _table("NODE HOLDER PARTITION GPUS DEVICES", (row for node in seen.nodes for row in _holder_rows(node))),
        _table("NODE ADDRESS STATE REASON SINCE HOLDER NOTE", (row for node in seen.nodes for row in _out_rows(node))),
        *(_details(seen.nodes) if devices else ()),
        [note for pool in seen.pools for note in _notes(pool)],
    ]
    return "\n\n".join("\n".join(block) for block in blocks if block)


def explanation_text(subject: str, found: Explanation) -> str:
    lines = [f"{inert(subject)}: {_coloured(found.state)}: {click.style(inert(found.reason), bold=True)}"]
    lines.append(f"  {inert(found.message)}")
    steps = _table(
        "STEP RESULT REASON", ((s.type, _STEP_RESULTS.get(s.status, "waiting"), s.reason) for s in found.steps)
    )
    devices = _table(
        "ADDRESS STATE REASON SINCE HOLDER UUID SERIAL",
        ((d.address, d.state, d.reason, d.since, d.holder, d.uuid, d.serial) for d in found.devices),
    )
    said = " ".join((found.message, *found.warnings))
    unsaid = [
        d.message if d.message.startswith(d.address) else f"{d.address}: {d.message}"
        for d in found.devices
        if d.message and d.message not in said
    ]
    for block in (steps, devices, [_note("note", text) for text in (*unsaid, *found.warnings)]):
        lines += ["", *(f"  {line}" for line in block)] if block else []
    return "\n".join(lines)


def _pool_row(pool: PoolOverview) -> Sequence[object]:
    counts = f"{pool.nodes.ready}/{pool.nodes.total}", pool.gpus, pool.gpus_held, pool.gpus_faulty + pool.gpus_cordoned
    return pool.name, pool.phase, *counts, pool.workload, pool.fabric_mode, pool.publisher, _free(pool.free)


def _node_row(node: NodeOverview) -> Sequence[object]:
    drivers = Counter(gpu.driver or "none" for gpu in node.gpus)
    named = ", ".join(f"{count} {name}" if len(drivers) > 1 else name for name, count in sorted(drivers.items()))
    held = sum(bool(gpu.holder) for gpu in node.gpus)
    out = sum(gpu.state in OUT_OF_SERVICE for gpu in node.gpus)
    place = node.name, " -> ".join(node.pools)
    free = "cordoned" if node.unschedulable else _free(node.free)
    return *place, node.state, node.reason, len(node.gpus), held, out, _marked(named, node), free


def _free(free: Mapping[str, int]) -> str:
    """`1:14 2:7` is room for fourteen VMs with one GPU, or for seven with two."""
    return " ".join(f"{size}:{count}" for size, count in free.items())


def _marked(reported: str | None, node: NodeOverview) -> str | None:
    return f"{reported} (stale)" if reported and node.stale else reported


def _out_rows(node: NodeOverview) -> Iterator[Sequence[object]]:
    """The devices that are out of service, and those that an administrator has marked, whatever the agent says."""
    devices = {device.address: device for device in node.devices}
    for address in sorted({*(device.address for device in node.out_of_service), *node.cordons, *node.retired}):
        notes = "; ".join(
            f"{word}: {marks[address]}" if marks[address] else word
            for word, marks in (("cordon", node.cordons), ("retired", node.retired))
            if address in marks
        )
        d = devices.get(address)
        reported = (_marked(d.state, node), d.reason, d.since, d.holder) if d else (None,) * 4
        yield node.name, address, *reported, notes


def _holder_rows(node: NodeOverview) -> Iterator[Sequence[object]]:
    held = defaultdict(list)
    for device in node.devices:
        held[device.holder].append(device)
    for holder in node.workloads:
        partitions = ",".join(str(each.id) for each in node.partitions if holder in each.holders)
        gpus = sum(device.kind == "gpu" for device in held[holder]) if held[holder] else None
        yield node.name, holder, partitions, gpus, listing((device.address for device in held[holder]), 4)
    for each in node.partitions:
        if each.active and not each.holders:
            yield node.name, None, each.id, len(each.addresses), listing(each.addresses, 4)


def _details(nodes: list[NodeOverview]) -> Iterator[list[str]]:
    yield _table(
        "NODE ADDRESS ID KIND DRIVER GROUP NUMA SELECTED HOLDER STATE UUID SERIAL",
        (_device_row(node, device) for node in nodes for device in node.devices),
    )
    yield _table(
        "NODE PARTITION GPUS ACTIVE HOLDER ADDRESSES",
        (
            (node.name, each.id, len(each.addresses), each.active, ", ".join(each.holders), " ".join(each.addresses))
            for node in nodes
            for each in node.partitions
        ),
    )
    yield _table("NODE RESOURCE OFFERED", ((node.name, *each) for node in nodes for each in node.offered.items()))


def _device_row(node: NodeOverview, d: DeviceView) -> Sequence[object]:
    place = node.name, d.address, d.id, d.kind, d.driver, d.iommu_group, d.numa_node
    return *place, d.selected, d.holder, _marked(d.state, node), d.uuid, d.serial


def _notes(pool: PoolOverview) -> Iterator[str]:
    if pool.phase == "Progressing":
        yield _note("note", f"pool {pool.name}: {pool.progress}")
    for level, notes in (("error", pool.errors), ("warning", pool.warnings)):
        yield from (_note(level, f"pool {pool.name}: {note}") for note in notes)


def _note(level: str, text: str) -> str:
    return f"{click.style(level, fg={'error': 'red', 'warning': 'yellow'}.get(level))}: {inert(text)}"


def _coloured(word: str) -> str:
    return click.style(word, fg=_COLOURS.get(word.strip().lower(), "yellow"))


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "-" if value in (None, "") else inert(str(value))


def _table(headings: str, rows: Iterable[Sequence[object]]) -> list[str]:
    """The lines of a table, or none without rows. One long cell shifts its own row only."""
    names, cells = headings.split(), [list(map(_cell, row)) for row in rows]
    if not cells:
        return []
    widths = [
        max(len(cell) for cell in column if len(cell) <= _WIDEST_PADDED_CELL)
        for column in zip(names, *cells, strict=True)
    ]

    def line(row: list[str]) -> str:
        padded = (cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        styled = (
            _coloured(cell) if name in _COLOURED_COLUMNS else cell for name, cell in zip(names, padded, strict=True)
        )
        return "  ".join(styled).rstrip()

    return [click.style(click.unstyle(line(names)), bold=True), *map(line, cells)]
