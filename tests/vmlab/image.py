"""Fetch a Debian kernel, build the stub drivers against it, and pack the initramfs. Everything is cached."""

import fcntl
import hashlib
import lzma
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

KERNELS = {"6.1": "amd64", "6.12": "6.12-amd64"}  # as in Debian 12's linux-image-*
PATH = f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin"
CACHE = Path(
    os.environ.get("VMLAB_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "vmlab")
).resolve()

_HERE = Path(__file__).resolve().parent
_MODULES = [
    *("virtio_pci", "virtio_net", "9pnet_virtio", "9p"),
    *("vfio_pci", "vfio_iommu_type1", "pci_stub", "aer_inject"),
    *("overlay", "veth"),  # for containers
]


class LabError(Exception):
    """The emulated host itself failed."""


def prepare(kernel):
    """The paths of the kernel image and of the part of the initramfs that every boot shares."""
    tree = CACHE / KERNELS[kernel]
    sources = b"".join(path.read_bytes() for path in [Path(__file__), _HERE / "init", *sorted(_HERE.glob("modules/*"))])
    archive = tree / f"initramfs-{hashlib.sha256(sources).hexdigest()[:12]}"
    with _locked():
        if not (tree / "release").exists():
            _unpack_kernel(KERNELS[kernel], tree)
        release = (tree / "release").read_text()
        if not archive.exists():
            _build(tree, release, archive)
    return tree / f"boot/vmlinuz-{release}", archive


def unpacked(package):
    """A folder that holds one Debian package's files, for sharing with a guest."""
    tree = CACHE / "packages" / package
    with _locked():
        if not (tree / "usr").exists():
            _unpack([package], tree)
    return tree


def pack(folder, archive):
    _run("sh", "-c", 'find . | cpio --quiet -o -H newc -R 0:0 >"$0"', archive, cwd=folder)


def _locked():
    CACHE.mkdir(parents=True, exist_ok=True)
    lock = (CACHE / "lock").open("w")
    fcntl.flock(lock, fcntl.LOCK_EX)
    return lock


def _run(*argv, cwd=None):
    environment = {**os.environ, "PATH": PATH, "LC_ALL": "C", "MAKEFLAGS": ""}
    done = subprocess.run(list(map(str, argv)), capture_output=True, text=True, cwd=cwd, env=environment)
    if done.returncode:
        raise LabError(f"{argv[0]} failed\n{done.stdout}{done.stderr}")
    return done.stdout


def _depends(package):
    found = re.findall(r"Depends: (linux-(?:headers|kbuild)-\S+)", _run("apt-cache", "depends", package))
    if not found:
        raise LabError(f"apt does not know {package}. Run `apt-get update` on Debian 12.")
    return found


def _unpack(packages, tree):
    """Download and unpack; nothing is installed."""
    shutil.rmtree(tree, ignore_errors=True)
    tree.mkdir(parents=True)
    _run("apt-get", "download", *packages, cwd=tree)
    for deb in tree.glob("*.deb"):
        _run("dpkg", "-x", deb, tree)
        deb.unlink()


def _unpack_kernel(flavour, tree):
    (headers,) = _depends(f"linux-headers-{flavour}")
    _unpack(["busybox-static", headers.replace("headers", "image"), headers, *_depends(headers)], tree)
    makefile = tree / "usr/src" / headers / "Makefile"
    makefile.write_text(makefile.read_text().replace(" /usr/src/", f" {tree}/usr/src/"))
    (makefile.parent / "vmlinux").unlink(missing_ok=True)  # or the build wants pahole
    release = headers.removeprefix("linux-headers-")
    _run("depmod", "-b", tree, release)
    (tree / "release").write_text(release)


def _build(tree, release, archive):
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        source, root = Path(scratch, "modules"), Path(scratch, "root")
        shutil.copytree(_HERE / "modules", source)
        _run("make", "-j2", "-C", tree / f"usr/src/linux-headers-{release}", f"M={source}", "modules")
        modules = root / "lib/modules" / release
        modules.mkdir(parents=True)
        for name in ("busybox", "dev", "etc", "proc", "run", "sys", "tmp", "usr"):
            (root / name).mkdir()
        for name in ("bin", "sbin", "lib64", "lib/x86_64-linux-gnu"):
            (root / name).symlink_to(f"/usr/{name}")
        (root / "etc/passwd").write_text("root:x:0:0::/tmp:/bin/bash\n")
        shutil.copy(_HERE / "init", root)
        (root / "init").chmod(0o755)
        shutil.copy(tree / "bin/busybox", root / "busybox")
        for applet in set(_run(tree / "bin/busybox", "--list").split()) - {"busybox"}:
            (root / "busybox" / applet).symlink_to("busybox")
        needed = _run("modprobe", "-C", os.devnull, "-d", tree, "-S", release, "-aD", *_MODULES)
        for module in [*source.glob("*.ko"), *map(Path, re.findall(r"^insmod (\S+)", needed, re.M))]:
            data = lzma.decompress(module.read_bytes()) if module.suffix == ".xz" else module.read_bytes()
            (modules / module.name.removesuffix(".xz")).write_bytes(data)
        for listing in (tree / "lib/modules" / release).glob("modules.builtin*"):
            shutil.copy(listing, modules)
        _run("depmod", "-b", root, release)
        pack(root, Path(scratch, "initramfs"))
        Path(scratch, "initramfs").rename(archive)
