"""The device plugin as a whole."""

import contextlib
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from gpu_fabric.fabric import Board, FabricError
from gpu_fabric.host import Host
from gpu_fabric.outcome import Outcome
from gpu_fabric.pci import Inventory, Kind, UsableGroup
from gpu_fabric.publish import cdi, foreign
from gpu_fabric.publish.activation import Activation
from gpu_fabric.publish.announcer import Announcer, PatchStatus
from gpu_fabric.publish.devices import Device, VfioUsers, devices_of
from gpu_fabric.publish.grants import Grantor
from gpu_fabric.publish.ledger import Ledger
from gpu_fabric.publish.offer import Offer, Terms
from gpu_fabric.publish.pod_resources import KubeletError, PodResources
from gpu_fabric.publish.servers import Servers
from gpu_fabric.publish.survey import Survey, survey
from gpu_fabric.publish.worker import Worker

_RECORD = "grants.json"
_POLL_SECONDS = 1.0
# A dead Fabric Manager must not keep a node from being released.
_DEACTIVATION_SECONDS = 30.0


@dataclass(frozen=True)
class Granted:
    """`pod` is namespace/name, or None until the kubelet has listed it. `partition` is Fabric Manager's ID."""

    resource: str
    addresses: tuple[str, ...]
    pod: str | None
    partition: int | None


