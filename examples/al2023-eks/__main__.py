"""VMs on g4dn.metal with Amazon Linux 2023. docs/how-to/aws.md shows the exported arguments going into pulumi_aws."""

import pulumi

from gpu_fabric.node_image import aws
from pulumi_gpu_fabric import GpuPassthroughCluster

config = pulumi.Config()

pool = {
    "name": "t4",
    "node_selector": {"example.com/pool": "t4"},
    "node_image": {"os": "al2023", "variant": "standard", "cpu": "intel"},
}

kubelet = {"config": {"maxPods": 110}}
nodes = aws.managed_node_group(
    pool,
    "g4dn.metal",
    kubernetes_version="1.34",
    user_data={"apiVersion": "node.eks.aws/v1alpha1", "kind": "NodeConfig", "spec": {"kubelet": kubelet}},
    look_up=config.require_bool("lookUp"),
)
for warning in nodes.image.warnings:
    pulumi.log.warn(str(warning))

GpuPassthroughCluster("gpus", {"image": config.require("image"), "pools": [pool]})

pulumi.export("launchTemplate", nodes.launch_template)
pulumi.export("nodeGroup", nodes.node_group)
pulumi.export("userData", nodes.image.text)
