"""Everything that `status` and `explain` read."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from gpu_fabric.api.views.base import View
from gpu_fabric.api.views.dra import ClaimView
from gpu_fabric.api.views.kubevirt import InstanceView, MachineView
from gpu_fabric.api.views.tenant_pod import EventView, TenantPodView
from gpu_fabric.controller.snapshot import Snapshot
from gpu_fabric.spec import own_dra, resources

GPU_DRIVERS = (resources.DRA_DRIVER, own_dra.DRIVER)


@dataclass(frozen=True)
class Cluster:
    """The controller's snapshot, and what tells who can ask for a GPU by DRA and who holds one."""

    snapshot: Snapshot
    claims: Mapping[str, ClaimView] = field(default_factory=dict)
    device_classes: Mapping[str, View] = field(default_factory=dict)
    one_namespace: bool = False  # the reader may see no more, so there is no node or pool


@dataclass(frozen=True)
class Workload:
    """A pod, or a VM with as much of it as exists. `warnings` are the Warning events about those."""

    pod: TenantPodView | None = None
    machine: MachineView | None = None
    instance: InstanceView | None = None
    warnings: Sequence[EventView] = ()
    placed_pods: Callable[[], Iterable[TenantPodView]] = list
