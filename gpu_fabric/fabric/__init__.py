"""NVIDIA's Fabric Manager on one host: its configuration, its partitions and the module map."""

from gpu_fabric.fabric.board import Board, Partition
from gpu_fabric.fabric.driver import Daemon, Driver
from gpu_fabric.fabric.errors import FabricError
from gpu_fabric.fabric.module_map import ModuleMap

__all__ = ["Board", "Daemon", "Driver", "FabricError", "ModuleMap", "Partition"]
