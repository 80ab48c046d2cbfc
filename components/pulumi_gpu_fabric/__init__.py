"""Pulumi components that turn the NVIDIA nodes of a Kubernetes cluster into hosts for GPU virtual machines."""

from pulumi_gpu_fabric.args import DraDriverArgs, FabricManagerPolicyArgs, GpuPassthroughClusterArgs, GpuPoolArgs
from pulumi_gpu_fabric.attachments import DraDriver, FabricManagerPolicy
from pulumi_gpu_fabric.cluster import GpuPassthroughCluster
from pulumi_gpu_fabric.pool import GpuPool
from pulumi_gpu_fabric.virtual_machine import (
    GpuVirtualMachine,
    GpuVirtualMachineArgs,
    KataPodArgs,
    TolerationArgs,
    kata_pod,
)

__all__ = [
    "DraDriver",
    "DraDriverArgs",
    "FabricManagerPolicy",
    "FabricManagerPolicyArgs",
    "GpuPassthroughCluster",
    "GpuPassthroughClusterArgs",
    "GpuPool",
    "GpuPoolArgs",
    "GpuVirtualMachine",
    "GpuVirtualMachineArgs",
    "KataPodArgs",
    "TolerationArgs",
    "kata_pod",
]
