"""A VM with GPUs, from a tenant's own stack. The same program serves every publisher and mode."""

import pulumi

from pulumi_gpu_fabric import GpuVirtualMachine

config = pulumi.Config()
pools = pulumi.StackReference(config.require("platform")).require_output("pools")


def chosen(by_name):
    if (name := config.require("pool")) not in by_name:
        known = ", ".join(sorted(by_name))
        raise pulumi.RunError(f"there is no pool {name}; run `pulumi config set pool` with one of {known}")
    return by_name[name]


vm = GpuVirtualMachine(
    "trainer",
    pool=pools.apply(chosen),
    gpus=config.require_int("gpus"),
    image="quay.io/containerdisks/ubuntu:24.04",
    namespace=config.require("namespace"),
)

pulumi.export("name", vm.name)
