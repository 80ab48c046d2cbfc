"""What every view has, and the helpers that read raw objects."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

Data = dict[str, Any]
Labels = Mapping[str, str]


def at(data: Any, *path: str) -> Any:
    """The value at `path`, or None. The API server gives some unset fields as null, and leaves others out."""
    for key in path:
        if data is None:
            return None
        data = data.get(key)
    return data


def list_at(data: Any, *path: str) -> list[Any]:
    return at(data, *path) or []


def selects(selector: Labels, labels: Labels) -> bool:
    return selector.items() <= labels.items()


def missing_labels(selector: Labels, labels: Labels) -> dict[str, str]:
    return {key: value for key, value in selector.items() if labels.get(key) != value}


class ConditionView(NamedTuple):
    type: str = ""
    status: str = ""
    reason: str = ""
    message: str = ""
    since: str = ""


_NO_CONDITION = ConditionView()


def conditions_of(obj: Data) -> tuple[ConditionView, ...]:
    return tuple(map(_condition, list_at(obj, "status", "conditions")))


def condition_of(obj: Data, kind: str) -> ConditionView:
    """The condition of that type, or an empty one."""
    found = (_condition(each) for each in list_at(obj, "status", "conditions") if each["type"] == kind)
    return next(found, _NO_CONDITION)


def _condition(data: Data) -> ConditionView:
    return ConditionView(
        *(data.get(key) or "" for key in ("type", "status", "reason", "message", "lastTransitionTime"))
    )


@dataclass(frozen=True, slots=True, kw_only=True)
class View:
    """An object's type and metadata. Two views are equal if they differ only in `resource_version`."""

    api_version: str
    kind: str
    name: str
    namespace: str
    uid: str
    resource_version: str = field(compare=False)
    generation: int
    created: str
    deleting: bool
    labels: Labels
    annotations: Labels
    finalizers: tuple[str, ...]

    @classmethod
    def of(cls, obj: Data) -> Self:
        return cls(**metadata_of(obj))

    @property
    def qualified_name(self) -> str:
        return f"{self.namespace}/{self.name}"

    def reference(self) -> Data:
        """As much of the object as identifies it."""
        metadata = {"name": self.name, "namespace": self.namespace, "uid": self.uid}
        return {"apiVersion": self.api_version, "kind": self.kind, "metadata": {k: v for k, v in metadata.items() if v}}


def metadata_of(obj: Data) -> Data:
    """The fields of `View`, as keyword arguments."""
    metadata = obj.get("metadata") or {}
    return {
        "api_version": obj.get("apiVersion", ""),
        "kind": obj.get("kind", ""),
        "name": metadata.get("name", ""),
        "namespace": metadata.get("namespace", ""),
        "uid": metadata.get("uid", ""),
        "resource_version": metadata.get("resourceVersion", ""),
        "generation": metadata.get("generation", 0),
        "created": metadata.get("creationTimestamp", ""),
        "deleting": "deletionTimestamp" in metadata,
        "labels": metadata.get("labels") or {},
        "annotations": metadata.get("annotations") or {},
        "finalizers": tuple(metadata.get("finalizers") or ()),
    }


def without_status(obj: Data) -> Data:
    return {key: value for key, value in obj.items() if key != "status"}
