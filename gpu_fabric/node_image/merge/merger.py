"""Merging a user's settings with ours. Neither side wins: a conflict is an error that names both values."""

import json
from collections.abc import Collection, Iterable
from typing import Any

from gpu_fabric.formats.plain_data import scalar_text, value_at
from gpu_fabric.node_image.reading.notes import Notes
from gpu_fabric.problems import KeyPath, Problem

_IDENTIFYING_KEYS = ("path", "name", "key")
_LONGEST_QUOTED_VALUE = 200


class Merger:
    """Merges plain data, and collects every problem with it so that all are reported together."""

    def __init__(self) -> None:
        self.problems: list[Problem] = []
        self.warnings: list[Problem] = []
        self.notes = Notes()
        """What the user's settings do to the boot, for the judge."""

    def fold(self, values: Iterable[Any], path: KeyPath = (), unique: Collection[str] = ()) -> Any:
        """A user's own documents as one. Mappings are joined and lists appended.

        Below a key in `unique` an item may stand only once, so those with the same path, name or key are folded too.
        """
        given = [value for value in values if value is not None]
        if len(given) < 2:
            return given[0] if given else None
        groups: dict[str, list[Any]] = {}
        if all(isinstance(value, dict) and not is_deletion(value) for value in given):
            for key, child in (pair for value in given for pair in value.items()):
                groups.setdefault(key, []).append(child)
            return {key: self.fold(group, (*path, key), unique) for key, group in groups.items()}
        if all(isinstance(value, list) for value in given):
            items = [item for value in given for item in value]
            if not any(key in path for key in unique):
                return items
            for item in items:
                groups.setdefault(repr(_identity(item)), []).append(item)
            return [self.fold(group, (*path, index), unique) for index, group in enumerate(groups.values())]
        for later in given[1:]:
            if later != given[0] and scalar_text(later) != scalar_text(given[0]):
                self.refuse(path, f"differs from {_quote(given[0])} in an earlier document of yours; keep one", later)
        return given[0]

    def merge(self, ours: Any, theirs: Any, path: KeyPath = ()) -> Any:
        """Our settings and theirs as one.

        Mappings are joined. Our list items come first, and items with the same path, name or key are merged.
        """
        if theirs is None:
            return ours
        if isinstance(ours, dict) and isinstance(theirs, dict):
            return theirs | {key: self.merge(value, theirs.get(key), (*path, key)) for key, value in ours.items()}
        if isinstance(ours, list) and isinstance(theirs, list):
            return self._merge_lists(ours, theirs, path)
        if isinstance(ours, dict | list):
            shape = "mapping" if isinstance(ours, dict) else "list"
            self.refuse(path, f"cannot be merged with {_quote(ours)}; write a {shape}", theirs)
        elif scalar_text(ours) != scalar_text(theirs):
            self.conflict(path, ours, theirs)
        return ours

    def _merge_lists(self, ours: list[Any], theirs: list[Any], path: KeyPath) -> list[Any]:
        merged, identities = list(ours), [_identity(item) for item in ours]
        for index, item in enumerate(theirs):
            # A count of huge pages belongs to the size before it, even if we ask for as many of another size.
            after_their_size = len(merged) > len(ours) and str(merged[-1]).startswith("hugepagesz=")
            if _identity(item) in identities and not (after_their_size and str(item).startswith("hugepages=")):
                place = identities.index(_identity(item))
                merged[place] = self.merge(merged[place], item, (*path, index))
            else:
                merged.append(item)
        return merged

    def conflict(self, path: KeyPath, ours: object, theirs: object) -> None:
        self.refuse(path, f"conflicts with {_quote(ours)}, which the pool needs; remove it, or change the pool", theirs)

    def refuse(self, path: KeyPath, message: str, given: object = None) -> None:
        if (problem := Problem(path, message, given)) not in self.problems[-100:]:
            self.problems.append(problem)

    def warn(self, path: KeyPath, message: str, given: object = None) -> None:
        self.warnings.append(Problem(path, message, given))

    def mapping_at(self, data: Any, *path: str) -> dict[str, Any]:
        found: dict[str, Any] = self._at(data, path, {}, "a mapping")
        return found

    def list_at(self, data: Any, *path: str) -> list[Any]:
        found: list[Any] = self._at(data, path, [], "a list")
        return found

    def _at(self, data: Any, path: tuple[str, ...], empty: Any, shape: str) -> Any:
        found = value_at(data, *path)
        if found is not None and not isinstance(found, type(empty)):
            self.refuse(path, f"has the wrong type; write {shape}", found)
        return found if isinstance(found, type(empty)) else empty


def respell_kind(document: dict[str, Any], kinds: Iterable[str]) -> None:
    """Corrects the letter case of a document's kind, which would else miss its checks and be refused on the node."""
    for kind in kinds:
        if str(document.get("kind")).lower() == kind.lower():
            document["kind"] = kind


def is_deletion(value: object) -> bool:
    """Whether this is Talos's `$patch: delete`, which removes what stands at its place."""
    return isinstance(value, dict) and value.get("$patch") == "delete"


def _identity(item: object) -> object:
    if isinstance(item, dict):
        return next(((key, item[key]) for key in _IDENTIFYING_KEYS if key in item), item)
    return item


def _quote(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_QUOTED_VALUE else f"{text[:_LONGEST_QUOTED_VALUE]}…"
