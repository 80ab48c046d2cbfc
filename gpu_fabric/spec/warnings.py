"""Warnings as users see them: each once, with the name by which `acceptWarnings` silences it."""

import re
from collections.abc import Collection, Iterable
from dataclasses import replace

from gpu_fabric.problems import KeyPath, Problem, format_path
from gpu_fabric.spec.base.model import fold
from gpu_fabric.text import listing

# A status puts a reason before its message, and for a node the node's name before that.
_REASON = re.compile(r"(?:node [^:]*: )?([A-Z][a-z]\w+)(?::|$)")


def warning_lines(warnings: Iterable[Problem], accepted: Collection[str] = ()) -> list[str]:
    """The warnings of a declaration that are not accepted. Pools that earn the same one share a line."""
    paths: dict[tuple[str, str], dict[KeyPath, Problem]] = {}
    for warning in warnings:
        if not _is_accepted(name := warning.name or _name_of_key(warning.path), accepted):
            paths.setdefault((name, str(replace(warning, path=_within_pool(warning.path)))), {})[warning.path] = warning
    lines = []
    for (name, _), alike in paths.items():
        first, *others = alike.values()
        also = f"; likewise in {listing(format_path(each.path[:2]) for each in others)}" if others else ""
        lines.append(f"{first}{also} [{name}]")
    return lines


def status_line(warning: str, accepted: Collection[str]) -> str | None:
    """A warning from a pool's status, whose name is its reason. None if that is accepted."""
    if not (reason := _REASON.match(warning)):
        return warning
    return None if _is_accepted(reason[1], accepted) else f"{warning} [{_hyphenated(reason[1])}]"


def _is_accepted(name: str, accepted: Collection[str]) -> bool:
    return fold(name) in map(fold, accepted)


def _within_pool(path: KeyPath) -> KeyPath:
    return path[2:] if path[:1] == ("pools",) else path


def _name_of_key(path: KeyPath) -> str:
    return "-".join(_hyphenated(key) for key in _within_pool(path) if isinstance(key, str) and key.isidentifier())


def _hyphenated(word: str) -> str:
    return re.sub("(?<!^)(?=[A-Z])", "-", word).lower()
