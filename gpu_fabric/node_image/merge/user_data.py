"""A user's own user data, as people really save it, turned into clean text."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import tomli_w

from gpu_fabric.formats import mime, yaml_text
from gpu_fabric.formats.encoding import decode_text
from gpu_fabric.formats.plain_data import from_python
from gpu_fabric.problems import Problem, SpecError

MAX_BYTES = 256 * 1024

UserData = str | bytes | Mapping[str, Any] | Sequence[Mapping[str, Any]]

_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


def as_text(user_data: UserData | None, os: str) -> str:
    """Text with no byte order mark and LF line ends; empty where there is nothing to merge."""
    if user_data is None:
        return ""
    if not isinstance(user_data, str | bytes):
        user_data = _serialise(user_data, os)
    if len(user_data) > MAX_BYTES:
        _refuse(f"it is larger than {MAX_BYTES // 1024} KiB; have the node download large files instead")
    text = _decode(user_data) if isinstance(user_data, bytes) else user_data
    text = re.sub(r"(?<!\r)\r++\n" if "\n" in text else r"\r", "\n", text.lstrip("\ufeff").rstrip("\x1a"))
    if found := _NOT_TEXT.search(text):
        line = text.count("\n", 0, found.start()) + 1
        _refuse(f"line {line} holds {found[0]!a}, which is not text; save it as plain UTF-8")
    if text.lstrip().startswith("```"):
        _refuse("it starts with a Markdown fence; remove the ``` lines")
    return re.sub(r"\A\s*\n", "", text) if text.strip() else ""


def _serialise(data: object, os: str) -> str:
    documents = data if isinstance(data, list | tuple) else [data]
    if not all(isinstance(document, Mapping) for document in documents):
        _refuse(f"it is a {type(data).__name__}; give text, bytes or a dict (for a Pulumi Output, render in its apply)")
    plain = [from_python(document, toml=os == "bottlerocket") for document in documents]
    if os != "bottlerocket":
        return (mime.CLOUD_CONFIG_HEADER if plain and os in ("rhel", "ubuntu") else "") + yaml_text.dump(*plain)
    return "".join(tomli_w.dumps(document) for document in plain)


def _decode(raw: bytes) -> str:
    if raw.startswith(b"\x1f\x8b"):
        _refuse("it is compressed with gzip, so nothing can be merged into it; give it unpacked")
    return decode_text(raw)


def _refuse(message: str) -> NoReturn:
    raise SpecError([Problem((), message)])
