import errno
import os

import pytest

from gpu_fabric import store

FIRST = store.Format(lambda document: store.expect(document["gpu"], str), lambda gpu: {"gpu": gpu}, max_mib=1)
THIRD = store.Format(
    lambda document: document["devices"],
    lambda devices: {"devices": devices},
    migrations=[lambda first: {"gpus": [first["gpu"]]}, lambda second: {"devices": dict.fromkeys(second["gpus"], 0)}],
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file.json"


def test_what_is_saved_is_loaded(tmp_path):
    path = tmp_path / "new/folder/file.json"
    assert FIRST.load(path) is None
    FIRST.save(path, "a")
    assert (path.read_bytes(), FIRST.load(path)) == (b'{"version": 1, "gpu": "a"}\n', "a")


@pytest.mark.parametrize(
    "text", ['{"version": 1, "gpu": "a"}', '{"version": 2, "gpus": ["a"]}', '{"version": 3, "devices": {"a": 0}}']
)
def test_every_version_is_migrated_and_the_file_changes_only_when_saved(path, text):
    path.write_text(text)
    assert (THIRD.load(path), path.read_text()) == ({"a": 0}, text)
    THIRD.save_if_changed(path, {"a": 0})
    assert path.read_text() == '{"version": 3, "devices": {"a": 0}}\n'


def test_a_later_version_is_refused(path):
    THIRD.save(path, {})
    with pytest.raises(store.UnknownVersionError, match="format version 3, and this gpu-fabric reads version 1"):
        FIRST.load(path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_opens(path, encoding):
    path.write_bytes('{"version": 1,\r\n"gpu": "a"}\r\n'.encode(encoding))
    assert FIRST.load(path) == "a"


@pytest.mark.parametrize(
    ("content", "detail"),
    [
        (b"", "Expecting value"),
        (b"[]", "expected dict, found list"),
        (b"{}", "'version' is missing"),
        (b'{"version": "1"}', "expected int, found str"),
        (b'{"version": 1}', "'gpu' is missing"),
        (b'{"version": 1, "gpu": 2}', "expected str, found int"),
        (b"[" * 100_000, "recursion"),
        (b" " * (2 << 20), "over 1 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_corrupt_file_is_named_with_its_fault(path, content, detail):
    path.write_bytes(content)
    with pytest.raises(store.CorruptError, match=f"{path} is corrupt .*{detail}"):
        FIRST.load(path)


def test_a_file_that_a_migration_cannot_read_is_corrupt(path):
    path.write_text('{"version": 2, "gpu": "a"}')
    with pytest.raises(store.CorruptError, match="'gpus' is missing"):
        THIRD.load(path)


def test_a_file_that_cannot_be_read_is_not_taken_for_a_missing_one(path):
    path.mkdir()
    with pytest.raises(store.UnreadableError, match="Is a directory"):
        FIRST.load(path)


def test_a_full_disk_leaves_the_old_file_and_no_draft(path, monkeypatch):
    def fsync(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    FIRST.save(path, "a")
    monkeypatch.setattr(os, "fsync", fsync)
    FIRST.save_if_changed(path, "a")
    with pytest.raises(store.UnwritableError, match=r"No space left on device\. Make room"):
        FIRST.save_if_changed(path, "b")
    assert (FIRST.load(path), list(path.parent.iterdir())) == ("a", [path])


def test_permissions_are_kept(path):
    FIRST.save(path, "a")
    path.chmod(0o600)
    FIRST.save(path, "b")
    assert path.stat().st_mode & 0o777 == 0o600
