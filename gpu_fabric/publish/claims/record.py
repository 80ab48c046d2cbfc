"""The grant record: what has been granted and activated, kept on the node so that a restart forgets none of it."""

import logging
import tempfile
import threading
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

from gpu_fabric import store
from gpu_fabric.host import Host
from gpu_fabric.publish.errors import RecordError
from gpu_fabric.spec.resources import NVIDIA_GPU

_log = logging.getLogger(__name__)

_FILE_NAME = "grants.json"
_PROBE_BYTES = 8192  # as large as the record of a full board


OwnerKind = Literal["plugin", "claim", "containers"]


class Owner(NamedTuple):
    """Whom a grant is for: the name that the devices were requested under, and which request it was.

    Only a claim's `id` is stored. A request to the device plugin gets a new one when the agent restarts.
    """

    resource: str
    id: str
    kind: OwnerKind = "plugin"


# The owner of the one partition that all containers of a node share.
CONTAINERS = Owner(NVIDIA_GPU, "", "containers")


@dataclass(frozen=True)
class Grant:
    """One owner's GPUs, or its NVSwitches."""

    owner: Owner
    addresses: tuple[str, ...]
    nodes: tuple[str, ...] = ()
    """The device paths that the owner was given, and will use at every container start. Empty if unknown."""
    is_partition: bool = False
    pod: str | None = None
    """namespace/name, once it is known."""
    activated: bool = False
    """The partition was set up for this grant, so it must not be reset again."""
    predecessors: tuple[int, ...] = ()
    """Processes that still had the devices open when they were granted."""
    link_lost: bool = False
    """Its partition went down under a VM that has not ended since."""

    @property
    def resource(self) -> str:
        return self.owner.resource


@dataclass(frozen=True)
class GrantRecord:
    """The content of the file."""

    boot_id: str = ""
    grants: tuple[Grant, ...] = ()
    released: frozenset[tuple[str, ...]] = frozenset()
    """The GPUs of each partition that has no owner any more, and may still be active."""
    node_keys: frozenset[str] = frozenset()
    """Resources that may be in the Node's status because of us."""
    failed: frozenset[tuple[str, ...]] = frozenset()
    """The GPUs of each partition that could not be activated."""
    container_gpus: frozenset[str] = frozenset()
    """The GPUs that were chosen for containers."""
    refused: frozenset[tuple[str, str]] = frozenset()
    """The ID and pod of each claim that has no grant, and that the kubelet will still want to unprepare."""


def _parse_owner(index: int, data: store.Document) -> Owner:
    resource = str(data["resource"])
    return Owner(resource, str(data["claim"]), "claim") if "claim" in data else Owner(resource, f"stored-{index}")


def _parse_grant(owner: Owner, data: store.Document) -> Grant:
    return Grant(
        owner,
        tuple(map(str, data["addresses"])),
        tuple(map(str, data["nodes"])),
        bool(data["is_partition"]),
        None if data["pod"] is None else str(data["pod"]),
        bool(data["activated"]),
        tuple(map(int, data["predecessors"])),
        bool(data.get("link_lost")),
    )


def _parse(data: store.Document) -> GrantRecord:
    grants = [_parse_grant(_parse_owner(index, grant), grant) for index, grant in enumerate(data["grants"])]
    grants += [_parse_grant(CONTAINERS, grant) for grant in data.get("container_grants", ())]
    return GrantRecord(
        str(data["boot_id"]),
        tuple(grants),
        frozenset(tuple(map(str, addresses)) for addresses in data["leftovers"]),
        frozenset(map(str, data["node_keys"])),
        frozenset(tuple(map(str, addresses)) for addresses in data.get("failed", ())),
        frozenset(map(str, data.get("container_gpus", ()))),
        frozenset((str(claim), str(pod)) for claim, pod in data.get("refused", ())),
    )


def _serialize_grant(grant: Grant) -> store.Document:
    keys = ("resource", "addresses", "nodes", "is_partition", "pod", "activated", "predecessors")
    claim = grant.owner.id if grant.owner.kind == "claim" else None
    return {key: getattr(grant, key) for key in keys} | _optional(link_lost=grant.link_lost, claim=claim)


