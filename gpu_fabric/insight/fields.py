"""Reading objects that others wrote."""

from typing import Any

from gpu_fabric.kube.api import Object


def listed(obj: Object | None, *path: str) -> list[Any]:
    """The list at `path`, or an empty one. The API server gives some unset lists as null, and leaves others out."""
    found: Any = obj
    for key in path:
        found = (found or {}).get(key)
    return found or []
