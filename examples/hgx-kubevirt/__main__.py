import pulumi

from pulumi_gpu_fabric import GpuPassthroughCluster, GpuVirtualMachine

cluster = GpuPassthroughCluster(
    "gpus",
    image="registry.example.com/gpu-fabric:0.1.0",
    pools=[
        {"name": "hgx", "node_selector": {"example.com/pool": "hgx"}, "fabric_manager": {"mode": "shared-nvswitch"}},
    ],
)
GpuVirtualMachine("trainer", pool=cluster.pools["hgx"], gpus=2, image="quay.io/containerdisks/ubuntu:24.04")
pulumi.export("pools", cluster.pools)
