"""Files on the host: found without leaving its root, and written whole or not at all. Failures are FabricErrors."""

import os
from pathlib import Path, PurePosixPath
from typing import TypeVar

from gpu_fabric import store
from gpu_fabric.api.reasons import Reason
from gpu_fabric.fabric.errors import FabricError

_MOST_LINKS = 40
_MOST_BYTES = 1 << 20
_REASON_BY_ERROR = {
    store.UnreadableError: Reason.FILE_UNREADABLE,
    store.UnwritableError: Reason.FILE_UNWRITABLE,
    store.CorruptError: Reason.RECORD_CORRUPT,
    store.UnknownVersionError: Reason.RECORD_TOO_NEW,
}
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
    """A value that changes whenever the file does, or None if it is missing."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size


def read(path: Path) -> str | None:
    """A file's text, or None if it is missing. `write` gives the same bytes back, whatever their encoding."""
    try:
        data = store.read_file(path, _MOST_BYTES + 1)
    except store.StoreError as error:
        raise _translated(error) from None
    if data is not None and len(data) > _MOST_BYTES:
        raise FabricError(f"{path} is over 1 MiB, so it is not what it should be. Replace it.", Reason.FILE_UNREADABLE)
    return None if data is None else data.decode(errors="surrogateescape")


def write(path: Path, text: str) -> None:
    """Replace a file atomically and durably, keeping its permissions."""
    try:
        store.replace_file(path, text.encode(errors="surrogateescape"))
    except OSError as error:
        raise unwritable(path, error) from None


def remove(path: Path) -> None:
    try:
        path.unlink(missing_ok=True)
    except OSError as error:
        raise unwritable(path, error) from None


def load(file_format: store.Format[_T], path: Path) -> _T | None:
    """A versioned file's value, or None if it is missing. A damaged one raises with the reason RecordCorrupt."""
    try:
        return file_format.load(path)
    except store.StoreError as error:
        raise _translated(error) from None


def save(file_format: store.Format[_T], path: Path, value: _T) -> None:
    """Write a versioned file, unless it says the same already."""
    try:
        file_format.save_if_changed(path, value)
    except store.StoreError as error:
        raise _translated(error) from None


def unwritable(path: Path, error: OSError) -> FabricError:
    return _translated(store.UnwritableError(path, error))


def _translated(error: store.StoreError) -> FabricError:
    return FabricError(str(error), _REASON_BY_ERROR[type(error)])
