"""A VM with GPUs, from a tenant's own stack. The same program serves every publisher and mode."""

import pulumi

from pulumi_gpu_fabric import GpuVirtualMachine

config = pulumi.Config()
pools = pulumi.StackReference(config.require("platform")).require_output("pools")

vm = GpuVirtualMachine(
    "trainer",
    pool=pools.apply(lambda by_name: by_name.get(config.require("pool"))),
    gpus=config.require_int("gpus"),
    image="quay.io/containerdisks/ubuntu:24.04",
    namespace=config.require("namespace"),
)

pulumi.export("name", vm.name)
