"""Reading a cluster file or a Pulumi stack file, as people really save them."""

import codecs
import difflib
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from gpu_fabric.spec.cluster import ClusterSpec
from gpu_fabric.spec.model import fold
from gpu_fabric.spec.problems import KeyPath, Problem, SpecError

MAX_BYTES = 256 * 1024
MAX_VALUES = 50_000  # counted with aliases expanded
MAX_DEPTH = 32

_PROJECT = "gpu-fabric"
_STACK_KEYS = {"config", "encryptionsalt", "encryptedkey", "secretsprovider", "environment"}
_SECRET_STAND_IN = "secret"
_EMPTY = "the file is empty; it needs at least `image: <the gpu-fabric image>`, and usually a list `pools`"
_HINTS = (
    ("```", "remove the lines of backticks around it"),
    ("\n\t", "indent with spaces, not tabs"),
    ("\xa0", "replace its no-break spaces with plain ones"),
)
_JSON_ESCAPE = re.compile(r"(\\ud[89ab]..\\ud[c-f]..)|\\.", re.IGNORECASE)
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class _UnreadableError(SpecError):
    def __init__(self, message: str, path: KeyPath = ()) -> None:
        super().__init__([Problem(path, message)])


def load_cluster(path: Path | str) -> ClusterSpec:
    """Read and validate a cluster file or a stack file. Raises `SpecError`."""
    try:
        data = _cluster_arguments(_read(Path(path)))
    except SpecError as error:
        raise SpecError(error.problems, str(path)) from None
    return ClusterSpec.parse(data, str(path))


def _read(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise _UnreadableError(f"cannot be read ({error.strerror}); give the path of a YAML or JSON file") from None
    if len(raw) > MAX_BYTES:
        raise _UnreadableError(f"the file is larger than {MAX_BYTES // 1024} KiB; move pools to stacks of their own")
    return _from_yaml(_json_as_yaml(decode_text(raw)))


def decode_text(raw: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte order mark. Raises `SpecError`."""
    if raw.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif b"\0" in raw[:2]:
        encoding = "utf-16-be" if raw[0] == 0 else "utf-16-le"
    else:
        encoding = "utf-8-sig"
    try:
        return raw.decode(encoding).lstrip("\ufeff").rstrip("\x1a")
    except UnicodeDecodeError as error:
        line = raw[: error.start].count(b"\n") + 1
        raise _UnreadableError(f"line {line} is not UTF-8 or UTF-16 text; save the file as UTF-8") from None


def _json_as_yaml(text: str) -> str:
    """JSON may be indented with tabs, and may escape a character as two surrogates. YAML allows neither."""
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return text
    return _JSON_ESCAPE.sub(lambda found: json.loads(f'"{found[1]}"') if found[1] else found[0], text).replace(
        "\t", " "
    )


def compose_yaml(text: str) -> list[yaml.Node]:
    """Each document's nodes, with no scalar interpreted yet. Raises `SpecError`."""
    try:
        # libyaml composes by recursion in C, so depth is checked on the event stream first.
        depth = 0
        for event in yaml.parse(text, Loader=_Loader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise _UnreadableError(f"the file is nested more than {MAX_DEPTH} deep; check its brackets")
        return list(yaml.compose_all(text, Loader=_Loader))
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        where = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        hint = next((hint for cause, hint in _HINTS if cause in text), "check the indentation and quotes there")
        raise _UnreadableError(f"not valid YAML or JSON{where} ({error.problem}); {hint}") from None
    except yaml.YAMLError:
        raise _UnreadableError("the file holds control characters; save it as plain text") from None


def _from_yaml(text: str) -> Any:
    documents = [_Expander().value(node, ()) for node in compose_yaml(text)]
    documents = [document for document in documents if document is not None]
    if len(documents) > 1:
        raise _UnreadableError(f"the file holds {len(documents)} YAML documents; keep one, and remove the `---` lines")
    return documents[0] if documents else None


class _Expander:
    """Keeps every scalar as the text that was typed: YAML would read 10:00.0 and 1.10 as numbers."""

    def __init__(self) -> None:
        self._values = 0

    def value(self, node: yaml.Node, path: KeyPath) -> Any:
        self._values += 1
        if self._values > MAX_VALUES or len(path) > MAX_DEPTH:
            raise _UnreadableError(
                f"the file expands to over {MAX_VALUES} values or refers to itself; use fewer aliases"
            )
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path)
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item, (*path, index)) for index, item in enumerate(node.value)]
        return None if node.tag == "tag:yaml.org,2002:null" else node.value

    def _mapping(self, node: yaml.MappingNode, path: KeyPath) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise _UnreadableError(f"the key at line {line} is a list or mapping; write it as text", path)
            if key.value in own:
                raise _UnreadableError(f"is repeated at line {line}; keep one of them", (*path, key.value))
            expanded = self.value(value, (*path, key.value))
            if key.tag != "tag:yaml.org,2002:merge":
                own[key.value] = expanded
                continue
            for part in expanded if isinstance(expanded, list) else [expanded]:
                if not isinstance(part, dict):
                    raise _UnreadableError(f"`<<` at line {line} merges something that is not a mapping", path)
                merged = part | merged
        return merged | own


def _cluster_arguments(document: Any) -> Any:
    if document is None or document == {}:
        raise _UnreadableError(_EMPTY)
    if not isinstance(document, dict):
        raise _UnreadableError("the file does not hold a mapping; start it with `image: <the gpu-fabric image>`")
    by_folded_key = {fold(key): value for key, value in document.items()}
    if _STACK_KEYS.isdisjoint(by_folded_key):
        return document
    if strays := [key for key in document if fold(key) not in _STACK_KEYS]:
        raise SpecError(Problem((key,), "is outside `config`, where Pulumi ignores it; indent it") for key in strays)
    config = by_folded_key.get("config")
    if not isinstance(config, dict):
        raise _UnreadableError(f"the stack file has no settings; add `{_PROJECT}:image` under `config`")
    return {name: _without_secrets(config[key]) for name, key in stack_keys(config, _PROJECT).items()}


def stack_keys(keys: Iterable[str], project: str) -> dict[str, str]:
    """Of a stack's configuration, the key that holds each argument. Raises `SpecError`.

    A slip here would otherwise read as "no pools", and delete them all.
    """
    found: dict[str, str] = {}
    problems = []
    for key in keys:
        prefix, _, name = key.rpartition(":")
        if name in found and fold(prefix) in ("", fold(project)):
            problems.append(Problem(("config", key), f"repeats the key {found[name]}; keep one of them"))
        elif fold(prefix) in ("", fold(project)):
            found[name] = key
        elif difflib.get_close_matches(fold(prefix)[:64], [fold(project)], cutoff=0.8):
            problems.append(Problem(("config", key), f"belongs to another project; did you mean {project}:{name}?"))
    if not problems and not difflib.get_close_matches("pools", [fold(name) for name in found]):
        problems.append(Problem(("config", f"{project}:pools"), "is required; list the pools, or write [] for none"))
    if problems:
        raise SpecError(problems)
    return found


def _without_secrets(value: Any) -> Any:
    """Only Pulumi can decrypt a stack's secrets."""
    if isinstance(value, dict):
        return _SECRET_STAND_IN if value.keys() == {"secure"} else {k: _without_secrets(v) for k, v in value.items()}
    return [_without_secrets(item) for item in value] if isinstance(value, list) else value
