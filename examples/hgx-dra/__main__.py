import pulumi

from pulumi_gpu_fabric import GpuPassthroughCluster

cluster = GpuPassthroughCluster(
    "gpus",
    image="registry.example.com/gpu-fabric:0.1.0",
    pools=[
        {
            "name": "hgx",
            "node_selector": {"example.com/pool": "hgx"},
            "fabric_manager": {"mode": "shared-nvswitch"},
            "device_plugin": {"enabled": False},
            "dra": {"enabled": True, "driver": "gpu-fabric"},
        },
    ],
)
pulumi.export("pools", cluster.pools)