class DevicePlugin:
    """Call it from one thread; `grants` from any. It serves the kubelet on threads of its own.

    `wake` is called when `serve` or `grants` would give another answer. Raises RecordError or HostError at first.
    """

    def __init__(
        self, host: Host, state_dir: Path, kubelet: PodResources, patch_status: PatchStatus, wake: Callable[[], None]
    ) -> None:
        self._host = host
        self._kubelet = kubelet
        self._wake = wake
        self._users = VfioUsers(host)
        self._ledger = Ledger(state_dir / _RECORD, host.boot_id(), self._users)
        self._activation = Activation(self._ledger, self._users, wake)
        self._grantor = Grantor(self._ledger, kubelet, self._activation, self._users, self._grants_changed)
        self._servers = Servers(host.root, self._grantor, self._stream_changed)
        self._announcer = Announcer(self._ledger, self._servers.counts, patch_status)
        self._watcher = Worker("device plugin", self._watch)
        self._deactivate_until: float | None = None
        self._foreign_stamp: object = None

    def serve(
        self, terms: Terms, inventory: Inventory, groups: Sequence[UsableGroup], board: Board | None, closed: str = ""
    ) -> Outcome:
        """Offer these groups. With a reason in `closed`, serve only the pods that have their devices already."""
        if closed:
            self._grantor.close_offer(closed)
        self._users.inventory, self._activation.board, self._deactivate_until = inventory, board, None
        devices = devices_of(self._host, groups, by_cdev=terms.kata)
        if not self._ledger.informed:
            self._grantor.set_offer(Offer(terms, closed="the agent is starting"))
        kubelet_problem = self._follow_kubelet()
        if not self._ledger.informed:
            return _waiting_for_kubelet(kubelet_problem)

        found, fabric_problem = self._survey(terms, devices)
        # A granted device is the ledger's business, which lets go of it sooner than the next pass would.
        granted = {address for each in self.grants() for address in each.addresses}
        outsiders = self._users.glance(a for a, device in devices.items() if device.bundle.isdisjoint(granted))
        offer = Offer(terms, devices, found.table, closed)
        self._grantor.set_offer(offer, frozenset(holder.address for holder in outsiders))
        try:
            self._servers.write_cdi_files()
        except OSError as error:
            self.stand_back("its CDI files cannot be written")
            message = f"Cannot write to /{cdi.FOLDER} ({error.strerror}). Kata needs the files there; make it writable."
            return Outcome("failed", "CdiNotWritable", message)
        self._servers.arrange()
        self._servers.maintain()
        self._watcher.kick()
        self._activation.release_soon()

        if kubelet_problem := self._servers.read_back(self._kubelet) or kubelet_problem:
            return _waiting_for_kubelet(kubelet_problem)
        unretracted = self._announcer.retract(keep=frozenset(filter(None, (*terms.served, terms.counter))))
        unannounced = self._announcer.announce()
        troubles = filter(None, (self._activation.trouble, unretracted, unannounced))
        warnings = (
            *found.warnings,
            *_oddities(offer),
            *(f"{holder.address} is not offered, because {holder} has it open." for holder in outsiders),
            *(f"The agent {trouble}." for trouble in troubles),
        )
        if closed:
            return Outcome("done", "NotGranting", f"Nothing new is granted: {closed}.", warnings)
        if fabric_problem:
            message = f"No partition is offered until Fabric Manager lists them: {fabric_problem}"
            return Outcome("working", "WaitingForPartitions", message, warnings)
        if found.misfit:
            return Outcome("failed", "LayoutDoesNotFit", found.misfit, warnings)
        if not any(map(offer.members, terms.exclusive)):
            what = "No partition has all its GPUs" if terms.partitions else "No GPU is"
            return Outcome("blocked", "NothingToOffer", f"{what} ready on vfio. See the other conditions.", warnings)
        if unannounced and terms.counter:
            return Outcome("working", "CounterNotPublished", f"No pod can be scheduled: the agent {unannounced}.")
        return Outcome("done", "Published", f"The kubelet has {', '.join(sorted(self._servers.resources))}.", warnings)

    def stand_back(self, why: str) -> None:
        """Grant nothing new until the next `serve`."""
        self._grantor.close_offer(why)
        self._servers.refresh()
        self._announcer.announce_soon()

    def withdraw(self, board: Board | None = None) -> Outcome:
        """Undo everything, once no pod holds anything."""
        self._activation.board = board or self._activation.board
        if self._servers.resources or self._ledger.entries:
            self.stand_back("its GPUs are being withdrawn")
        if self._ledger.entries and (problem := self._follow_kubelet()):
            return _waiting_for_kubelet(problem)
        if holders := sorted({granted.pod or _being_admitted(granted) for granted in self.grants()}):
            self._watcher.kick()
            return Outcome("blocked", "GpusInUse", f"Waiting for {', '.join(holders)} to end.")

        self._servers.stop(retire=True)
        self._grantor.set_offer(Offer(closed="its GPUs have been withdrawn"))
        try:
            cdi.write(self._host.root, ())
        except OSError as error:
            return Outcome("failed", "CdiNotWritable", f"Cannot remove our files from /{cdi.FOLDER}: {error.strerror}.")
        if problem := self._announcer.retract():
            return Outcome("working", "NodeStatusNotCleared", f"The agent {problem}.")
        return self._free_partitions()

    def workloads(self, inventory: Inventory, addresses: Collection[str]) -> list[str] | None:
        """The pods and processes that use these GPUs, or hold a grant. None while the kubelet cannot say."""
        self._users.inventory = inventory
        try:
            listing = self._grantor.follow_kubelet()
        except KubeletError:
            return None
        if not listing.settled:
            return None
        found = {listed.pod for listed in listing.pods if foreign.uses(self._host, listed, addresses)}
        # Read after the listing, so that a grant in flight is in one or the other.
        granted = self.grants()
        found |= {each.pod or _being_admitted(each) for each in granted}
        explained = {address for each in granted for address in each.addresses}
        for holder in self._users.of(addresses):
            if not any(f.address in explained for f in inventory.group_of(holder.address)):
                found.add(holder.pod or str(holder))
        if not found and self._ledger.leftovers and self._activation.board is not None:
            self._activation.release_now()
        return sorted(found)

    def grants(self) -> list[Granted]:
        return [
            Granted(g.resource, g.addresses, g.pod, self._activation.number_of(g.addresses) if g.is_partition else None)
            for g in sorted((entry.grant for entry in self._ledger.entries), key=lambda grant: grant.addresses)
        ]

    def offered(self) -> dict[str, int]:
        """Each resource's healthy devices, held or free."""
        return {resource: len(ids) for resource, ids in self._servers.healthy().items()}

    def close(self) -> None:
        """Stop serving. Grants, partitions, CDI files and the Node stay as they are."""
        self._announcer.close()
        self._watcher.close()
        self._servers.stop(retire=False)
        self._activation.close()

    def _survey(self, terms: Terms, devices: dict[str, Device]) -> tuple[Survey, str]:
        if not terms.partitions or not devices:
            self._activation.forget_table()
            return Survey({}), ""
        try:
            listed = self._activation.table()
        except FabricError as error:
            return Survey({}), str(error)
        held = [frozenset(entry.grant.addresses) for entry in self._ledger.entries]
        return survey(terms, listed, devices, held), ""

    def _free_partitions(self) -> Outcome:
        if self._ledger.leftovers and self._activation.board is not None:
            self._activation.release_now()
            self._deactivate_until = self._deactivate_until or time.monotonic() + _DEACTIVATION_SECONDS
            if self._ledger.leftovers and time.monotonic() < self._deactivate_until:
                trouble = self._activation.trouble or "waits for a process to close a released partition's GPUs"
                return Outcome("working", "DeactivatingPartitions", f"The agent {trouble}.")
        # Given up, since the next publisher may activate the same partition.
        abandoned = sorted(self._ledger.leftovers)
        for addresses in abandoned:
            self._ledger.drop_leftover(addresses)
        warnings = tuple(
            f"The partition of {', '.join(addresses)} may still be active. See `gpu-fabric fabric list` on the node."
            for addresses in abandoned
        )
        return Outcome("done", "Withdrawn", "Our device plugin offers nothing.", warnings)

    def _follow_kubelet(self) -> str:
        try:
            self._grantor.follow_kubelet()
        except KubeletError as error:
            return str(error)
        return ""

    def _watch(self) -> float | None:
        self._servers.maintain()
        if (stamp := foreign.stamp(self._host)) != self._foreign_stamp:
            self._foreign_stamp = stamp
            self._wake()
        if self._ledger.entries:
            with contextlib.suppress(KubeletError):
                self._grantor.follow_kubelet()
        return _POLL_SECONDS if self._servers.resources or self._ledger.entries else None

    def _grants_changed(self) -> None:
        self._servers.refresh()
        self._announcer.announce_soon()
        self._wake()

    def _stream_changed(self) -> None:
        self._watcher.kick()
        self._announcer.announce_soon()
        self._wake()


