"""What a publisher is to the agent, and what it is given to work with."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, Self

from gpu_fabric.fabric import Board
from gpu_fabric.host import Host
from gpu_fabric.outcome import Outcome
from gpu_fabric.pci import Inventory, UsableGroup
from gpu_fabric.plan.capacity import Free
from gpu_fabric.plan.node_plan import GpuGroup
from gpu_fabric.publish.claims.devices import VfioUsers
from gpu_fabric.publish.claims.ledger import Claims
from gpu_fabric.publish.claims.mender import Mender
from gpu_fabric.publish.claims.partitions import Partitions
from gpu_fabric.publish.claims.record import GrantFile
from gpu_fabric.publish.kubelet.pod_resources import PodList, PodResourcesClient

PatchStatus = Callable[[dict[str, Any]], None]
"""Merges `{"capacity": {...}, "allocatable": {...}}` into the Node's status. None deletes a key. It may raise.

An error whose `code` is 403 says that the API server refuses the patch.
"""

ReadStatus = Callable[[], Mapping[str, Any] | None]
"""The Node's status as last seen, or None while that is not known."""


@dataclass(frozen=True)
class Usable:
    """The hardware that a pass has found fit to offer. There is a `board` in shared mode."""

    inventory: Inventory
    groups: Sequence[UsableGroup]
    board: Board | None
    uuids: Mapping[str, str] = field(default_factory=dict)
    faulty: Collection[str] = ()
    """The GPUs that are not in `groups` because they have gone bad."""


@dataclass(frozen=True)
class Services:
    """What the publishers of one node share. `wake` asks the agent for a pass. Any thread may use them."""

    host: Host
    kubelet: PodResourcesClient
    file: GrantFile
    users: VfioUsers
    partitions: Partitions
    mender: Mender
    claims: Claims
    patch_status: PatchStatus
    wake: Callable[[], None]
    read_status: ReadStatus

    @classmethod
    def build(
        cls,
        host: Host,
        state_dir: Path,
        kubelet: PodResourcesClient,
        patch_status: PatchStatus,
        wake: Callable[[], None],
        read_status: ReadStatus = lambda: None,
    ) -> Self:
        file, users = GrantFile(host, state_dir), VfioUsers(host)
        partitions = Partitions(file, users, host.clock, wake)
        mender, claims = Mender(file, partitions, host.clock, wake), Claims(file, users, partitions)
        return cls(host, kubelet, file, users, partitions, mender, claims, patch_status, wake, read_status)


class NodePublisher(Protocol):
    """One way of offering a node's GPUs to Kubernetes. Every method may be repeated."""

    def serve(self, group: GpuGroup, usable: Usable, *, accepting: bool) -> Outcome:
        """Offer the usable GPUs. Unless `accepting`, serve only the pods that have theirs already."""

    def withdraw(self) -> Outcome:
        """Undo all but its partitions, also what an earlier run of the agent left, once no pod holds anything."""

    def follow(self, pods: PodList) -> None:
        """Bring its grants up to date with the kubelet's list."""

    def offered(self) -> dict[str, int]:
        """How many healthy devices it offers, held or free, by resource."""

    def free(self, sizes: Collection[int], *, with_switches: bool) -> Free:
        """How many VMs of each size it could serve one after another. `with_switches`: each takes every NVSwitch."""

    def close(self) -> None:
        """Stop serving, for the agent's shutdown. Grants, partitions, CDI files and the Node stay as they are."""
