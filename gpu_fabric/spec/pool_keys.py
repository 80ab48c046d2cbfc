"""The keys of a pool."""

from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, Field

from gpu_fabric.problems import Problem
from gpu_fabric.spec import names
from gpu_fabric.spec.base.marks import (
    LABELS_OUTPUT,
    OUTPUT,
    PLAIN,
    RESOLVED,
    UNREAD_OUTPUT,
    OnChange,
)
from gpu_fabric.spec.base.model import CelRule, Model
from gpu_fabric.spec.base.values import (
    LABEL_KEY_PATTERN,
    GpuCount,
    GpuShare,
    LabelKey,
    LabelValue,
    PciAddresses,
    PciIds,
    PoolName,
    WholeNumber,
)
from gpu_fabric.spec.fabric import FabricManagerSettings
from gpu_fabric.spec.node_image import NodeImageSettings
from gpu_fabric.spec.publishing import DevicePluginSettings, DraSettings

_NVIDIA = "10de:"
_EMPTY_SELECTOR = (
    "is empty, which would select every node; name a label of the GPU nodes, such as example.com/pool: hgx"
)
_OWN_LABEL = "is a label that gpu-fabric sets itself; select nodes by a label of your own"
_BOTH_SELECTIONS = "give either ids or addresses, not both"
_EMPTY_SELECTION = "is empty; list at least one, or leave it out to take every NVIDIA GPU"
_FOREIGN_ID = f"is not an NVIDIA device; IDs start with {_NVIDIA}"


def _checked_selector(labels: dict[str, str]) -> dict[str, str]:
    if not labels:
        raise ValueError(_EMPTY_SELECTOR)
    for key in labels:
        if key in names.NODE_LABELS:
            raise ValueError(f"{key} {_OWN_LABEL}")
    return dict(sorted(labels.items()))


_NodeSelector = Annotated[
    dict[LabelKey, LabelValue],
    Field(
        max_length=16,
        json_schema_extra={
            "x-kubernetes-validations": [
                {"rule": "size(self) > 0", "message": _EMPTY_SELECTOR},
                {"rule": f"self.all(k, k.matches('^{LABEL_KEY_PATTERN}$'))", "message": "has an invalid label key"},
                {"rule": f"self.all(k, !(k in {list(names.NODE_LABELS)}))", "message": f"a key {_OWN_LABEL}"},
            ]
        },
    ),
    AfterValidator(_checked_selector),
]


class DeviceSelection(Model):
    """Which GPUs of each node are taken, with every other function of their cards. The default is every NVIDIA GPU."""

    ids: Annotated[PciIds | None, OnChange.DRAIN, OUTPUT] = None
    """GPUs by PCI vendor and device ID, such as 10de:2330."""
    addresses: Annotated[PciAddresses | None, OnChange.DRAIN, OUTPUT] = None
    """GPUs by PCI address, such as 0000:3b:00.0."""
    allow_boot_display: Annotated[bool, OnChange.DRAIN, OUTPUT] = False
    """Also take a card that shows the host's console, which then goes dark."""
    count: Annotated[GpuCount | None, OnChange.LIVE, OUTPUT] = None
    """How many GPUs each node must have. Unset, a node is held to the most that it has shown."""

    cel_rules: ClassVar = (
        CelRule("!(has(self.ids) && has(self.addresses))", _BOTH_SELECTIONS),
        CelRule("!has(self.ids) || size(self.ids) > 0", f"ids {_EMPTY_SELECTION}"),
        CelRule("!has(self.addresses) || size(self.addresses) > 0", f"addresses {_EMPTY_SELECTION}"),
        CelRule(f"!has(self.ids) || self.ids.all(i, i.lowerAscii().startsWith('{_NVIDIA}'))", f"an ID {_FOREIGN_ID}"),
    )

    def problems(self) -> Iterator[Problem]:
        if self.ids is not None and self.addresses is not None:
            yield Problem((), _BOTH_SELECTIONS)
        if self.count and self.addresses and self.count > len(self.addresses):
            yield Problem(
                ("count",), f"is more than the {len(self.addresses)} addresses can give; lower it", self.count
            )
        for key, listed in (("ids", self.ids), ("addresses", self.addresses)):
            if listed == ():
                yield Problem((key,), _EMPTY_SELECTION, [])
        for pci_id in self.ids or ():
            if not pci_id.startswith(_NVIDIA):
                yield Problem(("ids",), _FOREIGN_ID, pci_id)


class PoolSettings(Model):
    """The keys of a pool that its GpuPool object holds."""

    node_selector: Annotated[_NodeSelector, OnChange.NONE, LABELS_OUTPUT]
    """The labels that a node must have to belong to the pool."""
    workload: Annotated[Literal["kubevirt", "kata", "container"], OnChange.DRAIN, PLAIN] = "kubevirt"
    """What uses the GPUs. With `container` they stay on NVIDIA's driver."""
    devices: Annotated[DeviceSelection, OnChange.BY_KEY, OUTPUT] = Field(default_factory=DeviceSelection)
    """Which GPUs of each node are taken. The default is every NVIDIA GPU."""
    container_gpus: Annotated[GpuShare | None, OnChange.RESPLIT, RESOLVED, PLAIN] = None
    """In a VM pool: how many GPUs of each node stay on NVIDIA's driver, for containers. Unset means 0."""
    whole_board: Annotated[bool | None, OnChange.LIVE, PLAIN] = None
    """On HGX boards: admit only requests for all 8 GPUs, in full passthrough with every NVSwitch. Unset means off."""
    max_unavailable: Annotated[WholeNumber, OnChange.NONE, UNREAD_OUTPUT] = Field(default=1, ge=1, le=100_000)
    """How many nodes that offer GPUs may be changed at once. Other nodes never wait."""
    max_failed: Annotated[WholeNumber, OnChange.NONE, UNREAD_OUTPUT] = Field(default=0, ge=0, le=100_000)
    """How many failed nodes are only warned of. One more fails an update and halts a rollout."""
    paused: Annotated[bool, OnChange.NONE, UNREAD_OUTPUT] = False
    """Start no change on a node that offers GPUs."""
    device_plugin: Annotated[DevicePluginSettings, OnChange.BY_KEY, PLAIN] = Field(default_factory=DevicePluginSettings)
    """Publishing through the kubelet's device plugin API."""
    node_image: Annotated[NodeImageSettings | None, OnChange.BY_KEY, PLAIN] = None
    """The nodes' operating system, for rendering their user data."""


class PoolKeys(PoolSettings):
    """Every key of a pool. The rules across keys read this, and `PoolSpec` adds them to it."""

    name: Annotated[PoolName, OnChange.LIVE, PLAIN]
    """The pool's name, unique in the cluster."""
    fabric_manager: Annotated[FabricManagerSettings | None, OnChange.BY_KEY, PLAIN] = None
    """How Fabric Manager is set up. The default is full passthrough."""
    dra: Annotated[DraSettings | None, OnChange.BY_KEY, PLAIN] = None
    """Publishing through a DRA driver."""
