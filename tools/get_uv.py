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


def _through_pip(version: str) -> bytes | None:
    """pip knows the user's mirror, proxy and certificates."""
    with tempfile.TemporaryDirectory() as scratch:
        flags = ["--no-deps", "--only-binary=:all:", "--dest", scratch]
        command = [sys.executable, "-m", "pip", "download", *flags, f"uv=={version}"]
        if subprocess.run(command, capture_output=True, check=False).returncode:
            return None
        return next(Path(scratch).glob("*.whl")).read_bytes()


def _from_lock(wheels: list[dict[str, str]]) -> bytes:
    system = "macosx" if sys.platform == "darwin" else "manylinux"
    wheel = next(w for w in wheels if system in w["url"] and platform.machine() in w["url"])
    with urllib.request.urlopen(wheel["url"], timeout=120) as response:
        return bytes(response.read())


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
        wheel = _through_pip(uv["version"]) or _from_lock(uv["wheels"])
        if f"sha256:{hashlib.sha256(wheel).hexdigest()}" not in {locked["hash"] for locked in uv["wheels"]}:
            sys.exit("the download of uv does not match uv.lock; try again, or check your package mirror")
        _unpack(wheel, target)
    except (OSError, StopIteration) as error:
        sys.exit(f"could not download uv ({error!r}); install it, and run make UV=$(command -v uv)")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
