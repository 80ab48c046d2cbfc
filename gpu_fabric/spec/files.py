"""Reading a cluster file or a Pulumi stack file, as people really save them."""

import difflib
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gpu_fabric.formats.encoding import decode_text
from gpu_fabric.formats.yaml_nodes import MAX_DEPTH, MAX_VALUES, Walker
from gpu_fabric.problems import Problem, SpecError
from gpu_fabric.spec.base.model import fold
from gpu_fabric.spec.cluster import ClusterSpec

__all__ = ["MAX_BYTES", "MAX_DEPTH", "MAX_VALUES", "decode_text", "load_cluster", "stack_keys"]

MAX_BYTES = 256 * 1024

_PROJECT = "gpu-fabric"
STACK_KEYS = {"config", "encryptionsalt", "encryptedkey", "secretsprovider", "environment"}
_PULUMIS_OWN = ("pulumi", "kubernetes")  # the provider has a `namespace`, as we do
_SECRET_PLACEHOLDER = "secret"
_EMPTY = "the file is empty; it needs at least `image: <the gpu-fabric image>`, and usually a list `pools`"
_JSON_ESCAPE = re.compile(r"(\\ud[89ab]..\\ud[c-f]..)|\\.", re.IGNORECASE)


class _UnreadableError(SpecError):
    def __init__(self, message: str) -> None:
        super().__init__([Problem((), message)])


def load_cluster(path: Path | str) -> ClusterSpec:
    """Read and validate a cluster file or a stack file. Raises `SpecError`."""
    try:
        data = _cluster_arguments(_read(Path(path)))
    except SpecError as error:
        raise SpecError(error.problems, str(path)) from None
    return ClusterSpec.parse(data, str(path))


def has_secrets(path: Path, key: str | None = None) -> bool:
    """Whether `load_cluster` put a placeholder for a secret of this file: anywhere, or under one key at any depth."""

    def holds(value: Any, name: str) -> bool:
        if isinstance(value, dict):
            return any(holds(each, inner) for inner, each in value.items())
        if isinstance(value, list):
            return any(holds(each, name) for each in value)
        return value is ... and (key is None or fold(name) == fold(key))

    return holds(_cluster_arguments(_read(path), secret=...), "")


def _read(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise _UnreadableError(f"cannot be read ({error.strerror}); give the path of a YAML or JSON file") from None
    if len(raw) > MAX_BYTES:
        raise _UnreadableError(f"the file is larger than {MAX_BYTES // 1024} KiB; move pools to stacks of their own")
    return _from_yaml(_json_as_yaml(decode_text(raw)))


def _json_as_yaml(text: str) -> str:
    """The text, with JSON rewritten so that YAML reads it.

    JSON may be indented with tabs, and may escape a character as two surrogates. YAML allows neither.
    """
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return text
    return _JSON_ESCAPE.sub(lambda found: json.loads(f'"{found[1]}"') if found[1] else found[0], text).replace(
        "\t", " "
    )


def _from_yaml(text: str) -> Any:
    documents = Walker().documents(text)
    if len(documents) > 1:
        raise _UnreadableError(f"the file holds {len(documents)} YAML documents; keep one, and remove the `---` lines")
    return documents[0] if documents else None


def _cluster_arguments(document: Any, secret: object = _SECRET_PLACEHOLDER) -> Any:
    if document is None or document == {}:
        raise _UnreadableError(_EMPTY)
    if not isinstance(document, dict):
        raise _UnreadableError("the file does not hold a mapping; start it with `image: <the gpu-fabric image>`")
    by_folded_key = {fold(key): value for key, value in document.items()}
    if STACK_KEYS.isdisjoint(by_folded_key):
        return document
    if strays := [key for key in document if fold(key) not in STACK_KEYS]:
        raise SpecError(Problem((key,), "is outside `config`, where Pulumi ignores it; indent it") for key in strays)
    config = by_folded_key.get("config")
    if by_folded_key.get("environment"):
        _check_not_left_to_environment(config)
    if not isinstance(config, dict):
        raise _UnreadableError(f"the stack file has no settings; add `{_PROJECT}:image` under `config`")
    return {name: _without_secrets(config[key], secret) for name, key in stack_keys(config, _PROJECT).items()}


def _check_not_left_to_environment(config: Any) -> None:
    """Refuses a stack file that imports a Pulumi environment and lacks a required key, which is then likely there."""
    given = {fold(key) for key in config} if isinstance(config, dict) else set()
    lacking = [name for name in ("image", "pools") if given.isdisjoint({fold(name), fold(f"{_PROJECT}:{name}")})]
    if lacking:
        keys = " and ".join(f"{_PROJECT}:{name}" for name in lacking)
        cause = f"may hold {keys}, which `config` lacks, but only Pulumi can open an environment"
        fix = "copy the values that `pulumi config` shows into a cluster file, and give that"
        raise SpecError([Problem(("environment",), f"{cause}; {fix}")])


def stack_keys(keys: Iterable[str], project: str) -> dict[str, str]:
    """The key of a stack's configuration that holds each argument. Raises `SpecError`.

    A mistyped key would otherwise read as "no pools", and delete them all.
    """
    found: dict[str, str] = {}
    problems = []
    for key in keys:
        prefix, _, name = key.rpartition(":")
        if name in found and fold(prefix) in ("", fold(project)):
            problems.append(Problem(("config", key), f"repeats the key {found[name]}; keep one of them"))
        elif fold(prefix) in ("", fold(project)):
            found[name] = key
        elif _is_slip(prefix, name, project):
            problems.append(Problem(("config", key), f"belongs to another project; did you mean {project}:{name}?"))
    if not problems and not difflib.get_close_matches("pools", [fold(name) for name in found]):
        problems.append(Problem(("config", f"{project}:pools"), "is required; list the pools, or write [] for none"))
    if problems:
        raise SpecError(problems)
    return found


def _is_slip(prefix: str, name: str, project: str) -> bool:
    """Whether a key is one of our arguments under a mistyped project name. A provider's own keys are not."""

    def near(given: str, known: Iterable[str]) -> bool:
        return bool(difflib.get_close_matches(fold(given)[:64], [fold(each) for each in known], cutoff=0.8))

    return prefix not in _PULUMIS_OWN and near(prefix, [project]) and near(name, ClusterSpec.model_fields)


def _without_secrets(value: Any, secret: object) -> Any:
    """`value` with a placeholder for each secret, which only Pulumi can decrypt."""
    if isinstance(value, dict):
        return secret if value.keys() == {"secure"} else {k: _without_secrets(v, secret) for k, v in value.items()}
    return [_without_secrets(item, secret) for item in value] if isinstance(value, list) else value
