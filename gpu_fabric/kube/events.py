"""Kubernetes events."""

import time

from gpu_fabric.kube import timestamps
from gpu_fabric.kube.api import Object

_LONGEST_MESSAGE = 1024


def event(
    about: Object, reason: str, message: str, source: str, *, warning: bool = True, now: float | None = None
) -> Object:
    """An Event to create. Pulumi shows the warnings about an object while it waits for that object."""
    metadata = about["metadata"]
    involved = {key: metadata[key] for key in ("name", "namespace", "uid") if key in metadata}
    stamp = timestamps.stamp(time.time() if now is None else now)
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"generateName": f"{metadata['name'][:200]}-", "namespace": metadata.get("namespace", "default")},
        "involvedObject": involved | {"apiVersion": about["apiVersion"], "kind": about["kind"]},
        "type": "Warning" if warning else "Normal",
        "reason": reason,
        "message": message[:_LONGEST_MESSAGE],
        "source": {"component": source},
        "firstTimestamp": stamp,
        "lastTimestamp": stamp,
        "count": 1,
    }
