"""Who offers a pool's GPUs to Kubernetes."""

from typing import Literal

from gpu_fabric.spec.model import Model


class DevicePluginSettings(Model):
    """Publishing through the kubelet's device plugin API."""

    enabled: bool | None = None
    """Unset means on. The device plugin wins when `dra.enabled` is on too."""
    resource_name: str | None = None
    """The extended resource's name. The default is gpu-fabric.io/<pool>."""
    partitions: Literal["flexible"] | tuple[int, ...] = "flexible"
    """In shared mode: any free partition on demand, or a fixed layout such as [4, 2, 1, 1]."""


class DraSettings(Model):
    """Publishing through NVIDIA's DRA driver."""

    enabled: bool | None = None
    """Unset means off."""
