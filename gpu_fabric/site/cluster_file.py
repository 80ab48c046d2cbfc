"""A commented cluster file for the machines that were found: one pool for each kind."""

import re
import textwrap
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from gpu_fabric import hardware
from gpu_fabric.api.views.base import Labels, selects
from gpu_fabric.api.views.pool import ATTACHMENT_KEYS
from gpu_fabric.formats import yaml_text
from gpu_fabric.formats.plain_data import without_empty
from gpu_fabric.site.hardware import Hardware, Machine
from gpu_fabric.spec import PoolSpec, SpecError
from gpu_fabric.spec.base.values import POOL_NAME_LENGTH
from gpu_fabric.spec.publishing import BOARD_GPUS
from gpu_fabric.text import inert, listing

OWN_LABEL = "gpu-fabric.io/hardware"
# The labels of NVIDIA's feature discovery will not do: they go when the GPU Operator leaves a node.
_INSTANCE_TYPE = "node.kubernetes.io/instance-type"
_HEADER = """\
# A cluster file for the GPUs that `gpu-fabric discover` found. See what it would do with `gpu-fabric plan FILE`.
# The controller's and the agents' image: build it with `make image`, and push it to a registry of yours.
"""


def cluster_file(machines: Sequence[Machine], other_nodes: Collection[Labels], image: str) -> str:
    """`other_nodes` are the labels of the nodes without GPUs. A node that has a pool keeps it as it is."""
    groups: dict[object, list[Machine]] = {}
    for machine in machines:
        groups.setdefault(machine.pool["name"] if machine.pool else machine.hardware, []).append(machine)
    taken = {key for key in groups if isinstance(key, str)}
    pools = []
    for members in groups.values():
        if stored := members[0].pool:
            entries = list(_as_declared(stored))
        else:
            outside = [*other_nodes, *(each.labels for each in machines if each not in members)]
            taken.add(name := _unused_name(members[0].hardware, taken))
            entries = list(_proposed(name, members, outside))
        pools.append(_pool_text(members, entries))
    return f"{_HEADER}{yaml_text.dump({'image': image})}pools:\n" + "\n".join(pools)


_Entry = tuple[str, Mapping[str, Any]]  # a comment, and the keys below it


def _pool_text(members: Sequence[Machine], entries: Sequence[_Entry]) -> str:
    kinds = listing(dict.fromkeys(_described(each.hardware) for each in members))
    about = f"{listing(each.name for each in members)}: {kinds}, by {members[0].source}."
    body = "".join(_comment(comment) + (yaml_text.dump(dict(keys)) if keys else "") for comment, keys in entries)
    return textwrap.indent(_comment(about), "  ") + "  - " + textwrap.indent(body, "    ").lstrip()


def _comment(text: str) -> str:
    lines = (
        f"# {line}\n"
        for paragraph in text.splitlines()
        for line in textwrap.wrap(inert(paragraph), 110, break_long_words=False, break_on_hyphens=False)
    )
    return "".join(lines)


def _described(kind: Hardware) -> str:
    count = f"{kind.gpus} x " if kind.gpus else ""
    return f"{count}{inert(kind.model) or 'NVIDIA GPUs'}{' with NVSwitches' if kind.has_switches else ''}"


def _as_declared(stored: Mapping[str, Any]) -> Iterator[_Entry]:
    try:
        keys = PoolSpec.parse(stored, provisional=True).model_dump(mode="json", by_alias=True, exclude_defaults=True)
    except SpecError:  # a later release wrote it
        keys = dict(stored)
    yield "", {"name": keys.pop("name")}
    kept = {key: value for key, value in keys.items() if key in ATTACHMENT_KEYS.values() and not value}
    yield "As these nodes have it now. maxUnavailable, maxFailed and paused are left out.", without_empty(keys) | kept


def _proposed(name: str, members: Sequence[Machine], outside: Sequence[Labels]) -> Iterator[_Entry]:
    kind = members[0].hardware
    yield "", {"name": name}
    shared = {_INSTANCE_TYPE: members[0].labels.get(_INSTANCE_TYPE, "")}
    if all(selects(shared, each.labels) for each in members) and not any(selects(shared, each) for each in outside):
        yield "Only these nodes have this label.", {"nodeSelector": shared}
    else:
        command = f"kubectl label node {' '.join(inert(each.name) for each in members[:8])} {OWN_LABEL}={name}"
        more = f" Do so for all {len(members)} nodes." if members[8:] else ""
        yield (
            f"No lasting label tells these nodes from the others, so give them one.{more}\n{command}",
            {"nodeSelector": {OWN_LABEL: name}},
        )
    devices = without_empty({"ids": list(kind.ids), "count": kind.gpus if kind.gpus and kind.gpus <= 64 else None})
    if devices:
        yield "The GPUs to take. A node that has fewer is reported.", {"devices": devices}
    yield from _mode(kind)


def _mode(kind: Hardware) -> Iterator[_Entry]:
    rows = hardware.known_gpus(kind.ids).values()
    on_hgx = any(gpu.on_hgx for gpu in rows) or bool(re.search(r"SXM|HBM3|\b[HB][23]00\b(?! NVL)", kind.product))
    is_board = kind.gpus == BOARD_GPUS and (kind.has_switches or (kind.has_switches is None and on_hgx))
    if not is_board:
        unsure = kind.has_switches is not False and (on_hgx or not kind.model or kind.has_switches)
        if unsure:
            yield "If these are HGX boards of eight GPUs, add `fabricManager: {mode: shared-nvswitch}`.", {}
    elif any(gpu.board == hardware.HGX_A100 for gpu in rows) or re.search(r"\bA[18]00\b", kind.product):
        yield "An A100 board has no shared mode, so a VM gets NVLink only with all of it.", {"wholeBoard": True}
    else:
        advice = (
            "VMs of 1, 2, 4 or 8 GPUs, with NVLink. The nodes need NVIDIA's driver and Fabric Manager, or set "
            "`driver` here. For one VM to a board, write `wholeBoard: true` instead."
        )
        yield advice, {"fabricManager": {"mode": "shared-nvswitch"}}


def _unused_name(kind: Hardware, taken: Collection[str]) -> str:
    stem = "-".join(re.findall("[a-z0-9]+", kind.model.lower()))[: POOL_NAME_LENGTH - 10].strip("-") or "gpus"
    stem += f"-x{kind.gpus}" if kind.gpus and 1 < kind.gpus <= 64 else ""
    return next(name for name in (stem, *(f"{stem}-{n}" for n in range(2, len(taken) + 3))) if name not in taken)
