"""One device plugin on a container pool's node: the GPU Operator's where it has one, and else ours."""

from collections.abc import Iterable

from gpu_fabric.api.reasons import Reason
from gpu_fabric.api.status import Note
from gpu_fabric.api.views.node import NodeView
from gpu_fabric.controller.integrations.gpu_operator import operands
from gpu_fabric.controller.resolved import ResolvedPool
from gpu_fabric.controller.snapshot import Snapshot
from gpu_fabric.text import listing

ADVICE = (
    "the GPU Operator's device plugin publishes this node: look at its pod, and at the validator's, for which it waits"
)
_KEYS_OF_OUR_POD = ("version", "image", "runtimeClassName", "passDeviceSpecs")


def is_withheld(node: NodeView, pool: ResolvedPool | None, snapshot: Snapshot) -> bool:
    """Whether the operator's plugin is to publish the node, and we still have it switched off."""
    return node.labels.get(operands.PLUGIN) == "false" and operands.operator_publishes(node, pool, snapshot)


def may_share_gpus(snapshot: Snapshot) -> bool:
    """Whether the operator's plugin may offer slices of a GPU, which the kubelet cannot match with a whole one."""
    return any(policy.configures_plugin for policy in snapshot.cluster_policies.values())


def is_running(node: NodeView, snapshot: Snapshot) -> bool:
    """Whether a pod of the operator's plugin is still there. It asks the API server."""
    return operands.PLUGIN in node.labels and any(
        operands.PLUGIN in pod.node_selector for pod in snapshot.every_pod_on(node.name)
    )


def warnings(pool: ResolvedPool, nodes: Iterable[NodeView], snapshot: Snapshot) -> list[Note]:
    """Where the pool's settings for the plugin do not do what they say."""
    if not snapshot.cluster_policies or not operands.deploys_nvidias_plugin(pool):
        return []
    theirs: list[str] = []
    under_toolkit: list[str] = []
    for node in nodes:
        if operands.operator_publishes(node, pool, snapshot):
            theirs.append(node.name)
        elif operands.is_placed(node, operands.TOOLKIT):
            under_toolkit.append(node.name)
    messages = []
    given = pool.spec.device_plugin.to_data()
    if theirs and (keys := [f"devicePlugin.{key}" for key in _KEYS_OF_OUR_POD if given.get(key)]):
        messages.append(
            f"the GPU Operator's device plugin publishes {listing(sorted(theirs))}, which leaves {listing(keys)} "
            "without effect there; configure that plugin in the ClusterPolicy"
        )
    waiting = [name for name in theirs if is_withheld(snapshot.nodes[name], pool, snapshot)]
    if waiting and may_share_gpus(snapshot):
        messages.append(
            f"the GPU Operator's device plugin replaces ours on {listing(sorted(waiting))} once no pod has a GPU "
            "there, since its configuration may share GPUs out; cordon the node and let those pods end"
        )
    if under_toolkit and any(policy.toolkit_needs_cdi for policy in snapshot.cluster_policies.values()):
        messages.append(
            f"on {listing(sorted(under_toolkit))} the GPU Operator's toolkit gives GPUs only through CDI, and its "
            "device plugin is off, so containers get none; turn that plugin on, or set cdi.enabled to false"
        )
    return [Note(Reason.OPERATOR_PLUGIN, message) for message in messages]
