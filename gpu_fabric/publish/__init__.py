"""Offers GPUs that are on vfio to the kubelet: a device plugin that knows IOMMU groups and NVLink partitions."""

import os

# Read when grpc is imported. Its fork handlers crash the children of a process that serves calls.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

from gpu_fabric.publish.endpoint import Allocator, Edits, Endpoint, RefusedError

__all__ = ["Allocator", "Edits", "Endpoint", "RefusedError"]
