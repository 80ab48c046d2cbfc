"""The lab: a real control plane, and simulated nodes whose kubelet starts our pods as processes."""

import contextlib
import signal
import threading
from collections.abc import Iterator, Mapping, Sequence

from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import ApiError, Object
from gpu_fabric.kube.informer import Informer
from gpu_fabric.lab.control_plane import ControlPlane, running_control_plane
from gpu_fabric.lab.hardware import SimulatedHost
from gpu_fabric.lab.kubevirt import running_kubevirt
from gpu_fabric.lab.node import LabNode
from gpu_fabric.lab.pod import Pod
from gpu_fabric.spec import names

CONTROL_NODE = "control"
MACHINE_LABEL = "example.com/machine"
POOL_LABEL = "example.com/pool"

# Keeps the controller off the nodes that tests reboot and cut off.
_PREFER_CONTROL_NODE = {"key": "example.com/gpu-node", "effect": "PreferNoSchedule"}


class Lab:
    def __init__(self, plane: ControlPlane) -> None:
        self.plane = plane
        self.api = plane.api
        self.folder = plane.folder.parent
        self.nodes: dict[str, LabNode] = {}
        self._pods: dict[str, Pod] = {}
        self._lock = threading.RLock()
        self._informer = Informer(self.api, kinds.POD, self._sync)
        self._register(LabNode(self.api, CONTROL_NODE, None), {}, [])
        self._informer.start()

    def add_node(
        self,
        name: str,
        machine: str,
        labels: Mapping[str, str] = {},
        *,
        taints: Sequence[Object] = (),
        iommu: bool = True,
        nvidia_driver: bool = True,
        vfio_ids: Sequence[str] = (),
        kubelet_dir: str = names.KUBELET_DIR,
    ) -> LabNode:
        host = SimulatedHost.create(self.folder / "n" / name, machine, iommu, nvidia_driver, vfio_ids=vfio_ids)
        host.kubelet_dir = kubelet_dir
        node = LabNode(self.api, name, host)
        self._register(node, {MACHINE_LABEL: machine, **labels}, [_PREFER_CONTROL_NODE, *taints])
        return node

    def label(self, name: str, labels: Mapping[str, str | None]) -> None:
        self.api.patch(kinds.NODE, name, {"metadata": {"labels": dict(labels)}})

    def set_reachable(self, name: str, reachable: bool) -> None:
        """A node that is cut off keeps its VMs, but nothing on it runs a step or hears of a change."""
        node = self.nodes[name]
        node.online.set() if reachable else node.online.clear()
        for pod in self.pods(node=name):
            pod.signal(signal.SIGCONT if reachable else signal.SIGSTOP)
        node.announce(ready=reachable)

    def reboot(self, name: str, *, iommu: bool | None = None) -> None:
        """A DaemonSet's pods start again. Any other pod has failed."""
        node = self.nodes[name]
        with self._lock:
            node.announce(ready=False)
            for pod in self._cut_power(node):
                if not any(owner["kind"] == "DaemonSet" for owner in pod.obj["metadata"].get("ownerReferences", ())):
                    failed = {"status": {"phase": "Failed", "reason": "Terminated"}}
                    try:
                        self._informer.remember(self.api.patch(kinds.POD, pod.name, failed, pod.namespace, "status"))
                    except ApiError as error:
                        if error.code != 404:  # or it has just been deleted
                            raise
            node.restart_hardware(iommu)
            node.announce(ready=True)
            node.online.set()
            self._sync()

    def pods(self, component: str | None = None, node: str | None = None) -> list[Pod]:
        with self._lock:
            return [
                pod
                for pod in self._pods.values()
                if node in (None, pod.node.name)
                and component in (None, pod.obj["metadata"].get("labels", {}).get(names.COMPONENT_LABEL))
            ]

    def start_workload(self, name: str, limits: Mapping[str, object], node: str | None = None) -> None:
        """A pod in the default namespace that holds whatever it is granted, as a VM would."""
        spec = {
            "containers": [
                {"name": "compute", "image": "vm", "resources": {"limits": {k: str(v) for k, v in limits.items()}}}
            ],
            "nodeSelector": {"kubernetes.io/hostname": node} if node else {},
            "restartPolicy": "Never",
        }
        self.api.create(
            {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "namespace": "default"}, "spec": spec}
        )

    def workload_phase(self, name: str) -> str | None:
        """None once it has gone."""
        pod = self.api.get(kinds.POD, name, "default")
        return str(pod["status"]["phase"]) if pod else None

    def stop_workload(self, name: str) -> None:
        self.api.delete(kinds.POD, name, "default")

    def close(self) -> None:
        self._informer.stop()
        with self._lock:
            nodes, self.nodes = self.nodes, {}
            for node in nodes.values():
                self._cut_power(node)
                node.close()

    def _register(self, node: LabNode, labels: Mapping[str, str], taints: Sequence[Object]) -> None:
        with self._lock:
            self.nodes[node.name] = node
            node.register(labels, taints)

    def _cut_power(self, node: LabNode) -> list[Pod]:
        pods = [self._pods.pop(uid) for uid, pod in list(self._pods.items()) if pod.node is node]
        for pod in pods:
            pod.cut_power()
        return pods

    def _sync(self) -> None:
        with self._lock:
            bound = {
                o["metadata"]["uid"]: o
                for o in self._informer.objects().values()
                if o["spec"].get("nodeName") in self.nodes
            }
            for uid, obj in bound.items():
                if uid not in self._pods:
                    self._pods[uid] = Pod(obj, self.nodes[obj["spec"]["nodeName"]], self.plane)
                if "deletionTimestamp" in obj["metadata"]:
                    self._pods[uid].end()
            for uid in self._pods.keys() - bound.keys():
                self._pods.pop(uid).end()


@contextlib.contextmanager
def running_lab(api_flags: Sequence[str] = (), *, kubevirt: bool = False) -> Iterator[Lab]:
    """With `kubevirt`, a simulated KubeVirt gives each VirtualMachine its instance and launcher pod."""
    with (
        running_control_plane(own_accounts=True, api_flags=api_flags) as plane,
        contextlib.closing(Lab(plane)) as lab,
        running_kubevirt(plane.api) if kubevirt else contextlib.nullcontext(),
    ):
        yield lab
