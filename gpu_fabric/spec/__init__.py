"""What a user declares, and every rule about it."""

from gpu_fabric.problems import Problem, SpecError
from gpu_fabric.spec.cluster import ClusterSpec
from gpu_fabric.spec.files import load_cluster
from gpu_fabric.spec.pool import PoolSpec

__all__ = ["ClusterSpec", "PoolSpec", "Problem", "SpecError", "load_cluster"]
