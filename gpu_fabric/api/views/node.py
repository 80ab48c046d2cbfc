"""A Node."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

from gpu_fabric.api import cordons
from gpu_fabric.api.views.base import Data, View, at, condition_of, list_at, metadata_of
from gpu_fabric.spec import names

_OUR_ANNOTATIONS = (f"{names.GROUP}/", *cordons.PREFIXES.values())


class Taint(NamedTuple):
    key: str
    effect: str
    value: str = ""
    time_added: str = ""

    def to_data(self) -> Data:
        fields = {"key": self.key, "effect": self.effect, "value": self.value, "timeAdded": self.time_added}
        return {key: value for key, value in fields.items() if value}


@dataclass(frozen=True, slots=True, kw_only=True)
class NodeView(View):
    """A Node with our own annotations only, and without its heartbeats and images."""

    ready: bool
    ready_changed: str  # when `ready` last changed, perhaps by the node's clock
    unschedulable: bool
    boot_id: str
    taints: tuple[Taint, ...]
    allocatable: Mapping[str, str]
    custom_resources: frozenset[str]  # those in our annotation that it still has

    @classmethod
    def of(cls, obj: Data, resource_prefix: str = "") -> Self:
        metadata, ready = metadata_of(obj), condition_of(obj, "Ready")
        metadata["annotations"] = {k: v for k, v in metadata["annotations"].items() if k.startswith(_OUR_ANNOTATIONS)}
        allocatable = at(obj, "status", "allocatable") or {}
        listed = metadata["annotations"].get(names.RESOURCES_ANNOTATION, "").split(",")
        return cls(
            **metadata,
            ready=ready.status == "True",
            ready_changed=ready.since or metadata["created"],
            unschedulable=bool(at(obj, "spec", "unschedulable")),
            boot_id=at(obj, "status", "nodeInfo", "bootID") or "",
            taints=tuple(
                Taint(each["key"], each["effect"], each.get("value") or "", each.get("timeAdded") or "")
                for each in list_at(obj, "spec", "taints")
            ),
            allocatable={name: count for name, count in allocatable.items() if name.startswith(resource_prefix)},
            custom_resources=frozenset(name for name in listed if name in allocatable),
        )

    @classmethod
    def brief(cls, obj: Data) -> Self:
        """With NVIDIA's resources only. The others change with every grant, and the controller reads none."""
        return cls.of(obj, "nvidia.com/")