def _serialize(record: GrantRecord) -> store.Document:
    return {
        "boot_id": record.boot_id,
        "grants": [_serialize_grant(grant) for grant in record.grants if grant.owner != CONTAINERS],
        "leftovers": sorted(record.released),
        "node_keys": sorted(record.node_keys),
    } | _optional(
        failed=sorted(record.failed),
        refused=sorted(record.refused),
        container_gpus=sorted(record.container_gpus),
        container_grants=[_serialize_grant(grant) for grant in record.grants if grant.owner == CONTAINERS],
    )


def _optional(**keys: object) -> store.Document:
    """Keys of version 1 that the first release neither writes nor reads. Each is left out while it is empty."""
    return {key: value for key, value in keys.items() if value}


FORMAT = store.Format(_parse, _serialize, indent=2)


class GrantFile:
    """The current record and its file, empty until `load` succeeds. Hold `lock` to read and change in one step."""

    def __init__(self, host: Host, state_dir: Path) -> None:
        self.lock = threading.RLock()
        self._host, self._path = host, state_dir / _FILE_NAME
        self._record = GrantRecord()
        self._saved: GrantRecord | None = None
        self._restored = self._save_failed = False

    @property
    def record(self) -> GrantRecord:
        return self._record

    @property
    def restored(self) -> bool:
        """Whether `load` found a record. If not, pods may hold GPUs that it does not show."""
        return self._restored

    def load(self) -> None:
        """Read the file, only once. A damaged one counts as missing. Raises RecordError or HostError."""
        with self.lock:
            if self._saved is not None:
                return
            boot_id, stored = self._host.boot_id(), self._read()
            self._restored = stored is not None
            self._record = self._saved = stored or GrantRecord(boot_id)
            if self._record.boot_id != boot_id:
                # Grants outlive a reboot, as they do in the kubelet's checkpoint. Partitions and processes do not.
                fresh = (replace(g, activated=False, predecessors=(), link_lost=False) for g in self._record.grants)
                self._record = replace(self._record, boot_id=boot_id, grants=tuple(fresh), released=frozenset())

    def commit(self, record: GrantRecord) -> None:
        """Save a record and make it the current one. Raises RecordError, and then changes nothing."""
        with self.lock:
            if self._saved is None:
                raise RecordError(f"{self._path} has not been read yet")
            if record != self._saved:
                try:
                    FORMAT.save(self._path, record)
                except store.StoreError as error:
                    self._save_failed = True
                    raise RecordError(str(error)) from error
            self._record = self._saved = record

    def update(self, record: GrantRecord) -> None:
        """Make a record the current one even if it cannot be saved. For changes that a restart would find again."""
        with self.lock:
            self._record = record
            self.flush()

    def flush(self) -> None:
        """Try to save what `update` could not."""
        with self.lock:
            try:
                self.commit(self._record)
            except RecordError as error:
                _log.debug("%s", error)

    def read_back(self) -> None:
        """After `load`: save the record if the file differs, and see that a grant would fit. Raises RecordError."""
        try:
            with self.lock:
                if self._save_failed:
                    FORMAT.save(self._path, self._record)
                elif self._restored or self._record != GrantRecord(self._record.boot_id):
                    FORMAT.save_if_changed(self._path, self._record)
                self._saved, self._save_failed = self._record, False
            self._path.parent.mkdir(parents=True, exist_ok=True)
            # A file with no name takes room as it is written, and is gone before anything reaches the disk.
            with tempfile.TemporaryFile(dir=self._path.parent) as probe:
                probe.write(bytes(_PROBE_BYTES))
        except OSError as error:
            raise RecordError(str(store.UnwritableError(self._path, error))) from error
        except store.StoreError as error:
            raise RecordError(str(error)) from error

    def _read(self) -> GrantRecord | None:
        try:
            return FORMAT.load(self._path)
        except store.CorruptError:
            _log.warning("%s is damaged; rebuilding it from the kubelet's list of pods", self._path)
            return None
        except store.StoreError as error:
            raise RecordError(str(error)) from error
