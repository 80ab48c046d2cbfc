"""A VM with GPUs, from a tenant's own stack. The same program serves every publisher and mode."""

import pulumi

from pulumi_gpu_fabric import GpuVirtualMachine, pool_named

config = pulumi.Config()
pools = pulumi.StackReference(config.require("platform")).require_output("pools")

vm = GpuVirtualMachine(
    "trainer",
    pool=pool_named(pools, config.require("pool")),
    gpus=config.require_int("gpus"),
    image="quay.io/containerdisks/ubuntu:24.04",
    namespace=config.require("namespace"),
)

pulumi.export("name", vm.name)
