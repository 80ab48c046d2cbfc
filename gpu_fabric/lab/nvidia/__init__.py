"""NVIDIA's driver, nvidia-smi and Fabric Manager, simulated over a `SimulatedHost`. All state is in its tree."""

from gpu_fabric.lab.nvidia.node import SimulatedNvidia

__all__ = ["SimulatedNvidia"]
