"""Settings as mappings, lists and scalars, whichever format they are written in."""

import contextlib
import re
from collections.abc import Mapping
from typing import Any

import yaml

from gpu_fabric.formats.yaml_nodes import MAX_DEPTH, TAG, refuse
from gpu_fabric.problems import KeyPath

TOO_LARGE = "holds a whole number of more than 64 bits; put it in quotes"

_LONGEST_NUMBER = 100  # characters; Python will not print an integer of thousands of digits


class Verbatim(str):
    """An unquoted scalar whose type is for its reader to decide."""

    tag: str


def to_data(value: Any, *, yaml_1_2: bool = False) -> Any:
    """Plain data, as the dialect reads it."""
    if isinstance(value, dict):
        return {str(key): to_data(value[key], yaml_1_2=yaml_1_2) for key in sorted(value)}
    if isinstance(value, list):
        return [to_data(item, yaml_1_2=yaml_1_2) for item in value]
    if not isinstance(value, Verbatim):
        return value
    if len(value) > _LONGEST_NUMBER:
        return str(value)
    kind = value.tag.removeprefix(TAG)
    if yaml_1_2 and re.fullmatch("0o[0-7]+", value):
        return int(value, 8)
    if yaml_1_2 and (":" in value or (kind == "bool" and value.lower() not in ("true", "false"))):
        return str(value)
    if kind in ("bool", "int", "float") and not re.search("(?i)inf|nan", value):
        with contextlib.suppress(ValueError, KeyError, IndexError):
            return yaml.constructor.SafeConstructor().construct_object(yaml.ScalarNode(value.tag, str(value)))
    return str(value)


def from_python(value: object, path: KeyPath = (), *, toml: bool = False) -> Any:
    """A copy made of plain types. A key that is None is unset; in a list, None keeps its place."""
    if len(path) > MAX_DEPTH:
        refuse((), f"it is nested more than {MAX_DEPTH} deep or refers to itself; flatten it")
    if isinstance(value, Mapping):
        given = {str(_printable(key, path)): item for key, item in value.items() if item is not None}
        return {key: from_python(item, (*path, key), toml=toml) for key, item in given.items()}
    if isinstance(value, list | tuple):
        return [from_python(item, (*path, index), toml=toml) for index, item in enumerate(value)]
    if value is None and toml:
        refuse(path, "is None, which TOML cannot hold; remove it from the list, or give it a value")
    if value is not None and type(value) not in (str, bool, int, float):
        refuse(path, f"is a {type(value).__name__}; give plain data (for a Pulumi Output, render in its apply)")
    return _printable(value, path)


def _printable(value: object, path: KeyPath) -> object:
    if isinstance(value, int) and value.bit_length() > 64:
        refuse(path, TOO_LARGE)
    return value


def value_at(data: Any, *path: str) -> Any:
    for key in path:
        data = data.get(key) if isinstance(data, dict) else None
    return data


def items_at(data: Any, *path: str) -> list[Any]:
    """The list at `path`, or none if something else stands there."""
    found = value_at(data, *path)
    return found if isinstance(found, list) else []


def pairs_at(data: Any, *path: str) -> list[tuple[str, Any]]:
    """The keys and values of the mapping at `path`, or none if something else stands there."""
    found = value_at(data, *path)
    return list(found.items()) if isinstance(found, dict) else []


def merge_patched(data: Any, patch: Any) -> Any:
    """`data` after a JSON merge patch, in which None removes a key."""
    if not isinstance(patch, dict):
        return patch
    merged = dict(data) if isinstance(data, dict) else {}
    for key, value in patch.items():
        merged[key] = merge_patched(merged.get(key), value)
    return {key: value for key, value in merged.items() if patch.get(key, True) is not None}


def scalar_text(value: object) -> str:
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def without_empty(data: dict[str, Any], empty: tuple[object, ...] = (None, {}, [])) -> dict[str, Any]:
    """`data` without the values that count as `empty`, at any depth."""
    pruned = {key: without_empty(value, empty) if isinstance(value, dict) else value for key, value in data.items()}
    return {key: value for key, value in pruned.items() if value not in empty}