def _waiting_for_kubelet(problem: str) -> Outcome:
    return Outcome("working", "WaitingForKubelet", f"{problem[:1].upper()}{problem[1:]}. If this lasts, read its log.")


def _being_admitted(granted: Granted) -> str:
    return f"a pod that is being admitted ({', '.join(granted.addresses)})"


def _oddities(offer: Offer) -> list[str]:
    """What a tenant could trip over outside shared mode."""
    if not (offer.terms.gpus and offer.terms.nvswitches):
        return []
    gpus = [offer.devices[address] for address in offer.members(offer.terms.gpus)]
    switches = {address for address, device in offer.devices.items() if device.kind is Kind.NVSWITCH}
    found = [
        f"{', '.join(bundle)} share an IOMMU group, so a VM that asks for one keeps the others from being used."
        for bundle in sorted({tuple(sorted(gpu.bundle - switches)) for gpu in gpus})
        if len(bundle) > 1
    ]
    if withheld := sorted(switches - set(offer.members(offer.terms.nvswitches))):
        found.append(f"NVSwitches {', '.join(withheld)} are not offered, because they share an IOMMU group with a GPU.")
    if not offer.terms.kata and len({bool(gpu.audio) for gpu in gpus}) > 1:
        found.append("Only some cards have an audio function, so a VM that asks for one may get a card without.")
    return found
