"""A service VM on each node of a Kata pool. README.md says what is unconfirmed."""

import pulumi
import pulumi_kubernetes as k8s

from pulumi_gpu_fabric import kata_pod, pool_named

config = pulumi.Config()
pools = pulumi.StackReference(config.require("platform")).require_output("pools")
labels = {"app.kubernetes.io/name": "fabric-manager-vm"}

# Given four switches and no GPU, the guest's init process starts Fabric Manager. The container only keeps the VM alive.
pod = kata_pod(
    pool=pool_named(pools, config.require("pool")),
    gpus=0,
    nvswitches=4,
    cpus=2,
    memory="4Gi",
    image="registry.k8s.io/pause:3.10",
)

k8s.apps.v1.DaemonSet(
    "fabric-manager-vm",
    # One dead node would block an awaited DaemonSet.
    metadata={"annotations": {"pulumi.com/skipAwait": "true"}},
    spec={
        "selector": {"match_labels": labels},
        "template": {"metadata": {"labels": labels}, "spec": pod},
        # Stopping this VM takes NVLink from every tenant of the node.
        "update_strategy": {"type": "OnDelete"},
    },
)
