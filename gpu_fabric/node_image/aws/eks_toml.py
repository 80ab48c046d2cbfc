"""EKS merges Bottlerocket's user data with a reader that knows only part of TOML."""

import re
from collections.abc import Iterator
from typing import Any

from gpu_fabric.node_image.result import NodeImage
from gpu_fabric.problems import KeyPath, Problem

_BARE_KEY = re.compile(r"[-A-Za-z0-9_]+")


def problems(image: NodeImage) -> Iterator[Problem]:
    if image.os == "bottlerocket":
        for path, cause, given in _awkward_toml(image.data, ()):
            yield Problem(path, f"{cause}, which EKS cannot merge; change it, or pass `ami` to skip that merge", given)


def _awkward_toml(value: Any, path: KeyPath) -> Iterator[tuple[KeyPath, str, object]]:
    if isinstance(value, dict):
        for key, child in value.items():
            if re.search("[\"']", key):
                yield (*path, key), "has a quote in its key", None
            elif isinstance(child, dict) and not _BARE_KEY.fullmatch(key):
                yield (*path, key), "is a table whose name needs quotes", None
            yield from _awkward_toml(child, (*path, key))
    elif isinstance(value, list):
        if len({type(item) for item in value}) > 1:
            yield path, "mixes types in one array", value
        for index, item in enumerate(value):
            yield from _awkward_toml(item, (*path, index))
    elif isinstance(value, str) and '"' in value:
        yield path, "holds a double quote", value
