"""The operating system of a pool's nodes."""

from typing import Literal

from gpu_fabric.spec.model import Model


class NodeImageSettings(Model):
    """The operating system that node settings are rendered for."""

    os: Literal["bottlerocket", "talos", "ubuntu", "rhel", "al2023", "openshift"]
    """The nodes' operating system."""
    variant: str | None = None
    """The Bottlerocket variant."""

    @property
    def has_host_publishers(self) -> bool:
        """Whether the image itself ships NVIDIA's device plugin."""
        return self.os == "bottlerocket" and "nvidia" in (self.variant or "")
