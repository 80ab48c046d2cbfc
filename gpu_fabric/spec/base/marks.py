"""Marks on a declared field: what changing it costs, and whether it may be a Pulumi Output.

    version: Annotated[str, OnChange.DRAIN, MaybeOutput(placeholder="1.0.0")]

`plan.resolve`, the components and the generated files all read them.
"""

import functools
import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import get_args, get_origin

from pydantic.fields import FieldInfo

from gpu_fabric.problems import KeyPath
from gpu_fabric.spec.base.model import Model, fold

PLACEHOLDER = "pending-output"


class OnChange(Enum):
    """What a new value costs each node of the pool."""

    NONE = "none"
    LIVE = "live"  # it takes effect while workloads run
    RESPLIT = "resplit"  # it waits for the workloads on the GPUs that change sides between containers and VMs
    DRAIN = "drain"  # it waits until the node is idle
    RELEASE = "release"  # it waits likewise, and then the node is undone and set up again
    BY_KEY = "by key"  # a section, whose own keys say


@dataclass(frozen=True)
class Resolved:
    """A field that the plan holds in resolved form, which is compared instead of the value as written.

    It is for values with several spellings, such as a default that follows from other keys.
    """


@dataclass(frozen=True)
class Plain:
    """A field that decides which resources exist, and so cannot be an Output."""


@dataclass(frozen=True, eq=False)
class MaybeOutput:
    """A field that may be an Output. Until that is known it has its placeholder, or is left out if there is none."""

    placeholder: object = None
    entry_placeholder: str | None = None
    """For one value of a map."""
    read_by_rules: bool = True
    """Whether the rules across keys must wait for the real value."""


RESOLVED = Resolved()
PLAIN = Plain()
OUTPUT = MaybeOutput()
UNREAD_OUTPUT = MaybeOutput(read_by_rules=False)
UNREAD_TEXT_OUTPUT = MaybeOutput(PLACEHOLDER, read_by_rules=False)
LABELS_OUTPUT = MaybeOutput({PLACEHOLDER: "true"}, entry_placeholder=PLACEHOLDER)


@dataclass(frozen=True)
class Marks:
    """The marks of one field. `model` is that of its value, or of its items, if it has one."""

    on_change: OnChange
    resolved: bool
    output: MaybeOutput | None
    model: type[Model] | None

    @property
    def plain(self) -> bool:
        return self.output is None


@functools.cache
def marks_of(model: type[Model]) -> Mapping[str, Marks]:
    """The marks of each field, by its Python name. Raises `TypeError` for a field that lacks one."""
    return {name: _read(f"{model.__name__}.{name}", field) for name, field in model.model_fields.items()}


def marks_at(model: type[Model], path: KeyPath) -> tuple[Marks, KeyPath] | None:
    """The marks of the innermost field on a path, and the rest of the path. None if a key is unknown."""
    key, *rest = path
    marks = next((marks for name, marks in marks_of(model).items() if fold(name) == fold(key)), None)
    if marks is None:
        return None
    keys = tuple(rest[1:] if rest and isinstance(rest[0], int) else rest)
    return marks_at(marks.model, keys) if marks.model and keys else (marks, tuple(rest))


def must_be_plain(model: type[Model], path: KeyPath) -> bool:
    """Whether the value at `path` decides which resources exist."""
    found = marks_at(model, path)
    return found is not None and found[0].plain


def _read(title: str, field: FieldInfo) -> Marks:
    costs = [mark for mark in field.metadata if isinstance(mark, OnChange)]
    inputs = [mark for mark in field.metadata if isinstance(mark, Plain | MaybeOutput)]
    if len(costs) != 1 or len(inputs) != 1:
        raise TypeError(f"{title} must be annotated with one OnChange, and with either PLAIN or one MaybeOutput")
    model = next(_models_in(field.annotation), None)
    if costs[0] is OnChange.BY_KEY and model is None:
        raise TypeError(f"{title} has no keys of its own, so it must say what changing it costs")
    output = inputs[0] if isinstance(inputs[0], MaybeOutput) else None
    return Marks(costs[0], any(isinstance(mark, Resolved) for mark in field.metadata), output, model)


def _models_in(annotation: object) -> Iterator[type[Model]]:
    if get_origin(annotation):
        for part in get_args(annotation):
            yield from _models_in(part)
    elif inspect.isclass(annotation) and issubclass(annotation, Model):
        yield annotation
