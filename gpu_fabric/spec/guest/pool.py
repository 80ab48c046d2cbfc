"""A pool as a tenant sees it: the output that the components export for it."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ModelWrapValidatorHandler, model_validator

from gpu_fabric.problems import Problem
from gpu_fabric.spec.base.model import Model, fold
from gpu_fabric.spec.base.values import LabelKey, LabelValue, ObjectName, PoolName, Text, WholeNumber

FORMAT_VERSION = 1

Labels = Annotated[dict[LabelKey, LabelValue], Field(max_length=64)]
_Size = Annotated[str, Text("[1-9][0-9]?", 2, "is not a partition size")]


class Toleration(Model):
    """A toleration, as in a pod."""

    key: LabelKey | None = None
    """The taint's key. Unset, with the operator Exists, means every taint."""
    operator: Literal["Equal", "Exists"] = "Equal"
    """Whether the taint's value must be `value`, or can be anything."""
    value: LabelValue | None = None
    """The taint's value."""
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    """The taint's effect. Unset means any."""
    toleration_seconds: WholeNumber | None = None
    """How long a NoExecute taint is put up with. Unset means for ever."""

    def problems(self) -> Iterator[Problem]:
        if self.operator == "Exists" and self.value:
            yield Problem(("value",), "does not go with the operator Exists; remove one of them", self.value)
        if self.operator == "Equal" and self.key is None:
            yield Problem(("key",), "is required, unless the operator is Exists; add it")
        if self.toleration_seconds is not None and self.effect != "NoExecute":
            yield Problem(("tolerationSeconds",), "needs the effect NoExecute; add that", self.toleration_seconds)


class _Exported(Model):
    """Written by another stack, perhaps with a later release: keys that mean nothing here are passed over."""

    @model_validator(mode="wrap")  # a `before` validator would run inside that of Model
    @classmethod
    def _known_keys(cls, data: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        if isinstance(data, Mapping):
            known = {fold(name) for name in cls.model_fields}
            data = {key: value for key, value in data.items() if fold(key) in known}
        return handler(data)


class PoolResources(_Exported):
    """The extended resources of a pool. Each is unset where the pool does not offer it."""

    gpus: LabelKey | None = None
    """GPUs, in any number."""
    partitions: dict[_Size, LabelKey] = Field(default_factory=dict, max_length=16)
    """Partitions, by their number of GPUs."""
    counter: LabelKey | None = None
    """Asked for beside a flexible partition, in the same number."""
    nvswitches: LabelKey | None = None
    """NVSwitches, or on a B200 the ConnectX-7 functions that manage them."""
    audio: LabelKey | None = None
    """The cards' audio functions."""


class PoolOutput(_Exported):
    """A pool's output, unchanged."""

    format_version: WholeNumber = FORMAT_VERSION
    """The version of this format."""
    name: PoolName
    """The pool's name."""
    workload: Literal["kubevirt", "kata", "container"]
    """What uses the GPUs."""
    publisher: Literal["device-plugin", "nvidia-device-plugin", "dra", "host-device-plugin", "host-dra", "none"]
    """What offers them."""
    fabric_mode: Literal["full-passthrough", "shared-nvswitch", "vgpu"]
    """Fabric Manager's mode."""
    architecture: Literal["amd64", "arm64"] = "amd64"
    """The nodes' CPU architecture."""
    node_selector: Labels
    """The labels of the pool's nodes."""
    tolerations: tuple[Toleration, ...] = Field(default=(), max_length=64)
    """The taints that the pool's workloads put up with."""
    resources: PoolResources = Field(default_factory=PoolResources)
    """The extended resources, with a device plugin."""
    device_class: ObjectName | None = None
    """The DeviceClass, with DRA."""

    def problems(self) -> Iterator[Problem]:
        if self.format_version > FORMAT_VERSION:
            fix = "comes from a later gpu-fabric; upgrade gpu-fabric in this stack"
            yield Problem(("formatVersion",), fix, self.format_version)
        elif self.publisher == "dra" and self.device_class is None:
            yield Problem(("deviceClass",), "is missing; pass the pool's output unchanged")
        elif self.publisher == "device-plugin" and not (self.resources.gpus or self.resources.partitions):
            yield Problem(("resources",), "names no GPUs; pass the pool's output unchanged")
