"""Files on the host: found without leaving its root, and written whole or not at all."""

import json
import os
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from gpu_fabric.fabric.errors import FabricError
from gpu_fabric.store import replace_file

_MOST_LINKS = 40
_MOST_BYTES = 1 << 20
_T = TypeVar("_T")


def resolve(root: Path, path: str) -> Path:
    """`path` as a program chrooted in `root` would find it: an absolute link stays below `root`."""
    current, pending, links = root, list(PurePosixPath(path).parts), 0
    while pending:
        part = pending.pop(0)
        if part.startswith("/"):
            current = root
        elif part == "..":
            current = root if current == root else current.parent
        elif links < _MOST_LINKS and os.path.islink(current / part):
            pending[:0] = (current / part).readlink().parts
            links += 1
        else:
            current /= part
    return current


def stamp(path: Path) -> tuple[int, int, int] | None:
    """Changes whenever the file does. None if it is missing."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size


def read(path: Path) -> str | None:
    """A file's text, or None if it is missing. `write` gives the same bytes back, whatever their encoding."""
    try:
        with open(path, "rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise FabricError(f"Cannot read {path}: {error.strerror}. Run as root.", "FileUnreadable") from None
    if len(data) > _MOST_BYTES:
        raise FabricError(f"{path} is over 1 MiB, so it is not what it should be. Replace it.", "FileUnreadable")
    return data.decode(errors="surrogateescape")


def write(path: Path, text: str) -> None:
    """Replace a file atomically and durably, keeping its permissions."""
    try:
        replace_file(path, text.encode(errors="surrogateescape"))
    except OSError as error:
        raise unwritable(path, error) from None


def remove(path: Path) -> None:
    try:
        path.unlink(missing_ok=True)
    except OSError as error:
        raise unwritable(path, error) from None


def unwritable(path: Path, error: OSError) -> FabricError:
    fix = "Run as root" if isinstance(error, PermissionError) else "Make room there, or make it writable"
    return FabricError(f"Cannot write {path}: {error.strerror}. {fix}.", "FileUnwritable")


def save_record(path: Path, version: int, fields: dict[str, Any]) -> None:
    """Write a versioned JSON file, unless it says the same already."""
    text = json.dumps({"version": version, **fields}, indent=1) + "\n"
    if read(path) != text:
        write(path, text)


def load_record(path: Path, version: int, build: Callable[[dict[str, Any]], _T]) -> _T | None:
    """What `save_record` wrote, or None if it is missing. A damaged one raises with the reason RecordCorrupt."""
    text = read(path)
    if text is None:
        return None
    try:
        document = json.loads(text.removeprefix("\ufeff"))
        if (found := int(document["version"])) != version:
            message = f"{path} has format version {found}, and this gpu-fabric reads version {version}."
            raise FabricError(f"{message} Use the release that wrote it.", "RecordTooNew")
        return build(document)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise FabricError(f"{path} is corrupt. Put back a good copy, or delete it.", "RecordCorrupt") from None
