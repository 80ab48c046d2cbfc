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
            "container_gpus": 4,
            "device_plugin": {"runtime_class_name": "nvidia"},
        },
    ],
)
pulumi.export("pools", cluster.pools)
