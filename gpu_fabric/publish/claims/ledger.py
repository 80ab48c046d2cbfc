"""Who holds which GPU. Every publisher that the agent runs grants and frees devices through `Claims`."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

from gpu_fabric.publish.claims.devices import Device, VfioUsers, nodes_of, same_nodes
from gpu_fabric.publish.claims.partitions import Partitions
from gpu_fabric.publish.claims.record import CONTAINERS, Grant, GrantFile, GrantRecord, Owner, OwnerKind
from gpu_fabric.publish.errors import RecordError, RefusedError


@dataclass(frozen=True)
class Prepared:
    """What a container needs to use its devices: their paths, and the ID of their active partition if they are one."""

    nodes_by_address: Mapping[str, tuple[str, ...]]
    partition: int | None


@dataclass(frozen=True)
class GrantStatus:
    """A grant as it is reported. `pod` is namespace/name, or None until that is known. `partition` is an ID."""

    resource: str
    addresses: tuple[str, ...]
    pod: str | None
    partition: int | None


def holder_of(grant: Grant) -> str:
    """A grant's pod, for messages."""
    if grant.owner == CONTAINERS:
        return "the containers' share"
    return grant.pod or f"a pod that is being admitted ({', '.join(grant.addresses)})"


class Claims:
    """The grants of one node, and their life from reservation to release. Thread-safe."""

    def __init__(self, file: GrantFile, users: VfioUsers, partitions: Partitions) -> None:
        self._file, self._users, self._partitions = file, users, partitions
        self._devices: Mapping[str, Device] = {}
        self._kept: Mapping[str, Device] = {}
        self._partitioned: Collection[str] = ()

    def use_devices(
        self, devices: Mapping[str, Device], *, partitioned: Collection[str], kept: Mapping[str, Device] | None = None
    ) -> None:
        """Set the devices that can be granted, and the resources under which they go out as NVLink partitions.

        `kept` go to nobody new, but still serve the owners that have them.
        """
        self._kept, self._devices, self._partitioned = {**devices, **(kept or {})}, devices, partitioned
        self._file.flush()

    def grantable(self) -> Collection[str]:
        """The devices that a new owner could be given, if they are free."""
        return self._devices.keys()

    def held(self) -> Mapping[Owner, frozenset[str]]:
        return {grant.owner: frozenset(grant.addresses) for grant in self.grants()}

    def grants(self, kind: OwnerKind | None = None) -> tuple[Grant, ...]:
        """The grants of one kind of owner, or else those of all pods."""
        kinds = ("plugin", "claim") if kind is None else (kind,)
        return tuple(grant for grant in self._file.record.grants if grant.owner.kind in kinds)

    def statuses(self) -> list[GrantStatus]:
        return [
            GrantStatus(g.resource, g.addresses, g.pod, self._partitions.id_of(g.addresses) if g.is_partition else None)
            for g in sorted(self.grants(), key=lambda grant: grant.addresses)
        ]

    def reserve(
        self,
        owner: Owner,
        gpus: frozenset[str],
        *,
        pod: str | None = None,
        has_ended: Callable[[Owner], bool] = lambda _: False,
    ) -> Grant:
        """Record that `owner` holds these devices, without activating anything. Repeatable.

        It takes them over from an owner that `has_ended`. Raises RefusedError, and then changes nothing.
        """
        addresses, devices = tuple(sorted(gpus)), self._devices
        if known := self._grant_of(owner, addresses):
            return known
        _require_usable(devices, addresses)
        predecessors = tuple(sorted({holder.pid or 0 for holder in self._users.of(addresses)}))
        is_partition = owner.resource in self._partitioned
        # The kubelet keeps a plugin's paths over a reboot, and asks for those of a claim again.
        nodes = nodes_of(devices, addresses) if owner.kind == "plugin" else ()
        grant = Grant(owner, addresses, nodes, is_partition, pod, predecessors=predecessors)
        bundles = gpus.union(*(devices[address].bundle for address in addresses))
        with self._file.lock:
            if known := self._grant_of(owner, addresses):
                return known
            ended = [g.owner for g in self.grants() if not gpus.isdisjoint(g.addresses) and has_ended(g.owner)]
            record = _without(self._file.record, ended)
            if other := next((g for g in record.grants if not bundles.isdisjoint(g.addresses)), None):
                raise RefusedError(f"{', '.join(addresses)} is held by {holder_of(other)}, wholly or in part")
            # The new grant's activation resets its partition, so that needs no deactivation of its own.
            record = replace(record, grants=(*record.grants, grant), released=record.released - {addresses})
            try:
                self._file.commit(record)
            except RecordError as error:
                raise RefusedError(str(error)) from error
        self._partitions.deactivate_released_soon()
        return grant

    def prepare(self, owner: Owner, gpus: frozenset[str]) -> Prepared:
        """Make devices ready for a container to start, reserving them if need be. Repeatable. Raises RefusedError."""
        devices = self._kept
        _require_usable(devices, sorted(gpus))
        grant, nodes = self.reserve(owner, gpus), nodes_of(devices, gpus)
        if grant.nodes and not same_nodes(grant.nodes, nodes):
            raise RefusedError(
                f"{', '.join(grant.addresses)} was granted as {', '.join(grant.nodes)} and is now {', '.join(nodes)}, "
                "so the container would get other devices; delete the pod and create it again"
            )
        for holder in self._users.of(gpus) if grant.predecessors else ():
            if (holder.pid or 0) in grant.predecessors:
                raise RefusedError(f"{holder.address} is still open in {holder}; the pod starts when that has ended")
        by_address = {address: devices[address].nodes for address in grant.addresses}
        return Prepared(by_address, self._partitions.activate(grant) if grant.is_partition else None)

    def release(self, owner: Owner) -> None:
        """Free what `owner` still holds, if anything. Its partition is deactivated once no process has it open."""
        with self._file.lock:
            self._file.update(_without(self._file.record, [owner]))
        self._partitions.deactivate_released_soon()

    def adopt(self, grant: Grant) -> bool:
        """Record a grant that was found in use. Returns False if it is `overlapping` with a known one."""
        with self._file.lock:
            if self.overlapping(grant.resource, grant.addresses):
                return False
            record = self._file.record
            self._file.update(replace(record, grants=(*record.grants, grant)))
            return True

    def set_pod(self, owner: Owner, pod: str) -> None:
        with self._file.lock:
            record = self._file.record
            grants = tuple(replace(grant, pod=pod) if grant.owner == owner else grant for grant in record.grants)
            self._file.update(replace(record, grants=grants))

    def overlapping(self, resource: str, addresses: Collection[str]) -> list[Grant]:
        """The resource's grants that have any of these addresses."""
        grants = self._file.record.grants
        return [g for g in grants if g.resource == resource and not set(g.addresses).isdisjoint(addresses)]

    def _grant_of(self, owner: Owner, addresses: tuple[str, ...]) -> Grant | None:
        grant = next((grant for grant in self.grants() if grant.owner == owner), None)
        if grant and grant.addresses != addresses:
            raise RefusedError(f"this request holds {', '.join(grant.addresses)} already, not {', '.join(addresses)}")
        return grant


def _require_usable(devices: Mapping[str, Device], addresses: Collection[str]) -> None:
    if not devices.keys() >= set(addresses):
        raise RefusedError(
            f"{', '.join(sorted(set(addresses) - devices.keys()))} is not ready on vfio; see this node's GpuNode, "
            "or delete the pod and create it again to get other GPUs"
        )


def _without(record: GrantRecord, owners: Collection[Owner]) -> GrantRecord:
    freed = {grant.addresses for grant in record.grants if grant.owner in owners and grant.is_partition}
    kept = tuple(grant for grant in record.grants if grant.owner not in owners)
    return replace(record, grants=kept, released=record.released | freed)
