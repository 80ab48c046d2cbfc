"""Fabric Manager's settings."""

from typing import Literal

from gpu_fabric.spec.model import Model


class FabricManagerSettings(Model):
    """How Fabric Manager (FM) is set up on a pool's nodes."""

    mode: Literal["full-passthrough", "shared-nvswitch", "vgpu"] = "full-passthrough"
    """Who runs FM, and so where the NVSwitches go."""
