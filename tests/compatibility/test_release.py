import subprocess

import pytest

from tests.compatibility import release


def git(folder, *arguments):
    command = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.com", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def test_a_clone_with_no_history_fetches_the_release_or_says_how_to(monkeypatch, tmp_path):
    origin, clone = tmp_path / "origin", tmp_path / "clone"
    git(tmp_path, "init", origin)
    for version in ("first", "second"):
        for package in ("gpu_fabric", "components"):
            (origin / package).mkdir(exist_ok=True)
            (origin / package / "version").write_text(version)
        git(origin, "add", ".")
        git(origin, "commit", "--no-gpg-sign", "-m", version)
    monkeypatch.setattr(release, "COMMIT", git(origin, "rev-parse", "HEAD~"))
    git(tmp_path, "clone", "--depth=1", origin.as_uri(), clone)
    git(clone, "remote", "remove", "origin")
    with pytest.raises(LookupError, match="add a remote that has it"):
        release.unpack(tmp_path / "tree", clone)
    git(clone, "remote", "add", "upstream", origin.as_uri())
    assert (release.unpack(tmp_path / "tree", clone) / "gpu_fabric/version").read_text() == "first"
