"""Offers a node's GPUs to Kubernetes, and knows who holds them. `node.Publishing` is the agent's way in."""

import importlib
import os
from typing import Any

# Read when grpc is imported. Its fork handlers crash the children of a process that serves calls.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # or it reports every closed stream on standard error

# The first release's names. They are defined in `gpu_fabric.compat.publish`, which is loaded on first use.
__all__ = [
    "Allocator",
    "DevicePlugin",
    "Edits",
    "Endpoint",
    "Granted",
    "KubeletError",
    "PatchStatus",
    "PodResources",
    "Publisher",
    "PublisherKind",
    "RecordError",
    "RefusedError",
    "Terms",
    "publishers",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("gpu_fabric.compat.publish"), name)
