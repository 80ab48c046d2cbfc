"""A file's bytes as text."""

import json

from gpu_fabric.problems import Problem, SpecError


def decode_text(raw: bytes) -> str:
    """The text of UTF-8, UTF-16 or UTF-32 bytes, with or without a byte order mark. Raises `SpecError`."""
    try:
        return raw.decode(json.detect_encoding(raw)).lstrip("\ufeff").rstrip("\x1a")
    except UnicodeDecodeError as error:
        line = raw[: error.start].count(b"\n") + 1
        raise SpecError([Problem((), f"line {line} is not UTF-8 or UTF-16 text; save the file as UTF-8")]) from None
