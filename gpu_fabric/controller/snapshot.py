"""What one pass reads."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from gpu_fabric.api.views.base import View
from gpu_fabric.api.views.dra import SliceView
from gpu_fabric.api.views.gpu_node import GpuNodeView
from gpu_fabric.api.views.gpu_operator import OperandPodView, OperatorDriverView
from gpu_fabric.api.views.kubevirt import KubeVirtView
from gpu_fabric.api.views.node import NodeView
from gpu_fabric.api.views.pods import DaemonSetView, PodView
from gpu_fabric.api.views.pool import DeclarationView, GpuPoolView


@dataclass(frozen=True)
class Snapshot:
    """The watched objects by name, at one moment. Pods and DaemonSets are ours only, and slices NVIDIA's."""

    now: float  # for timestamps only
    monotonic: float = 0.0  # for deadlines, which no setting of a clock may move
    missing_kinds: tuple[str, ...] = ()  # those of ours whose CRD is gone
    pools: Mapping[str, GpuPoolView] = field(default_factory=dict)
    policies: Mapping[str, DeclarationView] = field(default_factory=dict)
    dra_drivers: Mapping[str, DeclarationView] = field(default_factory=dict)
    gpu_nodes: Mapping[str, GpuNodeView] = field(default_factory=dict)
    nodes: Mapping[str, NodeView] = field(default_factory=dict)
    pods: Mapping[str, PodView] = field(default_factory=dict)
    daemon_sets: Mapping[str, DaemonSetView] = field(default_factory=dict)
    installations: Mapping[str, View] = field(default_factory=dict)
    kubevirts: Mapping[str, KubeVirtView] = field(default_factory=dict)
    cluster_policies: Mapping[str, OperatorDriverView] = field(default_factory=dict)
    gpu_clusters: Mapping[str, View] = field(default_factory=dict)
    nvidia_drivers: Mapping[str, OperatorDriverView] = field(default_factory=dict)
    slices: Mapping[str, SliceView] = field(default_factory=dict)
    # Asked of the API server, and only about a node that is being handed over: too many to be worth a watch.
    every_pod_on: Callable[[str], Sequence[OperandPodView]] = lambda node: []

    @property
    def attachments(self) -> list[DeclarationView]:
        """Every FabricManagerPolicy and DraDriver."""
        return [*self.policies.values(), *self.dra_drivers.values()]

    @property
    def operator_drivers(self) -> list[OperatorDriverView]:
        return [*self.cluster_policies.values(), *self.nvidia_drivers.values()]

    def slices_of(self, node: str) -> Sequence[SliceView]:
        return self._slices_by_node.get(node, ())

    @functools.cached_property
    def _slices_by_node(self) -> Mapping[str, list[SliceView]]:
        by_node = defaultdict(list)
        for each in self.slices.values():
            by_node[each.node].append(each)
        return by_node
