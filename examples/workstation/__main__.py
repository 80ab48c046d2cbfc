"""One card model, chosen by ID, so that another card in the same machine keeps the host's display."""

import pulumi

from pulumi_gpu_fabric import GpuPassthroughCluster

cluster = GpuPassthroughCluster(
    "gpus",
    image=pulumi.Config().require("image"),
    pools=[
        {
            "name": "workstation",
            "node_selector": {"example.com/pool": "workstation"},
            "devices": {"ids": ["10de:1e04"]},
            "node_image": {"os": "ubuntu", "cpu": "intel"},
        }
    ],
)

pulumi.export("pools", cluster.pools)
pulumi.export("user_data", cluster.pools["workstation"]["nodeImage"]["text"])
