"""Pulumi components that turn the NVIDIA nodes of a Kubernetes cluster into hosts for GPU virtual machines."""

from pulumi_gpu_fabric.args import (
    DraDriverArgs,
    FabricManagerPolicyArgs,
    GpuPassthroughClusterArgs,
    GpuPoolArgs,
    GpuQuotaArgs,
)
from pulumi_gpu_fabric.attachments import DraDriver, FabricManagerPolicy
from pulumi_gpu_fabric.cluster import GpuPassthroughCluster
from pulumi_gpu_fabric.outputs import PoolDetails, PoolStatus, UnknownPoolError, pool_named
from pulumi_gpu_fabric.pool import GpuPool
from pulumi_gpu_fabric.quota import GpuQuota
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
    "GpuQuota",
    "GpuQuotaArgs",
    "GpuVirtualMachine",
    "GpuVirtualMachineArgs",
    "KataPodArgs",
    "PoolDetails",
    "PoolStatus",
    "TolerationArgs",
    "UnknownPoolError",
    "kata_pod",
    "pool_named",
]
