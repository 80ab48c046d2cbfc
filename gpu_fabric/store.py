"""The files that we keep on a node: versioned JSON, replaced whole or not at all."""

import contextlib
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

Document = dict[str, Any]

_T = TypeVar("_T")


class StoreError(Exception):
    """A file cannot be loaded or saved. The message gives the cause and a fix."""


class UnreadableError(StoreError):
    def __init__(self, path: Path, error: OSError) -> None:
        super().__init__(f"Cannot read {path}: {error.strerror}. Run as root.")


class UnwritableError(StoreError):
    def __init__(self, path: Path, error: OSError) -> None:
        fix = "Run as root" if isinstance(error, PermissionError) else "Make room there, or make it writable"
        super().__init__(f"Cannot write {path}: {error.strerror}. {fix}.")


class CorruptError(StoreError):
    def __init__(self, path: Path, detail: str) -> None:
        super().__init__(f"{path} is corrupt ({detail}). Put back a good copy, or delete it.")
        self.detail = detail


class UnknownVersionError(StoreError):
    def __init__(self, path: Path, found: int, newest: int) -> None:
        super().__init__(
            f"{path} has format version {found}, and this gpu-fabric reads version {newest}. "
            "Use the release that wrote it."
        )


class Format(Generic[_T]):
    """One kind of file: a JSON object with a `version`, and the value that it stands for.

    `parse` and `serialize` know only the newest version. To change the format, append a migration: the first turns a
    document of version 1 into one of version 2, and so on. They and `parse` may index a document unchecked, since a
    ValueError, LookupError, TypeError or AttributeError of theirs means that the file is corrupt.
    """

    def __init__(
        self,
        parse: Callable[[Document], _T],
        serialize: Callable[[_T], Document],
        *,
        migrations: Sequence[Callable[[Document], Document]] = (),
        indent: int | None = None,
        max_mib: int = 4,
    ) -> None:
        self.version = len(migrations) + 1
        self._parse, self._serialize, self._migrations = parse, serialize, migrations
        self._indent, self._max_mib = indent, max_mib

    def load(self, path: Path) -> _T | None:
        """The stored value, or None if the file is missing. An older version is migrated in memory only."""
        content = self._read(path)
        if content is None:
            return None
        if len(content) > self._max_mib << 20:
            raise CorruptError(path, f"it is over {self._max_mib} MiB")
        try:
            document = expect(json.loads(content), dict)
            version = expect(document.pop("version"), int)
            if not 1 <= version <= self.version:
                raise UnknownVersionError(path, version, self.version)
            for migrate in self._migrations[version - 1 :]:
                document = migrate(document)
            return self._parse(document)
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
            raise CorruptError(path, f"{error} is missing" if isinstance(error, KeyError) else str(error)) from None

    def save(self, path: Path, value: _T) -> None:
        """Replace the file atomically and durably, in the newest version."""
        try:
            replace_file(path, self._encode(value))
        except OSError as error:
            raise UnwritableError(path, error) from None

    def save_if_changed(self, path: Path, value: _T) -> None:
        """`save`, unless the file has that content already."""
        if self._read(path) != self._encode(value):
            self.save(path, value)

    def _encode(self, value: _T) -> bytes:
        return (json.dumps({"version": self.version, **self._serialize(value)}, indent=self._indent) + "\n").encode()

    def _read(self, path: Path) -> bytes | None:
        return read_file(path, (self._max_mib << 20) + 1)


def expect(value: object, kind: type[_T]) -> _T:
    """`value`, checked to be of that type. For a format's `parse`."""
    if not isinstance(value, kind):
        raise TypeError(f"expected {kind.__name__}, found {type(value).__name__}")
    return value


def read_file(path: Path, max_bytes: int) -> bytes | None:
    """The start of a file, or None if it is missing. Raises UnreadableError."""
    try:
        with open(path, "rb") as file:
            return file.read(max_bytes)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise UnreadableError(path, error) from None


def replace_file(path: Path, content: bytes) -> None:
    """Replace a file so that readers see the old content or the new, also after a power cut.

    Keeps the file's permissions. Raises OSError, and then leaves no draft behind.
    """
    draft = path.with_name(f".{path.name}.new")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(draft, "wb") as file:
            file.write(content)
            file.flush()
            with contextlib.suppress(FileNotFoundError):
                os.fchmod(file.fileno(), path.stat().st_mode)
            os.fsync(file.fileno())
        os.replace(draft, path)
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise
