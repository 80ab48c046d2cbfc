"""Container Device Interface files, through which a runtime finds the devices behind a name."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from gpu_fabric.store import replace_file

FOLDER = "run/cdi"
_PREFIX = "gpu-fabric_"

ContainerEdits = dict[str, Any]


class Spec(NamedTuple):
    """One file. It defines `<kind>=<name>` for each name in `devices`."""

    kind: str
    devices: Mapping[str, ContainerEdits]


def device_nodes(paths: Iterable[str]) -> ContainerEdits:
    return {"deviceNodes": [{"path": path} for path in paths]}


def file_mounts(paths: Mapping[str, str]) -> ContainerEdits:
    """Read-only mounts of the host's files, by their path in the container."""
    mounts = [
        {"hostPath": source, "containerPath": target, "options": ["ro", "bind"]} for target, source in paths.items()
    ]
    return {"mounts": mounts}


def write(host_root: Path, specs: Iterable[Spec]) -> None:
    """Make these the device plugin's only files. A spec with no device gets none: CDI refuses it. Raises OSError."""
    folder = host_root / FOLDER
    desired = {folder / _file_name(spec.kind): encode(spec) for spec in specs if spec.devices}
    for path in set(folder.glob(f"{_PREFIX}*.json")) - desired.keys():
        path.unlink(missing_ok=True)
    for path, content in desired.items():
        if not path.is_file() or path.read_bytes() != content:
            replace_file(path, content)


def encode(spec: Spec) -> bytes:
    document = {
        # The oldest version that fits, for old runtimes.
        "cdiVersion": "0.6.0" if "." in spec.kind.partition("/")[2] else "0.5.0",
        "kind": spec.kind,
        "devices": [{"name": name, "containerEdits": edits} for name, edits in sorted(spec.devices.items())],
    }
    return f"{json.dumps(document, indent=2)}\n".encode()


def _file_name(kind: str) -> str:
    readable = re.sub(r"[^A-Za-z0-9.-]", "-", kind.partition("/")[2])
    return f"{_PREFIX}{readable}_{hashlib.sha256(kind.encode()).hexdigest()[:8]}.json"
