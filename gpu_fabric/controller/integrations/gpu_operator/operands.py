"""The GPU Operator's pods on a node, by the labels that place them, and which of them a pool keeps."""

import contextlib
import json

from gpu_fabric.api.views.node import NodeView
from gpu_fabric.controller.resolved import ResolvedPool
from gpu_fabric.controller.snapshot import Snapshot
from gpu_fabric.plan.publishers import Interface, RunBy
from gpu_fabric.spec import names

PREFIX = "nvidia.com/gpu.deploy."
OFF = ("false", "pre-installed")

Changes = dict[str, str | None]


def _labels(*operands: str) -> frozenset[str]:
    return frozenset(PREFIX + each for each in operands)


EVERY = f"{PREFIX}operands"
DRIVER = f"{PREFIX}driver"
TOOLKIT = f"{PREFIX}container-toolkit"
PLUGIN = f"{PREFIX}device-plugin"
# It alone writes the file for which the plugin and the monitors wait, and removes every such file as it stops.
VALIDATOR = f"{PREFIX}operator-validator"
OF_GPU_CLUSTER = _labels("driver", "dra-driver", "dra-validator", "dcgm-dra", "dcgm-exporter-dra")
# The device manager waits for the sandbox validator's file.
VGPU = _labels("vgpu-manager", "vgpu-device-manager", "sandbox-validator")
# Watching containers' GPUs does no harm, but those daemons would keep a GPU from moving to vfio.
_MONITORS = _labels("dcgm", "dcgm-exporter", "dcgm-dra", "dcgm-exporter-dra", "gpu-feature-discovery")


def keeps_driver(pool: ResolvedPool) -> bool:
    """Whether the operator's driver pod may stay: the GPUs start out on NVIDIA's driver, and we deploy none."""
    return pool.plan.primary.binder != "agent" and pool.driver_daemon_set is None


def kept(node: NodeView, pool: ResolvedPool, snapshot: Snapshot) -> set[str]:
    """The labels of the operands that run beside the pool."""
    labels = {DRIVER, TOOLKIT} if keeps_driver(pool) else set()
    if labels and pool.plan.primary.fabric_mode == "vgpu" and is_placed(node, f"{PREFIX}vgpu-manager"):
        labels |= VGPU
    if pool.plan.primary.workload == "container":
        labels |= {*_MONITORS, TOOLKIT, VALIDATOR}
    if operator_publishes(node, pool, snapshot):
        labels.add(PLUGIN)
    return labels


def deploys_nvidias_plugin(pool: ResolvedPool) -> bool:
    return pool.publisher.run_by is RunBy.DAEMON_SET and pool.publisher.interface is Interface.DEVICE_PLUGIN


def operator_publishes(node: NodeView, pool: ResolvedPool | None, snapshot: Snapshot) -> bool:
    """Whether the operator's pod of NVIDIA's device plugin takes the place of ours on this node.

    Only the operator knows how its toolkit gives a container a GPU, and it restarts its plugin with its driver.
    """
    return (
        any(policy.has_plugin for policy in snapshot.cluster_policies.values())
        and pool is not None
        and deploys_nvidias_plugin(pool)
        and is_placed(node, PLUGIN)
    )


def is_placed(node: NodeView, operand: str) -> bool:
    """Whether that operand would be on the node without us."""
    value = node.labels.get(operand, "false")
    return (remembered(node).get(operand) or "false" if value == "false" else value) not in OFF


def remembered(node: NodeView) -> Changes:
    """The labels that we have switched off, with the values that they had."""
    with contextlib.suppress(ValueError, AttributeError):
        stored = json.loads(node.annotations.get(names.OPERATOR_LABELS_ANNOTATION, "{}"))
        return {k: v for k, v in stored.items() if k.startswith(PREFIX) and isinstance(v, str | None)}
    return {}
