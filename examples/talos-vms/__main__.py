"""Workstation cards on Talos, each for one KubeVirt VM. The nodes need no NVIDIA driver.

pulumi stack output patch > patch.yaml    # for talosctl gen config --config-patch-worker @patch.yaml
"""

import pulumi

from gpu_fabric import node_image
from pulumi_gpu_fabric import GpuPassthroughCluster

pool = {
    "name": "rtx",
    "node_selector": {"example.com/pool": "rtx"},
    "node_image": {"os": "talos", "version": "1.14"},
}

image = node_image.render(pool)

GpuPassthroughCluster("gpus", {"image": pulumi.Config().require("image"), "pools": [pool]})

pulumi.export("patch", image.text)
