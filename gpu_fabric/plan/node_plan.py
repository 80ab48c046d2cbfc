"""The resolved plan of one node."""

from dataclasses import dataclass
from typing import Literal

from gpu_fabric.plan.publishers import PublisherTraits
from gpu_fabric.spec.fabric import FabricManagerSettings, FabricMode
from gpu_fabric.spec.pool import DeviceSelection
from gpu_fabric.spec.resources import Resources
from gpu_fabric.spec.roles import Binder

Change = Literal["none", "live", "drain", "release"]


@dataclass(frozen=True)
class GpuGroup:
    """GPUs of a node that share one purpose, binder and publisher."""

    devices: DeviceSelection
    workload: Literal["kubevirt", "kata", "container"]
    fabric_mode: FabricMode
    binder: Binder
    publisher: PublisherTraits
    daemon_set: str | None  # the publisher's, where we deploy one
    resources: Resources  # what our own device plugin offers
    layout: tuple[int, ...] | None  # its fixed partitions, if it has any
    device_class: str | None


@dataclass(frozen=True)
class FabricPlan:
    """NVIDIA's driver and Fabric Manager as the node itself runs them."""

    settings: FabricManagerSettings
    daemon_set: str | None  # the driver's, where we deploy one


@dataclass(frozen=True)
class NodePlan:
    """What one node should be. It has no `fabric` without a policy, or where a VM gets the whole board."""

    pool: str
    groups: tuple[GpuGroup, ...]
    fabric: FabricPlan | None

    @property
    def primary(self) -> GpuGroup:
        """The group that the pool's `workload` and `devices` describe."""
        return self.groups[0]

    def change_from(self, old: "NodePlan") -> Change:
        """What it costs to get here: `drain` waits until the node is idle, and `release` then also undoes it all."""
        if self._setup() != old._setup():
            return "release"
        if self.groups != old.groups:
            return "drain"
        return "none" if self == old else "live"

    def _setup(self) -> object:
        fabric = self.fabric and (self.fabric.settings.applied, self.fabric.daemon_set)
        return [group.binder for group in self.groups], fabric
