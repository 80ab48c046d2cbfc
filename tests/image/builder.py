"""Building the Containerfile with no registry: on a base made from Debian's packages, in a store of its own."""

import contextlib
import hashlib
import json
import os
import shutil
import ssl
import subprocess
import tempfile
from pathlib import Path

import pytest
import tomli_w

from gpu_fabric.lab import programs

REPOSITORY = Path(__file__).parents[2]
BASE = "localhost/base:amd64"
IMAGE = "localhost/gpu-fabric:test"

# Unpacked and never configured, which needs no emulator and, as in python:slim, leaves no byte code.
_BOOTSTRAP = (
    "--variant=extract",
    "--skip=check/qemu",
    "--include=base-files,coreutils,dash,findutils,grep,libstdc++6,python3,sed",
    '--extract-hook=rm -r "$1/usr/share/doc" "$1/usr/share/locale"',  # the emulated host is slow to load an image
    "bookworm",
)
_PATH = "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_AUTHORITIES = "/etc/ssl/certs/ca-certificates.crt"


def require(*tools):
    if os.geteuid() != 0:
        pytest.skip("building the image here needs root")
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        pytest.skip(f"{', '.join(missing)} not found; install the packages in .ci/packages/image.txt")


def run(*command, check=True, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, stdin=subprocess.DEVNULL, **options)
    assert not check or done.returncode == 0, f"{command}:\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
    return done


def run_in(root, *command, check=True):
    """As the image's own user, who can write nothing there. No /sys or /proc is mounted."""
    environment = {"PATH": _PATH, "PYTHONPATH": "/opt/gpu-fabric"}
    return run("chroot", "--userspec=65532:65532", root, *command, check=check, env=environment)


class Builder:
    """`environment` points buildah and podman at the store."""

    def __init__(self, folder):
        self.folder = folder
        storage = {"driver": "overlay", "graphroot": str(folder / "store"), "runroot": str(folder / "run")}
        (folder / "storage.conf").write_text(tomli_w.dumps({"storage": storage}))
        self.environment = os.environ | {
            "CONTAINERS_STORAGE_CONF": str(folder / "storage.conf"),
            "BUILDAH_ISOLATION": "chroot",
            "TMPDIR": str(folder),
        }

    def buildah(self, *arguments):
        return run("buildah", *arguments, env=self.environment).stdout.strip()

    def add_base(self, architecture):
        """It trusts what this machine trusts, so that a build works behind the same proxy. Never publish it."""
        name = f"localhost/base:{architecture}"
        container = self.buildah("from", "scratch")
        self.buildah("add", container, _root_archive(architecture), "/")
        self.buildah("copy", container, ssl.get_default_verify_paths().cafile or _AUTHORITIES, _AUTHORITIES)
        variables = (f"--env=PATH={_PATH}", f"--env=SSL_CERT_FILE={_AUTHORITIES}")
        self.buildah("config", f"--arch={architecture}", *variables, container)
        self.buildah("commit", "--rm", container, name)
        return name

    def build(self, *flags, tag=IMAGE, context=REPOSITORY, check=True):
        command = ["buildah", "build", "--pull-never", "--platform=linux/amd64", f"--build-arg=BASE={BASE}"]
        return run(*command, *flags, f"--tag={tag}", context, env=self.environment, check=check)

    def root_of(self, image, *flags):
        """A folder that shows the image's files. What is written there does not change the image."""
        return Path(self.buildah("mount", self.buildah("from", *flags, image)))

    def describe(self, image):
        return json.loads(self.buildah("inspect", "--type=image", image))

    def layer_bytes(self, image):
        """The size of the image's layers, uncompressed."""
        with tempfile.TemporaryDirectory(dir=self.folder) as copy:
            self.buildah("push", "--disable-compression", image, f"dir:{copy}")
            layers = json.loads(Path(copy, "manifest.json").read_text())["layers"]
            assert not any("gzip" in layer["mediaType"] for layer in layers)
            return sum(layer["size"] for layer in layers)

    def archive(self):
        """IMAGE as a file that containerd imports."""
        path = self.folder / "image.tar"
        if not path.exists():
            self.buildah("push", IMAGE, f"docker-archive:{path}:{IMAGE}")
        return path


@contextlib.contextmanager
def built_image():
    """A Builder whose store holds BASE, and IMAGE built on it."""
    require("buildah", "mmdebstrap")
    with tempfile.TemporaryDirectory(prefix="gfi-", dir="/tmp") as folder:
        builder = Builder(Path(folder))
        try:
            builder.add_base("amd64")
            builder.build()
            yield builder
        finally:
            builder.buildah("rm", "--all")
            run("umount", f"{folder}/store/overlay", check=False)  # the store mounts itself, and not always undoes it


def _root_archive(architecture):
    recipe = hashlib.sha256(repr(_BOOTSTRAP).encode()).hexdigest()[:8]
    name = f"image-base-{architecture}-{recipe}"
    archive = programs.cache_dir() / f"{name}.tar"
    with programs.cache_lock(name):
        if not archive.exists():
            draft = archive.with_suffix(".part.tar")
            run("mmdebstrap", f"--architectures={architecture}", *_BOOTSTRAP, draft)
            draft.replace(archive)
    return archive
