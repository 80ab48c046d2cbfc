"""Puts the uv of uv.lock at the given path, with nothing but the standard library."""

import hashlib
import io
import platform
import subprocess
import sys
import tempfile
import urllib.request
import zipfile
from pathlib import Path

if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit(
        f"gpu-fabric needs Python 3.11 or newer, and this is {platform.python_version()}: run make PYTHON=python3.11"
    )

import tomllib


def _through_pip(version: str, target: Path) -> bool:
    """pip knows the user's mirror, proxy and certificates."""
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "pip", "download", "--no-deps", "--dest", scratch, f"uv=={version}"]
        if subprocess.run(command, capture_output=True, check=False).returncode:
            return False
        _unpack(next(Path(scratch).glob("*.whl")).read_bytes(), target)
    return True


def _from_lock(wheels: list[dict[str, str]], target: Path) -> None:
    system = "macosx" if sys.platform == "darwin" else "manylinux"
    wheel = next(w for w in wheels if system in w["url"] and platform.machine() in w["url"])
    with urllib.request.urlopen(wheel["url"], timeout=120) as response:
        data = response.read()
    if f"sha256:{hashlib.sha256(data).hexdigest()}" != wheel["hash"]:
        sys.exit("the download of uv does not match uv.lock; try again")
    _unpack(data, target)


def _unpack(wheel: bytes, target: Path) -> None:
    with zipfile.ZipFile(io.BytesIO(wheel)) as archive:
        name = next(name for name in archive.namelist() if name.endswith("/scripts/uv"))
        draft = target.with_suffix(".part")
        draft.write_bytes(archive.read(name))
    draft.chmod(0o755)
    draft.replace(target)


def main(target: Path) -> None:
    lock = tomllib.loads((Path(__file__).parent.parent / "uv.lock").read_text())
    uv = next(package for package in lock["package"] if package["name"] == "uv")
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        if not _through_pip(uv["version"], target):
            _from_lock(uv["wheels"], target)
    except (OSError, StopIteration) as error:
        sys.exit(f"could not download uv ({error!r}); install it, and run make UV=$(command -v uv)")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
