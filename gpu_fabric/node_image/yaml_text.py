"""YAML that means the same after a merge, whichever dialect reads it.

cloud-init reads YAML 1.1 and Talos 1.2, so `on`, `0o644` and `1.10` are written back just as they were typed, and
text that looks like them is quoted.
"""

import contextlib
import re
from collections.abc import Mapping
from typing import Any, NoReturn

import yaml

from gpu_fabric.spec.files import MAX_DEPTH, MAX_VALUES, compose_yaml
from gpu_fabric.spec.problems import KeyPath, Problem, SpecError

MAX_CHARACTERS = 1024 * 1024  # counted with aliases expanded

_TAG = "tag:yaml.org,2002:"
_SCALAR_TAGS = [f"{_TAG}{name}" for name in ("str", "bool", "int", "float", "null", "timestamp", "binary", "value")]
_AMBIGUOUS = re.compile(r"(?i)y|n|[-+]?([0-9._]+(e[-+]?[0-9]+)?|0[box][0-9a-f_]+)")


class Verbatim(str):
    """An unquoted scalar whose type is for its reader to decide."""

    tag: str


def load(text: str) -> list[dict[str, Any]]:
    """The mappings in a stream of documents. Raises `SpecError`."""
    reader = _Reader()
    documents = [reader.value(node, ()) for node in compose_yaml(text)]
    for document in documents:
        if document is not None and not isinstance(document, dict):
            _refuse((), "it is not a YAML mapping; write `key: value` lines, or for cloud-init start a script with #!")
    return [document for document in documents if document]


def dump(*documents: object) -> str:
    """Sorted and pure ASCII: cloud-init garbles other characters in a MIME part."""
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=True, width=1 << 30)


def to_data(value: Any, *, yaml_1_2: bool = False) -> Any:
    """Plain data, as the dialect reads it."""
    if isinstance(value, dict):
        return {str(key): to_data(value[key], yaml_1_2=yaml_1_2) for key in sorted(value)}
    if isinstance(value, list):
        return [to_data(item, yaml_1_2=yaml_1_2) for item in value]
    if not isinstance(value, Verbatim):
        return value
    kind = value.tag.removeprefix(_TAG)
    if yaml_1_2 and re.fullmatch("0o[0-7]+", value):
        return int(value, 8)
    if yaml_1_2 and (":" in value or (kind == "bool" and value.lower() not in ("true", "false"))):
        return str(value)
    if kind in ("bool", "int", "float") and not re.search("(?i)inf|nan", value):
        with contextlib.suppress(ValueError, KeyError, IndexError):
            return yaml.constructor.SafeConstructor().construct_object(yaml.ScalarNode(value.tag, str(value)))
    return str(value)


def from_python(value: object, path: KeyPath = ()) -> Any:
    """A copy made of plain types. As elsewhere in a declaration, None means unset."""
    if len(path) > MAX_DEPTH:
        _refuse((), f"it is nested more than {MAX_DEPTH} deep or refers to itself; flatten it")
    if isinstance(value, Mapping):
        return {str(k): from_python(v, (*path, str(k))) for k, v in value.items() if v is not None}
    if isinstance(value, list | tuple):
        return [from_python(item, (*path, index)) for index, item in enumerate(value) if item is not None]
    if type(value) not in (str, bool, int, float):
        _refuse(path, f"is a {type(value).__name__}; give plain data (for a Pulumi Output, render in its apply)")
    return value


class _Reader:
    def __init__(self) -> None:
        self._values = 0
        self._characters = 0

    def value(self, node: yaml.Node, path: KeyPath) -> Any:
        self._values += 1
        self._characters += len(node.value)
        if self._values > MAX_VALUES or self._characters > MAX_CHARACTERS or len(path) > MAX_DEPTH:
            _refuse((), f"it expands to over {MAX_VALUES} values or 1 MiB, or refers to itself; use fewer aliases")
        if node.tag == f"{_TAG}map" and isinstance(node, yaml.MappingNode):
            return self._mapping(node, path)
        if node.tag == f"{_TAG}seq" and isinstance(node, yaml.SequenceNode):
            return [self.value(item, (*path, index)) for index, item in enumerate(node.value)]
        if node.tag not in _SCALAR_TAGS or not isinstance(node, yaml.ScalarNode):
            _refuse(path, f"has the YAML tag {node.tag} at line {node.start_mark.line + 1}; write the value itself")
        if node.tag == f"{_TAG}null":
            return None
        if node.tag == f"{_TAG}bool" and node.value in ("true", "false"):
            return node.value == "true"
        if node.tag == f"{_TAG}int" and re.fullmatch("0|-?[1-9][0-9]{0,18}", node.value):
            return int(node.value)
        return _text(node)

    def _mapping(self, node: yaml.MappingNode, path: KeyPath) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                _refuse(path, f"the key at line {line} is a list or mapping; write it as text")
            if key.value in own:
                _refuse((*path, key.value), f"is repeated at line {line}; keep one of them")
            read = self.value(value, (*path, key.value))
            if key.tag != f"{_TAG}merge":
                own[_text(key)] = read
                continue
            for part in read if isinstance(read, list) else [read]:
                if not isinstance(part, dict):
                    _refuse(path, f"`<<` at line {line} merges something that is not a mapping; remove it")
                inherited = part | inherited
        return inherited | own


def _text(node: yaml.ScalarNode) -> str:
    if node.tag == f"{_TAG}str" and (node.style or not _AMBIGUOUS.fullmatch(node.value)):
        return str(node.value)
    verbatim = Verbatim(node.value)
    verbatim.tag = node.tag
    return verbatim


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        style = "|" if "\n" in text else "'" if _AMBIGUOUS.fullmatch(text) else None
        return self.represent_scalar(f"{_TAG}str", text, style)

    def represent_verbatim(self, text: Verbatim) -> yaml.ScalarNode:
        return self.represent_scalar(text.tag, str(text))


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(Verbatim, _Dumper.represent_verbatim)


def _refuse(path: KeyPath, message: str) -> NoReturn:
    raise SpecError([Problem(path, message)]) from None
