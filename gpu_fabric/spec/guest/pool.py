"""A pool as a tenant sees it: the output that the components export for it."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ModelWrapValidatorHandler, model_validator

from gpu_fabric.problems import Problem
from gpu_fabric.spec.base.marks import (
    LABELS_OUTPUT,
    OUTPUT,
    PLAIN,
    OnChange,
)
from gpu_fabric.spec.base.model import Model, fold
from gpu_fabric.spec.base.values import LabelKey, LabelValue, ObjectName, PoolName, Text, WholeNumber
from gpu_fabric.spec.fabric import FabricMode
from gpu_fabric.spec.publishing import Publisher

FORMAT_VERSION = 1

Labels = Annotated[dict[LabelKey, LabelValue], Field(max_length=64)]
_Size = Annotated[str, Text("[1-9][0-9]?", 2, "is not a partition size")]


class Toleration(Model):
    """A toleration, as in a pod."""

    key: Annotated[LabelKey | None, OnChange.NONE, OUTPUT] = None
    """The taint's key. Unset, with the operator Exists, means every taint."""
    operator: Annotated[Literal["Equal", "Exists"], OnChange.NONE, OUTPUT] = "Equal"
    """Whether the taint's value must be `value`, or can be anything."""
    value: Annotated[LabelValue | None, OnChange.NONE, OUTPUT] = None
    """The taint's value."""
    effect: Annotated[Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None, OnChange.NONE, OUTPUT] = None
    """The taint's effect. Unset means any."""
    toleration_seconds: Annotated[WholeNumber | None, OnChange.NONE, OUTPUT] = None
    """How long a NoExecute taint is put up with. Unset means for ever."""

    def problems(self) -> Iterator[Problem]:
        if self.operator == "Exists" and self.value:
            yield Problem(("value",), "does not go with the operator Exists; remove one of them", self.value)
        if self.operator == "Equal" and self.key is None:
            yield Problem(("key",), "is required, unless the operator is Exists; add it")
        if self.toleration_seconds is not None and self.effect != "NoExecute":
            yield Problem(("tolerationSeconds",), "needs the effect NoExecute; add that", self.toleration_seconds)


class _Exported(Model):
    """Data from another stack. That may run a later release, so unknown keys are passed over."""

    @model_validator(mode="wrap")  # a `before` validator would run inside that of Model
    @classmethod
    def _known_keys(cls, data: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        if isinstance(data, Mapping):
            known = {fold(name) for name in cls.model_fields}
            data = {key: value for key, value in data.items() if fold(key) in known}
        return handler(data)


class PoolResources(_Exported):
    """The extended resources of a pool. Each is unset where the pool does not offer it."""

    gpus: Annotated[LabelKey | None, OnChange.NONE, OUTPUT] = None
    """GPUs, in any number."""
    partitions: Annotated[dict[_Size, LabelKey], OnChange.NONE, OUTPUT] = Field(default_factory=dict, max_length=16)
    """Partitions, by their number of GPUs."""
    counter: Annotated[LabelKey | None, OnChange.NONE, OUTPUT] = None
    """Asked for beside a flexible partition, in the same number."""
    nvswitches: Annotated[LabelKey | None, OnChange.NONE, OUTPUT] = None
    """NVSwitches, or on a B200 the ConnectX-7 functions that manage them."""
    audio: Annotated[LabelKey | None, OnChange.NONE, OUTPUT] = None
    """The cards' audio functions."""
    container_gpus: Annotated[LabelKey | None, OnChange.NONE, OUTPUT] = None
    """The GPUs that a VM pool keeps for ordinary pods."""


class PoolOutput(_Exported):
    """A pool's output, unchanged."""

    format_version: Annotated[WholeNumber, OnChange.NONE, OUTPUT] = FORMAT_VERSION
    """The version of this format."""
    name: Annotated[PoolName, OnChange.NONE, PLAIN]
    """The pool's name."""
    workload: Annotated[Literal["kubevirt", "kata", "container"], OnChange.NONE, PLAIN]
    """What uses the GPUs."""
    publisher: Annotated[Publisher, OnChange.NONE, OUTPUT]
    """What offers them."""
    fabric_mode: Annotated[FabricMode, OnChange.NONE, OUTPUT]
    """Fabric Manager's mode."""
    architecture: Annotated[Literal["amd64", "arm64"], OnChange.NONE, OUTPUT] = "amd64"
    """The nodes' CPU architecture."""
    hgx: Annotated[bool, OnChange.NONE, OUTPUT] = False
    """Whether the pool selects an HGX board's GPUs by their ID."""
    grace: Annotated[bool, OnChange.NONE, OUTPUT] = False
    """Whether KubeVirt treats its GPUs as Grace's, and so needs every VM pinned."""
    whole_board: Annotated[bool, OnChange.NONE, OUTPUT] = False
    """Whether the pool admits only whole boards."""
    board_switches: Annotated[tuple[WholeNumber, ...], OnChange.NONE, OUTPUT] = Field(default=(), max_length=8)
    """With `wholeBoard`, how many NVSwitches such a board can have."""
    node_selector: Annotated[Labels, OnChange.NONE, LABELS_OUTPUT]
    """The labels of the pool's nodes."""
    tolerations: Annotated[tuple[Toleration, ...], OnChange.NONE, OUTPUT] = Field(default=(), max_length=64)
    """The taints that the pool's workloads put up with."""
    resources: Annotated[PoolResources, OnChange.NONE, OUTPUT] = Field(default_factory=PoolResources)
    """The extended resources, with a device plugin."""
    device_class: Annotated[ObjectName | None, OnChange.NONE, OUTPUT] = None
    """The DeviceClass, with DRA."""

    @property
    def by_own_dra(self) -> bool:
        return self.publisher == "gpu-fabric-dra"

    @property
    def has_nvswitches(self) -> bool:
        return bool(self.resources.nvswitches) or (self.by_own_dra and self.fabric_mode == "full-passthrough")

    @property
    def has_audio(self) -> bool:
        return bool(self.resources.audio) or (self.by_own_dra and self.fabric_mode == "full-passthrough")

    def problems(self) -> Iterator[Problem]:
        if self.format_version > FORMAT_VERSION:
            fix = "comes from a later gpu-fabric; upgrade gpu-fabric in this stack"
            yield Problem(("formatVersion",), fix, self.format_version)
        elif self.publisher in ("dra", "gpu-fabric-dra") and self.device_class is None:
            yield Problem(("deviceClass",), "is missing; pass the pool's output unchanged")
        elif self.publisher == "device-plugin" and not (self.resources.gpus or self.resources.partitions):
            yield Problem(("resources",), "names no GPUs; pass the pool's output unchanged")
