"""Clusters in memory, with GPUs, holders and pods, brought to rest by the real reconciler."""

import copy
import functools

from gpu_fabric.api.views.base import View
from gpu_fabric.api.views.dra import ClaimView
from gpu_fabric.api.views.kubevirt import InstanceView, MachineView
from gpu_fabric.api.views.tenant_pod import EventView, TenantPodView
from gpu_fabric.controller.evaluation import evaluate
from gpu_fabric.insight.cluster import Cluster, Workload
from gpu_fabric.insight.explanation import explain_node, explain_pool
from gpu_fabric.insight.overview import overview
from gpu_fabric.insight.workloads import explain_workload
from gpu_fabric.manifests.installation.workloads import controller_deployment
from gpu_fabric.spec import ClusterSpec, names
from tests.controller.world import World, snapshot_of

GPU = "gpu-fabric.io/a"
SHARED = {"fabricManager": {"mode": "shared-nvswitch"}}
BY_DRA = SHARED | {"devicePlugin": {"enabled": False}, "dra": {"enabled": True}}
ADDRESSES = [f"0000:{bus}0:00.0" for bus in range(1, 9)]
PARTITIONS = [ADDRESSES[first : first + size] for size in (8, 4, 2, 1) for first in range(0, 8, size)]
SINCE = "2027-01-15T08:00:00Z"


def faulty(reason="GpuUnreachable", message="Power-cycle the node."):
    return {"state": "faulty", "reason": reason, "message": message}


def cordoned(words="ticket 7"):
    return {"state": "cordoned", "reason": "GpuCordoned", "message": words}


def pod(limits=None, name="vm", status=None, **spec):
    container = {"name": "main", "resources": {"limits": {key: str(value) for key, value in (limits or {}).items()}}}
    scheduled = {"type": "PodScheduled", "status": "False", "message": "0/2 nodes are available"}
    return {
        "metadata": {"name": name, "namespace": "team", "uid": name},
        "spec": {"containers": [container], **spec},
        "status": status or {"phase": "Pending", "conditions": [scheduled]},
    }


@functools.cache
def _controller_pod_spec(manage_kubevirt):
    installation = ClusterSpec.parse({"image": "image:1", "kubevirt": {"manage": manage_kubevirt}})
    return controller_deployment(installation)["spec"]["template"]["spec"] | {"nodeName": "control"}


class Scene(World):
    """`held` is by node, then by pod: its limits, and the indexes of its GPUs.

    `out` is by node, then by a GPU's index: what its agent reports of it. Agents in `old` are of the first release, and
    nodes in `partly` offer GPUs whatever their phase.
    """

    def __init__(self, *nodes):
        super().__init__(*nodes)
        self.controller_ready = self.manage_kubevirt = True
        self.allocatable = {GPU: 8}
        self.held, self.claims, self.slices, self.kubevirts, self.device_classes = {}, {}, {}, {}, {}
        self.out, self.old, self.partly = {}, set(), set()

    def all_objects(self):
        objects = copy.deepcopy(self.objects) | {"KubeVirt": self.kubevirts}
        objects["ResourceSlice"] |= self.slices
        objects["Pod"]["controller"] = {
            "metadata": {
                "name": "controller",
                "namespace": "gpu-fabric",
                "labels": {names.COMPONENT_LABEL: "controller"},
            },
            "spec": _controller_pod_spec(self.manage_kubevirt),
            "status": {"conditions": [{"type": "Ready", "status": str(self.controller_ready)}]},
        }
        for name, gpu_node in objects["GpuNode"].items():
            if status := gpu_node.get("status"):
                offered = self.allocatable if status["phase"] == "Ready" or name in self.partly else {}
                objects["Node"][name]["status"]["allocatable"] |= {key: str(n) for key, n in offered.items()}
                offered = {key: n for key, n in offered.items() if not key.endswith("-slots")}  # it has no plugin
                gpu_node["status"] = self._hardware(name) | {"offered": offered} | status
        return objects

    def cluster(self):
        claims = {key: ClaimView.of(each) for key, each in self.claims.items()}
        classes = {key: View.of(each) for key, each in self.device_classes.items()}
        return Cluster(snapshot_of(self.all_objects(), self.now), claims, classes)

    def overview(self):
        cluster = self.cluster()
        return overview(cluster, evaluate(cluster.snapshot))

    def node(self, name):
        cluster = self.cluster()
        return explain_node(cluster.snapshot.nodes[name], cluster, evaluate(cluster.snapshot))

    def pool(self, name="a"):
        cluster = self.cluster()
        evaluation = evaluate(cluster.snapshot)
        return explain_pool(evaluation.pools[name], cluster, evaluation)

    def explain(self, subject=None, machine=None, instance=None, warnings=()):
        placed = [
            pod(limits, name, nodeName=node) for node, pods in self.held.items() for name, (limits, _) in pods.items()
        ]
        cluster = self.cluster()
        workload = Workload(
            subject and TenantPodView.of(subject),
            machine and MachineView.of(machine),
            instance and InstanceView.of(instance),
            list(map(EventView.of, warnings)),
            lambda: map(TenantPodView.of, placed),
        )
        return explain_workload(workload, cluster, evaluate(cluster.snapshot))

    def _hardware(self, node):
        pods = self.held.get(node, {})
        holders = {ADDRESSES[index]: f"team/{name}" for name, (_, indexes) in pods.items() for index in indexes}
        active = [[ADDRESSES[index] for index in indexes] for _, indexes in pods.values()]
        gpu = {"id": "10de:2330", "kind": "gpu", "driver": "vfio-pci", "selected": True}
        devices = [gpu | {"address": address, "holder": holders.get(address)} for address in ADDRESSES]
        for index, device in enumerate(devices):
            if node not in self.old:
                device |= {"state": "held" if device["holder"] else "free", "since": SINCE}
                for note in self.spec(node).get("cordons", ()):
                    device |= cordoned(note.get("reason", "")) if note["address"] == device["address"] else {}
            device |= self.out.get(node, {}).get(index, {})
        return {
            "devices": devices,
            "fabric": {
                "partitions": [
                    {"id": n, "addresses": each, "active": each in active} for n, each in enumerate(PARTITIONS)
                ]
            },
        }
