"""From a pool to the settings that make its nodes boot ready. Needs no Pulumi and no cluster."""

from gpu_fabric.node_image.rendering import node_settings, render
from gpu_fabric.node_image.result import NodeImage

__all__ = ["NodeImage", "node_settings", "render"]
