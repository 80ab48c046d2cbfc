"""GpuNode: the controller writes its spec, and that node's agent its status."""

from typing import Annotated, Literal

from pydantic import Field

from gpu_fabric.api.status import Condition, Message, Word
from gpu_fabric.spec.base.model import Model
from gpu_fabric.spec.fabric import FabricStatus
from gpu_fabric.spec.pool import PoolSpec

Intent = Literal["Serve", "Observe", "Drain", "Release"]
Phase = Literal["Converging", "Ready", "Blocked", "Failed", "Idle", "Released"]
GpuState = Literal["free", "held", "cordoned", "faulty"]

LONGEST_NOTE = 200
MOST_DEVICES = 256
MOST_LISTED = 64

_Name = Annotated[str, Field(max_length=320)]


class GpuNote(Model):
    """An administrator's decision about one GPU, copied from an annotation of its Node."""

    address: Word
    """The GPU's PCI address."""
    reason: Annotated[str, Field(max_length=LONGEST_NOTE)] = ""
    """Why, in the administrator's words."""


class GpuNodeSpec(Model):
    """What one node's agent is asked to do."""

    pool: PoolSpec
    """The pool as this node has it, which lags behind the GpuPool while a change waits its turn."""
    intent: Intent
    """`Serve`: converge and offer the GPUs. `Observe`: change nothing, and report who uses the GPUs. `Drain`: offer
    nothing new, and report likewise. `Release`: drain, then undo everything."""
    cordons: tuple[GpuNote, ...] = Field(default=(), max_length=MOST_LISTED)
    """The GPUs that are granted to nobody new."""
    retired: tuple[GpuNote, ...] = Field(default=(), max_length=MOST_LISTED)
    """The GPUs that the node need not have while they are gone from the bus."""


def bare_pool(name: str) -> dict[str, object]:
    """Stands in for a stored pool that this version cannot read, so that its node can still be drained and released."""
    return {"name": name, "nodeSelector": {"kubernetes.io/os": "linux"}, "devicePlugin": {"enabled": False}}


class DeviceStatus(Model):
    """One PCI function of a card or NVSwitch."""

    address: Word
    """Its PCI address."""
    id: Word
    """Its vendor and device ID."""
    kind: Word
    """What it is: gpu, nvswitch, audio and so on."""
    driver: Word | None = None
    """The driver that it is bound to."""
    iommu_group: int | None = None
    """Its IOMMU group."""
    numa_node: int | None = None
    """Its NUMA node."""
    selected: bool = False
    """Whether the pool takes it."""
    holder: _Name | None = None
    """The pod that has it, as namespace/name, or a few words for a holder that has no name."""
    state: GpuState | None = None
    """Of a GPU or NVSwitch that the pool takes. A held one that is cordoned or goes bad keeps its holder."""
    reason: Word | None = None
    """Why it is cordoned or faulty, in one CamelCase word."""
    message: Message | None = None
    """The cause and the fix of a fault, or the administrator's words for a cordon."""
    since: Word | None = None
    """When it entered this state."""
    uuid: Word | None = None
    """Its UUID, as recorded while it was on NVIDIA's driver."""
    serial: Word | None = None
    """Its board's serial number, recorded likewise."""


class ContainerShare(Model):
    """The GPUs that a VM pool's node keeps for containers."""

    gpus: tuple[Word, ...] = Field(default=(), max_length=MOST_LISTED)
    """Their PCI addresses."""
    offered: bool = False
    """Whether NVIDIA's device plugin may run. The controller starts and stops it by this."""


class GpuNodeStatus(Model):
    """What the agent has read back from its node."""

    observed_generation: int
    """The generation that this status describes."""
    boot_id: Word
    """The boot that this status describes. It counts only while that is the Node's."""
    agent_revision: Word
    """The revision of the agent pod that wrote it."""
    phase: Phase
    """The state in one word. `Idle` answers `Observe` and `Drain`: nothing uses the GPUs."""
    reason: Word
    """Why, in one CamelCase word."""
    message: Message = ""
    """The cause and the fix."""
    conditions: tuple[Condition, ...] = Field(default=(), max_length=16)
    """The steps of convergence, in order."""
    warnings: tuple[Message, ...] = Field(default=(), max_length=MOST_LISTED)
    """What deserves a look but stops nothing."""
    gpus: int = Field(default=0, ge=0, le=MOST_DEVICES)
    """How many GPUs the pool takes here."""
    devices: tuple[DeviceStatus, ...] = Field(default=(), max_length=MOST_DEVICES)
    """The functions of every NVIDIA card and NVSwitch."""
    offered: dict[str, int] = Field(default_factory=dict, max_length=16)
    """What our device plugin offers by resource name, or our DRA driver by DeviceClass."""
    free: dict[str, int] | None = Field(default=None, max_length=16)
    """By number of GPUs, how many VMs of that size our own publisher could grant now."""
    workloads: tuple[_Name, ...] = Field(default=(), max_length=MOST_LISTED)
    """The pods or processes that a change waits for."""
    fabric: FabricStatus | None = None
    """The driver and Fabric Manager."""
    containers: ContainerShare | None = None
    """The containers' share, with `containerGpus`."""
