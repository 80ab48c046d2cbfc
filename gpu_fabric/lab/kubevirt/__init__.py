"""KubeVirt 1.9, simulated as far as it touches us: from a VirtualMachine to its launcher pod. No guest runs."""

from gpu_fabric.lab.kubevirt.launcher import LaunchError, launcher_pod
from gpu_fabric.lab.kubevirt.running import running_kubevirt

__all__ = ["LaunchError", "launcher_pod", "running_kubevirt"]
