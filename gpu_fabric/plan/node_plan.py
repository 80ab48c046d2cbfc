"""The resolved plan of one node."""

from dataclasses import dataclass, field
from typing import Literal

from gpu_fabric.plan.dra import DraPlan
from gpu_fabric.plan.marked_values import MarkedValue
from gpu_fabric.plan.publishers import PublisherTraits
from gpu_fabric.plan.support import SupportPlan
from gpu_fabric.spec.base.marks import OnChange
from gpu_fabric.spec.fabric import FabricManagerSettings, FabricMode
from gpu_fabric.spec.pool_keys import DeviceSelection
from gpu_fabric.spec.resources import Resources
from gpu_fabric.spec.roles import Binder

Change = Literal["none", "live", "resplit", "drain", "release"]


@dataclass(frozen=True)
class GpuGroup:
    """GPUs of a node that share one purpose, binder and publisher. Any change to it needs an idle node."""

    pool: str = field(compare=False)  # what follows from the name is compared
    devices: DeviceSelection
    workload: Literal["kubevirt", "kata", "container"]
    fabric_mode: FabricMode
    binder: Binder
    publisher: PublisherTraits
    daemon_set: str | None  # the publisher's, where we deploy one
    resources: Resources  # what our own device plugin offers
    layout: tuple[int, ...] | None  # its fixed partitions, if it has any
    device_class: str | None = field(compare=False)  # nothing on a node follows from it
    dra: DraPlan | None = None  # where we deploy NVIDIA's DRA driver as the publisher
    count: int | None = field(default=None, compare=False)  # a new one only changes what is reported
    numa_hints: bool = False  # whether our own device plugin gives them
    partition_sizes: tuple[int, ...] = ()  # those that our own publisher offers
    whole_board: bool = field(default=False, compare=False)  # the API server enforces it


@dataclass(frozen=True)
class FabricPlan:
    """NVIDIA's driver and Fabric Manager as the node itself runs them."""

    settings: FabricManagerSettings
    daemon_set: str | None  # the driver's, where we deploy one


@dataclass(frozen=True)
class NodePlan:
    """What one node should be. It has no `fabric` without a policy, or where a VM gets the whole board.

    With `container_gpus`, a second group takes that many of the first one's GPUs. The node chooses which.
    """

    pool: str
    groups: tuple[GpuGroup, ...]
    fabric: FabricPlan | None
    support: SupportPlan = field(compare=False, repr=False)  # it only reads the node
    values: tuple[MarkedValue, ...] = ()  # of the keys that are compared as they were written
    container_gpus: int = 0

    @property
    def primary(self) -> GpuGroup:
        """The group that the pool's `workload` and `devices` describe."""
        return self.groups[0]

    def change_from(self, old: "NodePlan") -> Change:
        """The cost of moving a node from `old` to this plan, in the words of `OnChange`."""
        if self._setup() != old._setup():
            return "release"
        if self.primary != old.primary or self._marked(OnChange.DRAIN) != old._marked(OnChange.DRAIN):
            return "drain"
        if (self.container_gpus, self._marked(OnChange.RESPLIT)) != (old.container_gpus, old._marked(OnChange.RESPLIT)):
            return "resplit"
        return "none" if self == old else "live"

    def _setup(self) -> object:
        fabric = self.fabric and (self.fabric.settings.applied, self.fabric.daemon_set)
        return self.primary.binder, fabric, self._marked(OnChange.RELEASE)

    def _marked(self, on_change: OnChange) -> list[MarkedValue]:
        return [each for each in self.values if each.on_change is on_change]
