"""Pulumi's real Kubernetes provider: one that is installed, else Pulumi's download, else a build from its Go module."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

from gpu_fabric.lab import programs
from gpu_fabric.lab.console import LabError, say
from gpu_fabric.lab.processes import Processes

PLUGIN = "pulumi-resource-kubernetes"
YAML_HOST = "pulumi-language-yaml"

_BUILT_VERSION = "4.25.0"
_OLDEST_GO = (1, 24, 7)
_DOWNLOAD_SECONDS = 300
_PROGRESS_SECONDS = 15
# Most of the provider's code never runs in a lab, so only the standard library, gRPC and protobuf are optimized.
# The linker would drop DWARF anyway.
_BUILD_FLAGS = (
    "-gcflags=all=-dwarf=false -N -l",
    *(f"-gcflags={packages}=-dwarf=false" for packages in ("std", "google.golang.org/...")),
    "-ldflags=-s -w",
)


class Provider(NamedTuple):
    path: Path
    version: str
    origin: str


def sdk_version() -> str:
    return importlib.metadata.version("pulumi-kubernetes")


def kubernetes_provider() -> Provider:
    if found := _installed():
        return found
    with programs.cache_lock("provider"):
        if not _installed() and not _download():
            _build()
    found = _installed()
    assert found is not None
    return found


def installed_yaml_host() -> Path | None:
    """Pulumi's own releases bundle it. conda-forge's does not, so it is built along with the provider."""
    candidates = (programs.program("pulumi").with_name(YAML_HOST), _built_dir() / YAML_HOST)
    return next((path for path in candidates if path.exists()), None)


def yaml_language_host() -> Path:
    with programs.cache_lock("provider"):
        if not installed_yaml_host():
            _build()
    return installed_yaml_host() or _built_dir() / YAML_HOST


def _built_dir() -> Path:
    return programs.cache_dir() / f"provider-{_BUILT_VERSION}"


def _installed() -> Provider | None:
    if on_path := shutil.which(PLUGIN):
        return Provider(Path(on_path), "of unknown version", "on PATH")
    homes = (Path(os.environ.get("PULUMI_HOME") or Path.home() / ".pulumi"), programs.cache_dir() / "pulumi-home")
    candidates = [path for home in homes for path in home.glob(f"plugins/resource-kubernetes-v4.*/{PLUGIN}")]
    # A lab's own home only links to a provider, and an unfinished download leaves a .partial marker.
    complete = [p for p in candidates if not p.is_symlink() and not Path(f"{p.parent}.partial").exists()]
    by_version = {_numbers(path.parent.name): path for path in complete}
    if by_version and (newest := max(by_version)) >= _numbers(_BUILT_VERSION):
        return Provider(by_version[newest], ".".join(map(str, newest)), "installed by Pulumi")
    built = _built_dir() / PLUGIN
    return Provider(built, _BUILT_VERSION, "built from its Go module") if built.exists() else None


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def _download() -> bool:
    command = [str(programs.program("pulumi")), "plugin", "install", "resource", "kubernetes", sdk_version()]
    environment = {"PULUMI_HOME": str(programs.cache_dir() / "pulumi-home"), "PULUMI_SKIP_UPDATE_CHECK": "true"}
    say(f"Downloading Pulumi's Kubernetes provider {sdk_version()} (once)")
    try:
        subprocess.run(
            command, env=os.environ | environment, capture_output=True, timeout=_DOWNLOAD_SECONDS, check=True
        )
    except (subprocess.CalledProcessError, subprocess.TimeoutExpired):
        say("  Pulumi's download cannot be reached")
        return False
    return _installed() is not None


def _go() -> Path:
    found = shutil.which("go")
    if found and _numbers(programs.version_of(Path(found), "version")) >= _OLDEST_GO:
        return Path(found)
    return programs.program("go")


def _build() -> None:
    say(
        f"Building the provider {_BUILT_VERSION} from its Go module. This takes about 8 minutes on two cores and "
        f"6 GB of disk while it runs. It is done once for each user, and resumes if interrupted."
    )
    work = programs.cache_dir() / "provider-build"
    shutil.copytree(Path(__file__).with_name("provider_source"), work / "source", dirs_exist_ok=True)
    caches = {"GOCACHE": str(work / "objects"), "GOMODCACHE": str(work / "modules")}
    flags = "-modcacherw -trimpath -buildvcs=false"
    environment = caches | os.environ | {"CGO_ENABLED": "0", "GOFLAGS": flags}
    go = _go()
    targets = {PLUGIN: ".", YAML_HOST: f"github.com/pulumi/pulumi-yaml/cmd/{YAML_HOST}"}
    with Processes() as processes:

        def run(doing: str, *arguments: str, of: int = 0) -> list[str]:
            log = work / "log"
            log.write_text("")
            process = processes.start([go, *arguments], log, environment, cwd=work / "source")
            began = time.monotonic()
            while True:
                try:
                    process.wait(_PROGRESS_SECONDS)
                    break
                except subprocess.TimeoutExpired:
                    count = f"{len(log.read_bytes().splitlines())}" + (f" of at most {of}" if of else "")
                    say(f"  {doing}: {count} ({time.monotonic() - began:.0f} s)")
            lines = log.read_text(errors="replace").splitlines()
            if process.returncode:
                tail = "\n".join(lines[-10:])
                raise LabError(f"`go {arguments[0]}` failed:\n{tail}\nPut a {PLUGIN} on PATH, or run this again.")
            return lines

        run("modules downloaded", "mod", "tidy")
        for name, package in targets.items():
            total = len(run("packages listed", "list", "-deps", package))
            run(f"{name}, packages compiled", "build", "-v", *_BUILD_FLAGS, "-o", str(work / name), package, of=total)
    _built_dir().mkdir(exist_ok=True)
    for name in reversed(targets):
        (work / name).replace(_built_dir() / name)
    shutil.rmtree(work, ignore_errors=True)
