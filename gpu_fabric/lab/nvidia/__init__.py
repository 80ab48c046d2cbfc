"""NVIDIA's driver container on a `SimulatedHost`, and the controls with which a test steers NVIDIA's software."""

from gpu_fabric.lab.nvidia.node import SimulatedNvidia

__all__ = ["SimulatedNvidia"]
