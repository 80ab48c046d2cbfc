"""Offers GPUs that are on vfio to the kubelet: a device plugin that knows IOMMU groups and NVLink partitions."""

import os

# Read when grpc is imported. Its fork handlers crash the children of a process that serves calls.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # or it reports every closed stream on standard error

from gpu_fabric.publish.announcer import PatchStatus
from gpu_fabric.publish.endpoint import Allocator, Edits, Endpoint, RefusedError
from gpu_fabric.publish.foreign import Publisher, PublisherKind, publishers
from gpu_fabric.publish.offer import Terms
from gpu_fabric.publish.plugin import DevicePlugin, Granted
from gpu_fabric.publish.pod_resources import KubeletError, PodResources
from gpu_fabric.publish.record import RecordError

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
