"""What has been granted and activated, kept on the node so that a restart forgets none of it."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpu_fabric.store import replace_file

_log = logging.getLogger(__name__)

FORMAT_VERSION = 1


class RecordError(Exception):
    """The record cannot be read or written."""


@dataclass(frozen=True)
class Grant:
    """One container's GPUs, or its NVSwitches."""

    resource: str
    addresses: tuple[str, ...]
    nodes: tuple[str, ...] = ()
    """The device paths that the kubelet was given, and will use at every container start. Empty if unknown."""
    is_partition: bool = False
    pod: str | None = None
    """namespace/name, once the kubelet has listed it."""
    activated: bool = False
    """The partition was set up for this grant, so it must not be reset again."""
    predecessors: tuple[int, ...] = ()
    """Processes that still had the devices open when they were granted."""


@dataclass(frozen=True)
class Record:
    boot_id: str = ""
    grants: tuple[Grant, ...] = ()
    leftovers: frozenset[tuple[str, ...]] = frozenset()
    """The GPUs of each partition that was released and may still be active."""
    node_keys: frozenset[str] = frozenset()
    """Resources that may be in the Node's status because of us."""


def load(path: Path) -> Record:
    """A damaged record counts as empty, since the kubelet can tell what is held. A newer one is refused."""
    try:
        data = json.loads(path.read_bytes())
        if data["version"] != FORMAT_VERSION:
            raise RecordError(
                f"{path} has format version {data['version']}, and this agent reads {FORMAT_VERSION}; "
                "run the release that wrote it, or a later one"
            )
        return Record(
            str(data["boot_id"]),
            tuple(map(_grant, data["grants"])),
            frozenset(tuple(map(str, addresses)) for addresses in data["leftovers"]),
            frozenset(map(str, data["node_keys"])),
        )
    except FileNotFoundError:
        return Record()
    except OSError as error:
        raise RecordError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError):
        _log.warning("%s is damaged; rebuilding it from the kubelet's list of pods", path)
        return Record()


def _grant(data: Any) -> Grant:
    return Grant(
        str(data["resource"]),
        tuple(map(str, data["addresses"])),
        tuple(map(str, data["nodes"])),
        bool(data["is_partition"]),
        None if data["pod"] is None else str(data["pod"]),
        bool(data["activated"]),
        tuple(map(int, data["predecessors"])),
    )


def save(path: Path, record: Record) -> None:
    data = {
        "version": FORMAT_VERSION,
        "boot_id": record.boot_id,
        "grants": [vars(grant) for grant in record.grants],
        "leftovers": sorted(record.leftovers),
        "node_keys": sorted(record.node_keys),
    }
    try:
        replace_file(path, f"{json.dumps(data, indent=2)}\n".encode())
    except OSError as error:
        raise RecordError(f"cannot write {path}: {error.strerror}; make room, or make it writable") from error
