"""RTX 3090 cards on Talos. The DRA driver moves a GPU to vfio for each VM, and its audio stays there from boot.

pulumi stack output schematic > schematic.yaml    # for the Image Factory
pulumi stack output patch > patch.yaml            # for talosctl gen config --config-patch-worker @patch.yaml
"""

import pulumi

from gpu_fabric import node_image
from pulumi_gpu_fabric import GpuPassthroughCluster

pool = {
    "name": "rtx",
    "node_selector": {"example.com/pool": "rtx"},
    "device_plugin": {"enabled": False},
    "dra": {"enabled": True, "version": "v0.4.1"},
    "node_image": {"os": "talos", "version": "1.14", "vfio_ids": ["10de:1aef"]},
}

image = node_image.render(pool)

GpuPassthroughCluster("gpus", {"image": pulumi.Config().require("image"), "pools": [pool]})

pulumi.export("schematic", image.schematic_text)
pulumi.export("patch", image.text)
