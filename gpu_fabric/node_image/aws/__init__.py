"""Arguments for EKS nodes. Nothing here calls AWS, or needs boto3, unless you ask for a look-up."""

from gpu_fabric.node_image.aws.amis import Ami, look_up_ami
from gpu_fabric.node_image.aws.instance_types import preflight
from gpu_fabric.node_image.aws.karpenter import KarpenterObjects, karpenter_objects
from gpu_fabric.node_image.aws.node_group import NodeGroupArguments, managed_node_group

__all__ = [
    "Ami",
    "KarpenterObjects",
    "NodeGroupArguments",
    "karpenter_objects",
    "look_up_ami",
    "managed_node_group",
    "preflight",
]
