"""A declaration's values, each with what its field says that a change costs."""

import functools
from collections.abc import Collection, Iterator
from typing import NamedTuple

from gpu_fabric.spec.base.marks import OnChange, marks_of
from gpu_fabric.spec.base.model import Model


class MarkedValue(NamedTuple):
    """The value of one key, as it was written."""

    on_change: OnChange
    path: tuple[str, ...]
    value: object


def marked_values(model: Model, unused: Collection[str] = (), path: tuple[str, ...] = ()) -> Iterator[MarkedValue]:
    """The values whose change costs something, outside the `unused` sections.

    Defaults are left out, so that spelling one out, or a release that adds a key, changes nothing.
    """
    for name, on_change, default in _compared_fields(type(model)):
        value = getattr(model, name)
        if on_change is OnChange.BY_KEY and isinstance(value, Model):
            if name not in unused:
                yield from marked_values(value, path=(*path, name))
        elif on_change is OnChange.BY_KEY:
            for index, item in enumerate(value or ()):
                yield from marked_values(item, path=(*path, name, str(index)))
        elif value != default:
            yield MarkedValue(on_change, (*path, name), value)


@functools.cache
def _compared_fields(model: type[Model]) -> list[tuple[str, OnChange, object]]:
    return [
        (name, marks.on_change, model.model_fields[name].get_default(call_default_factory=True))
        for name, marks in marks_of(model).items()
        if marks.on_change is not OnChange.NONE and not marks.resolved
    ]
