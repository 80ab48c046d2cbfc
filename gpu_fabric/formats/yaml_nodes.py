"""From YAML text to mappings and lists, within limits, with `<<` merged and repeated keys refused."""

import re
from typing import Any, NoReturn

import yaml

from gpu_fabric.problems import KeyPath, Problem, SpecError

MAX_VALUES = 50_000  # counted with aliases expanded
MAX_DEPTH = 32
TAG = "tag:yaml.org,2002:"

_HINTS = (
    ("```", "remove the lines of backticks around it"),
    (r"(?m)^[ \t]*//", "remove the // comments, which neither has"),
    ("\n\t", "indent with spaces, not tabs"),
    ("\xa0", "replace its no-break spaces with plain ones"),
)
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class Walker:
    """A reader of YAML text into mappings and lists.

    It keeps every scalar as the text that was typed: YAML would read 10:00.0 and 1.10 as numbers.

    A subclass may read keys and scalars otherwise, and refuse nodes. One instance reads one text.
    """

    def __init__(self) -> None:
        self._values = 0

    def documents(self, text: str) -> list[Any]:
        """The text's documents that are not null. Raises `SpecError`."""
        documents = (self._value(node, ()) for node in _compose(text))
        return [document for document in documents if document is not None]

    def check(self, node: yaml.Node, path: KeyPath) -> None:
        """A hook that sees each node before it is read, and may refuse it."""

    def key(self, node: yaml.ScalarNode) -> str:
        return str(node.value)

    def scalar(self, node: yaml.ScalarNode) -> Any:
        return node.value

    def _value(self, node: yaml.Node, path: KeyPath) -> Any:
        self._values += 1
        if self._values > MAX_VALUES or len(path) > MAX_DEPTH:
            refuse((), f"it expands to over {MAX_VALUES} values or refers to itself; use fewer aliases")
        self.check(node, path)
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path)
        if isinstance(node, yaml.ScalarNode):
            # YAML takes such a key or list item, pasted from a web page, for one piece of text.
            if not node.style and re.match(r"([-\w./]+:|-)\xa0", node.value):
                line = node.start_mark.line + 1
                refuse(path, f"line {line} is read as text; replace its no-break spaces with plain ones, or quote it")
            return None if node.tag == f"{TAG}null" else self.scalar(node)
        return [self._value(item, (*path, index)) for index, item in enumerate(node.value)]

    def _mapping(self, node: yaml.MappingNode, path: KeyPath) -> dict[str, Any]:
        merged: list[dict[str, Any]] = []
        own: dict[str, Any] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                refuse(path, f"the key at line {line} is a list or mapping; write it as text")
            if key.value in own:
                refuse((*path, key.value), f"is repeated at line {line}; keep one of them")
            read = self._value(value, (*path, key.value))
            if key.tag != f"{TAG}merge":
                own[self.key(key)] = read
                continue
            for part in read if isinstance(read, list) else [read]:
                if not isinstance(part, dict):
                    refuse(path, f"`<<` at line {line} merges something that is not a mapping; remove it")
                merged.append(part)
        return {name: item for part in reversed(merged) for name, item in part.items()} | own


def _compose(text: str) -> list[yaml.Node]:
    """Each document's nodes, with no scalar interpreted yet."""
    try:
        # libyaml composes by recursion in C, so depth is checked on the event stream first.
        depth = 0
        for event in yaml.parse(text, Loader=_Loader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                refuse((), f"the file is nested more than {MAX_DEPTH} deep; check its brackets")
        return list(yaml.compose_all(text, Loader=_Loader))
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        where = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        hint = next(
            (hint for cause, hint in _HINTS if re.search(cause, text)), "check the indentation and quotes there"
        )
        refuse((), f"not valid YAML or JSON{where} ({error.problem}); {hint}")
    except yaml.YAMLError:
        refuse((), "the file holds control characters; save it as plain text")


def refuse(path: KeyPath, message: str) -> NoReturn:
    raise SpecError([Problem(path, message)]) from None
