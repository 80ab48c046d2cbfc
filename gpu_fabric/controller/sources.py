"""Where a snapshot's objects come from. The controller and `gpu-fabric status` read the same list."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from gpu_fabric.api.views.base import View
from gpu_fabric.api.views.dra import SliceView
from gpu_fabric.api.views.gpu_node import GpuNodeView
from gpu_fabric.api.views.gpu_operator import OperandPodView, OperatorDriverView
from gpu_fabric.api.views.kubevirt import KubeVirtView
from gpu_fabric.api.views.node import NodeView
from gpu_fabric.api.views.pods import DaemonSetView, PodView
from gpu_fabric.api.views.pool import DeclarationView, GpuPoolView
from gpu_fabric.clock import Clock
from gpu_fabric.controller.snapshot import Snapshot
from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import Api, Object
from gpu_fabric.kube.informer import Informer
from gpu_fabric.spec import names, resources

OURS = f"{names.PART_OF_LABEL}={names.PART_OF}"


class Source(NamedTuple):
    """Some objects of one kind, and the view to make of each. An `optional` kind need not be installed."""

    kind: kinds.Kind
    view: Callable[[Object], Any]
    namespace: str = ""
    selectors: Mapping[str, str] = {}
    optional: bool = False

    def informer(self, api: Api, on_change: Callable[[], None], clock: Clock | None = None) -> Informer[Any]:
        return Informer(
            api,
            self.kind,
            on_change,
            namespace=self.namespace,
            optional=self.optional,
            trim=self.view,
            clock=clock,
            **self.selectors,
        )

    def read(self, api: Api) -> Iterator[tuple[str, Any]]:
        """The views with their keys, read once."""
        return self.informer(api, lambda: None).read()


def snapshot_sources(namespace: str, *, brief: bool = False) -> dict[str, Source]:
    """The source of each field of `Snapshot`. `brief` views leave out what only `status` and `explain` show."""
    ours = {"labelSelector": OURS}
    installation = {"fieldSelector": f"metadata.name={names.INSTALLATION}"}
    nvidias = {"fieldSelector": f"spec.driver={resources.DRA_DRIVER}"}
    return {
        "pools": Source(kinds.GPU_POOL, GpuPoolView.of),
        "policies": Source(kinds.FABRIC_MANAGER_POLICY, DeclarationView.of),
        "dra_drivers": Source(kinds.DRA_DRIVER, DeclarationView.of),
        "gpu_nodes": Source(kinds.GPU_NODE, GpuNodeView.brief if brief else GpuNodeView.of),
        "nodes": Source(kinds.NODE, NodeView.brief if brief else NodeView.of),
        "pods": Source(kinds.POD, PodView.of, namespace, ours),
        "daemon_sets": Source(kinds.DAEMON_SET, DaemonSetView.of, namespace, ours),
        "installations": Source(kinds.CONFIG_MAP, View.of, namespace, installation),
        "kubevirts": Source(kinds.KUBEVIRT, KubeVirtView.of, optional=True),
        "cluster_policies": Source(kinds.CLUSTER_POLICY, OperatorDriverView.of, optional=True),
        "gpu_clusters": Source(kinds.GPU_CLUSTER, View.of, optional=True),
        "nvidia_drivers": Source(kinds.NVIDIA_DRIVER, OperatorDriverView.of, optional=True),
        "slices": Source(kinds.RESOURCE_SLICE, SliceView.of, selectors=nvidias, optional=True),
    }


def snapshot_of(api: Api, now: float, views: Mapping[str, Any]) -> Snapshot:
    """A snapshot of what the sources gave, by field."""

    def every_pod_on(node: str) -> list[OperandPodView]:
        return [OperandPodView.of(pod) for pod in api.items(kinds.POD, fieldSelector=f"spec.nodeName={node}")]

    return Snapshot(now, **views, every_pod_on=every_pod_on)
