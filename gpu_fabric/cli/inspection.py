"""`inventory` and `doctor`."""

import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from gpu_fabric import hardware
from gpu_fabric.cli.device_options import boot_display_option, device_option, nvswitches_option, selected
from gpu_fabric.cli.host_options import host_root_option, json_option, resolve_state_dir, state_dir_option, working_on
from gpu_fabric.cli.notices import notice_lines
from gpu_fabric.pci import Binder, Card, Function, Holder, Inventory, holders
from gpu_fabric.pci.checkup import Checkup
from gpu_fabric.pci.diagnosis import examine

__all__ = ["doctor", "inventory"]


@click.command()
@host_root_option
@state_dir_option
@json_option
def inventory(host_root: Path, state_dir: Path | None, as_json: bool) -> None:
    """Show this host's GPUs and NVSwitches, with their groups and drivers."""
    with working_on(host_root) as host:
        found = Binder(host, resolve_state_dir(host, state_dir)).scan()
    all_holders = holders(host, found, [address for card in found.cards for address in card.addresses])
    click.echo(json.dumps(_as_json(found, all_holders), indent=2) if as_json else "\n".join(_tree(found, all_holders)))


@click.command()
@device_option
@nvswitches_option("bind")
@boot_display_option
@host_root_option
@state_dir_option
@json_option
def doctor(
    addresses: tuple[str, ...],
    nvswitches: bool,
    allow_boot_display: bool,
    host_root: Path,
    state_dir: Path | None,
    as_json: bool,
) -> None:
    """Say what stands in the way of passthrough on this host, and the state of each GPU.

    Looks at every GPU, or at those given. Changes nothing. Exit status 1 means that something must be fixed.
    """
    selection = selected(addresses, nvswitches, allow_boot_display)
    with working_on(host_root) as host:
        diagnosis, gpus = examine(host, resolve_state_dir(host, state_dir), selection)
    if as_json:
        document = {
            "ready": not diagnosis.refusals,
            "passed": diagnosis.passed,
            "refusals": [notice.to_json() for notice in diagnosis.refusals],
            "warnings": [notice.to_json() for notice in diagnosis.warnings],
            "devices": list(map(_checkup_as_json, gpus)),
        }
        click.echo(json.dumps(document, indent=2))
    else:
        lines = [f"ok      {line}" for line in diagnosis.passed]
        lines += map(_checkup_line, gpus)
        lines += notice_lines("warning", diagnosis.warnings) + notice_lines("problem", diagnosis.refusals)
        click.echo("\n".join(lines))
    raise SystemExit(1 if diagnosis.refusals else 0)


def _checkup_as_json(gpu: Checkup) -> dict[str, Any]:
    link = gpu.health.link
    return {
        "address": gpu.address,
        "state": gpu.state,
        "reason": gpu.cause and gpu.cause.reason,
        "since": gpu.since,
        "uuid": gpu.uuid,
        "serial": gpu.serial,
        "holders": list(map(_holder_as_json, gpu.holders)),
        "onBus": gpu.health.present,
        "reachable": gpu.health.reachable,
        "asleep": gpu.health.asleep,
        "fatalErrors": gpu.health.fatal_errors,
        "linkWidth": link and link.width,
        "maxLinkWidth": link and link.most,
    }


def _checkup_line(gpu: Checkup) -> str:
    cells = [
        gpu.address,
        f"{gpu.state:<8}",
        gpu.cause and gpu.cause.reason,
        gpu.since and f"since {gpu.since}",
        "asleep" if gpu.health.asleep and gpu.health.reachable is not False else "",
        f"link x{gpu.health.link.width}" if gpu.health.link else "",
        gpu.uuid,
        gpu.serial and f"serial {gpu.serial}",
        f"in use by {', '.join(map(str, gpu.holders))}" if gpu.holders else "",
    ]
    return f"device  {'  '.join(filter(None, cells))}".rstrip()


def _holder_as_json(holder: Holder) -> dict[str, Any]:
    return {
        "pid": holder.pid,
        "command": holder.command,
        "through": holder.through,
        "pod": holder.pod,
        "podUid": holder.pod_uid,
    }


def _as_json(found: Inventory, all_holders: Sequence[Holder]) -> dict[str, Any]:
    def describe(function: Function) -> dict[str, Any]:
        return {
            "address": function.address,
            "id": function.id,
            "class": function.class_code,
            "kind": function.kind,
            "driver": function.driver,
            "group": function.group,
            "numa": function.numa,
            "cdev": function.cdev,
            "bootDisplay": function.boot_display,
            "enabledVfs": function.enabled_vfs,
            "stuck": function.stuck,
            "holders": [_holder_as_json(holder) for holder in all_holders if holder.address == function.address],
        }

    groups = {function.group for card in found.cards for function in card.functions}
    return {
        "iommu": found.has_iommu,
        "cards": [
            {"address": card.address, "kind": card.kind, "functions": list(map(describe, card.functions))}
            for card in found.cards
        ],
        "groups": [
            {
                "number": number,
                "members": [{"address": m.address, "id": m.id, "kind": m.kind, "driver": m.driver} for m in members],
            }
            for number, members in found.groups.items()
            if number in groups
        ],
    }


def _tree(found: Inventory, all_holders: Sequence[Holder]) -> Iterator[str]:
    iommu = "IOMMU on" if found.has_iommu else "IOMMU off (see `gpu-fabric doctor`)"
    yield f"{_count(len(found.gpus), 'GPU', 's')}, {_count(len(found.nvswitches), 'NVSwitch', 'es')}, {iommu}"
    by_node = sorted(found.cards, key=lambda card: (card.primary.numa is None, card.primary.numa or 0))
    for node, group in itertools.groupby(by_node, key=lambda card: card.primary.numa):
        yield "NUMA node unknown" if node is None else f"NUMA node {node}"
        cards = list(group)
        for card in cards:
            branch, stem = ("└─", "  ") if card is cards[-1] else ("├─", "│ ")
            yield f"{branch} {_line(card.primary, all_holders)}"
            children = [_line(function, all_holders) for function in card.functions if function is not card.primary]
            children += [f"shares its group with {_line(other, ())}" for other in _neighbours(found, card)]
            for child in children:
                yield f"{stem} {'└─' if child is children[-1] else '├─'} {child}"


def _neighbours(found: Inventory, card: Card) -> list[Function]:
    members = (member for address in card.addresses for member in found.group_of(address))
    return [member for member in dict.fromkeys(members) if member.address not in card.addresses]


def _line(function: Function, all_holders: Sequence[Holder]) -> str:
    users = [str(holder) for holder in all_holders if holder.address == function.address]
    cells = [
        function.address,
        f"{function.kind:<8}",
        " ".join(filter(None, [function.id, hardware.model_name(function.id)])),
        "no group" if function.group is None else f"group {function.group:<3}",
        "stuck or moving" if function.stuck else function.driver or "no driver",
        "boot display" if function.boot_display else "",
        _count(function.enabled_vfs, "VF", "s") if function.enabled_vfs else "",
        f"in use by {', '.join(users)}" if users else "",
    ]
    return "  ".join(filter(None, cells))


def _count(number: int, noun: str, plural: str) -> str:
    return f"{number} {noun}{'' if number == 1 else plural}"
