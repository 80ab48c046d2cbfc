"""The image of every test pod and of the pods' sandbox: one static program, workload.c."""

import hashlib
import io
import json
import subprocess
import tarfile
from pathlib import Path

IMAGE = "localhost/workload:test"


def archive(folder):
    """The image in `docker save` form. A pod that mounts the node's /usr can also run the node's programs."""
    source = Path(__file__).with_suffix(".c")
    subprocess.run(["gcc", "-static", "-Os", "-s", "-o", folder / "workload", source], check=True)
    links = {name: f"usr/{name}" for name in ("bin", "lib", "lib64")}
    layer = _tar({"workload": (folder / "workload").read_bytes()}, links)
    config = {
        "architecture": "amd64",
        "os": "linux",
        "config": {"Entrypoint": ["/workload"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"]}]
    files = {
        "layer.tar": layer,
        "config.json": json.dumps(config).encode(),
        "manifest.json": json.dumps(manifest).encode(),
    }
    path = folder / "workload.tar"
    path.write_bytes(_tar(files, {}))
    return path


def _tar(files, links):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), 0o755
            tar.addfile(entry, io.BytesIO(content))
        for name, target in links.items():
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = tarfile.SYMTYPE, target
            tar.addfile(entry)
    return buffer.getvalue()
