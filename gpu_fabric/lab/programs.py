"""The real programs that the lab runs, installed once for each user from conda-forge."""

import asyncio
import contextlib
import fcntl
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from gpu_fabric.lab.console import LabError, console, say

_KUBERNETES = "1.34.*"
_PACKAGES = {
    "kubernetes": ("etcd", f"kubernetes-server {_KUBERNETES}", f"kubernetes-client {_KUBERNETES}"),
    "kubelet": (f"kubernetes-node {_KUBERNETES}",),
    "pulumi": ("pulumi-core", "pulumi-sdk-python"),
    "go": ("go-nocgo >=1.24.7",),
}
_SET_BY_PROGRAM = {
    "etcd": "kubernetes",
    "kube-apiserver": "kubernetes",
    "kube-controller-manager": "kubernetes",
    "kube-scheduler": "kubernetes",
    "kubectl": "kubernetes",
    "kubelet": "kubelet",
    "pulumi": "pulumi",
    "go": "go",
}


def cache_dir() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "gpu-fabric")
    folder = Path(os.environ.get("GPU_FABRIC_CACHE") or default).absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise PermissionError(13, "Permission denied")
    except OSError as error:
        raise LabError(f"cannot write to {folder} ({error.strerror}); set GPU_FABRIC_CACHE to another folder") from None
    return folder


@contextlib.contextmanager
def cache_lock(name: str) -> Iterator[None]:
    with (cache_dir() / f"{name}.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say(f"Waiting for another process that is working on {name} in {cache_dir()}")
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def program(name: str) -> Path:
    """The path of one of the lab's programs, installed if need be. A Pulumi CLI on PATH is used as it is."""
    if name == "pulumi" and (found := shutil.which(name)):
        return _behind_links(Path(found).absolute())
    package_set = _SET_BY_PROGRAM[name]
    prefix = cache_dir() / package_set
    complete = prefix / ".complete"
    if not complete.exists():
        with cache_lock(package_set):
            if not complete.exists():
                shutil.rmtree(prefix, ignore_errors=True)
                _install(_PACKAGES[package_set], prefix)
                complete.touch()
    return prefix / "bin" / name


def _behind_links(path: Path) -> Path:
    """Pulumi's language hosts lie beside the real file. A shim, as of mise or snap, works only under its own name."""
    while path.is_symlink() and path.readlink().name == path.name:
        path = path.parent / path.readlink()
    return path.parent.resolve() / path.name


def version_of(path: Path, *arguments: str) -> str:
    environment = os.environ | {"PULUMI_SKIP_UPDATE_CHECK": "true"}
    done = subprocess.run([path, *arguments], capture_output=True, text=True, env=environment, check=False)
    found = re.search(r"\d+\.\d+(\.\d+)?", done.stdout)
    return found.group() if found else "unknown"


def _install(packages: tuple[str, ...], prefix: Path) -> None:
    import rattler

    async def solve_and_install() -> None:
        gateway = rattler.Gateway(cache_dir=cache_dir() / "conda/repodata", show_progress=console.is_terminal)
        virtual = rattler.VirtualPackage.detect()
        records = await rattler.solve(["conda-forge"], packages, gateway=gateway, virtual_packages=virtual)
        say(f"  downloading {len(records)} packages, {sum(record.size or 0 for record in records) // 10**6} MB")
        await rattler.install(
            records, prefix, cache_dir=cache_dir() / "conda/packages", show_progress=console.is_terminal
        )

    listed = ", ".join(package.split()[0] for package in packages)
    say(f"Installing {listed} from conda-forge into {prefix} (once)")
    try:
        asyncio.run(solve_and_install())
    except Exception as error:  # rattler's errors share no base class
        raise LabError(
            f"could not install {listed}: {error}\nThe lab needs Linux on x86-64, and conda-forge on its first run."
        ) from None
