"""A containerd that knows CDI, which DRA needs. Debian 12's does not, so Debian 13's is unpacked in the lab's cache."""

import subprocess
import tempfile
from pathlib import Path

from gpu_fabric.lab import programs

_SUITE = "trixie"
_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def folder():
    """Where containerd, its shim and ctr are. The first call downloads them."""
    prefix = programs.cache_dir() / f"containerd-{_SUITE}"
    with programs.cache_lock("containerd"):
        if not prefix.exists():
            with tempfile.TemporaryDirectory(dir=prefix.parent) as scratch:
                _unpack(Path(scratch)).rename(prefix)
    return prefix / "usr/bin"


def _unpack(scratch):
    """With lists of its own, so that this machine's apt never hears of another release."""

    def run(*command):
        done = subprocess.run(command, cwd=scratch, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        return done.stdout

    mirrors = run("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian").split()
    assert mirrors, "apt knows no Debian mirror; run `apt-get update` on Debian"
    (scratch / "sources.list").write_text(f"deb [signed-by={_KEYRING}] {mirrors[0]} {_SUITE} main\n")
    (scratch / "lists/partial").mkdir(parents=True)
    settings = {
        "Dir::Etc::SourceList": scratch / "sources.list",
        "Dir::Etc::SourceParts": "-",
        "Dir::State::Lists": scratch / "lists",
        "Dir::Cache": scratch,
    }
    apt = ["apt-get", *(f"--option={key}={value}" for key, value in settings.items())]
    run(*apt, "--error-on=any", "update")
    run(*apt, "download", "containerd")
    run("dpkg", "--extract", *scratch.glob("containerd_*.deb"), "unpacked")
    return scratch / "unpacked"
