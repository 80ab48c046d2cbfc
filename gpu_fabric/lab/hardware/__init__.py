"""Simulated GPU hosts: a real directory tree, and a kernel's answers to the writes into it."""

from gpu_fabric.lab.hardware.host import Hold, SimulatedHost, Write
from gpu_fabric.lab.hardware.kernel import WouldBlockError
from gpu_fabric.lab.hardware.machines import MACHINES, Device, Machine

__all__ = ["MACHINES", "Device", "Hold", "Machine", "SimulatedHost", "WouldBlockError", "Write"]
