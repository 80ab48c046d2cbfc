"""CDI files, through which Kata finds a pod's devices before it boots the VM."""

import hashlib
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gpu_fabric.publish.devices import device_id
from gpu_fabric.publish.offer import Offer
from gpu_fabric.store import replace_file

FOLDER = "run/cdi"
_PREFIX = "gpu-fabric_"


def spec(offer: Offer, resource: str, addresses: Iterable[str]) -> dict[str, Any] | None:
    """Kata looks up `<resource>=<device ID>`, so the kind is the resource's name. None if it would be empty."""
    if resource == offer.terms.audio:
        # The function comes with its card's GPU, but the name must resolve, and CDI refuses a device with no edit.
        edits: dict[str, dict[str, Any]] = {address: {"env": ["GPU_FABRIC_AUDIO=with-gpu"]} for address in addresses}
    else:
        usable = (offer.devices[address] for address in addresses if address in offer.devices)
        edits = {device.address: {"deviceNodes": [{"path": node} for node in device.nodes]} for device in usable}
    if not edits:
        return None
    return {
        # The oldest version that fits, for old runtimes.
        "cdiVersion": "0.6.0" if "." in resource.partition("/")[2] else "0.5.0",
        "kind": resource,
        "devices": [{"name": device_id(address), "containerEdits": edit} for address, edit in sorted(edits.items())],
    }


def write(host_root: Path, specs: Iterable[dict[str, Any]]) -> None:
    """Make these our only CDI files. Raises OSError."""
    folder = host_root / FOLDER
    wanted = {folder / _file_name(each["kind"]): json.dumps(each, indent=2) + "\n" for each in specs}
    for path in set(folder.glob(f"{_PREFIX}*.json")) - wanted.keys():
        path.unlink(missing_ok=True)
    for path, text in wanted.items():
        if not path.is_file() or path.read_bytes() != text.encode():
            replace_file(path, text.encode())


def _file_name(kind: str) -> str:
    readable = re.sub(r"[^A-Za-z0-9.-]", "-", kind.partition("/")[2])
    return f"{_PREFIX}{readable}_{hashlib.sha256(kind.encode()).hexdigest()[:8]}.json"
