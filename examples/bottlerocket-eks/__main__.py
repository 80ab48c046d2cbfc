"""Containers on Bottlerocket, through the host's own DRA driver. For VMs on EKS, see ../al2023-eks.

Needs Kubernetes 1.34.2, and idle GPUs on nvidia, where this variant leaves them.
"""

import pulumi

from gpu_fabric.node_image import aws
from pulumi_gpu_fabric import GpuPassthroughCluster

config = pulumi.Config()

pool = {
    "name": "l4",
    "node_selector": {"example.com/pool": "l4"},
    "workload": "container",
    "device_plugin": {"enabled": False},
    "dra": {"enabled": True},
    "node_image": {"os": "bottlerocket", "variant": "aws-k8s-1.34-nvidia", "version": "1.66.0"},
}

nodes = aws.managed_node_group(
    pool,
    "g6.xlarge",
    user_data={"settings": {"kubernetes": {"max-pods": 110}}},
    look_up=config.require_bool("lookUp"),
)
for warning in nodes.image.warnings:
    pulumi.log.warn(str(warning))

GpuPassthroughCluster("gpus", {"image": config.require("image"), "pools": [pool]})

pulumi.export("launchTemplate", nodes.launch_template)
pulumi.export("nodeGroup", nodes.node_group)
pulumi.export("userData", nodes.image.text)
