"""A cluster in memory for the reconciler: it applies writes as the API server would, and plays kubelets and agents."""

import contextlib
import functools
import itertools
import json
import pickle

from gpu_fabric.api.views.gpu_operator import OperandPodView
from gpu_fabric.controller.planning.deadlines import Deadlines
from gpu_fabric.controller.planning.reconciler import Reconciler
from gpu_fabric.controller.snapshot import Snapshot
from gpu_fabric.controller.sources import snapshot_sources
from gpu_fabric.kube import timestamps
from gpu_fabric.manifests.cluster import render
from gpu_fabric.manifests.common import revision_of
from gpu_fabric.spec import ClusterSpec, names

_KINDS = [source.kind.name for source in snapshot_sources("").values()]
_ANSWER = {"Serve": "Ready", "Observe": "Idle", "Drain": "Idle", "Release": "Released"}


def _copy(data):
    return pickle.loads(pickle.dumps(data))  # several times as fast as deepcopy


@functools.cache
def _rendered(cluster):
    return [obj for obj in render(ClusterSpec.parse(json.loads(cluster))) if obj["kind"] in _KINDS]


@contextlib.contextmanager
def rendered_anew():
    """For a test that edits our templates."""
    _rendered.cache_clear()
    try:
        yield
    finally:
        _rendered.cache_clear()


def snapshot_of(objects, now, *, brief=False, **more):
    """A snapshot of `objects`, which are by kind and then by name, through the views that the informers make."""
    views = {
        field: {name: source.view(obj) for name, obj in objects[source.kind.name].items()}
        for field, source in snapshot_sources("", brief=brief).items()
    }
    return Snapshot(now, now, **views, **more)


def merged(target, patch):
    if not isinstance(patch, dict):
        return patch
    result = dict(target) if isinstance(target, dict) else {}
    for key, value in patch.items():
        result.pop(key, None) if value is None else result.update({key: merged(result.get(key), value)})
    return result


class World:
    def __init__(self, *nodes):
        self.now = 1_800_000_000.0
        self.objects = {kind: {} for kind in _KINDS}
        self.reconciler = Reconciler(Deadlines(60))
        self.writes, self.events = [], []
        self.vms, self.foreign_pods = {}, {}
        self.fails = lambda node, pool: False
        self.understands = lambda agent, pool: True
        self.silent, self.blocked, self.mute_publishers = set(), set(), set()
        self.intents, self.refused = {}, {}
        self.out_of_service, self.warnings = set(), {}
        self.expected_faults, self.missing_kinds = set(), ()
        self._serial = itertools.count(1)
        for name in nodes:
            self.add_node(name)

    def add_node(self, name, **labels):
        metadata = {"name": name, "labels": {"pool": "a", **labels}}
        status = {"nodeInfo": {"bootID": "boot"}, "allocatable": {}}
        self.put({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "spec": {}, "status": status})
        self.set_ready(name, True)

    def set_ready(self, name, ready):
        condition = {"type": "Ready", "status": str(ready), "lastTransitionTime": timestamps.stamp(self.now)}
        self.objects["Node"][name]["status"]["conditions"] = [condition]

    def publish_slice(self, node, devices):
        spec = {"nodeName": node, "pool": {"name": node}, "devices": devices}
        self.objects["ResourceSlice"].pop(node, None)
        self.put(
            {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice", "metadata": {"name": node}, "spec": spec}
        )

    def declare(self, *pools, image="image:1", only=None, **keys):
        """As `pulumi up` creates and updates; `only` limits it to some kinds. `keys` are the cluster's."""
        pools = [{"name": "a", "nodeSelector": {"pool": "a"}} | pool for pool in pools]
        self.now += 1
        for obj in _copy(_rendered(json.dumps({"image": image, "pools": pools, **keys}))):
            if obj["kind"] in (only or _KINDS):
                before = self.objects[obj["kind"]].get(obj["metadata"]["name"], {"metadata": {}})
                self.put(before | obj | {"metadata": before["metadata"] | obj["metadata"]})
        return self

    def put(self, obj):
        store, metadata = self.objects[obj["kind"]], obj["metadata"]
        before = store.get(metadata["name"])
        if before is None:
            metadata |= {
                "uid": str(next(self._serial)),
                "generation": 1,
                "creationTimestamp": timestamps.stamp(self.now),
            }
        elif before.get("spec") != obj.get("spec"):
            metadata["generation"] += 1
        metadata["resourceVersion"] = str(next(self._serial))
        store[metadata["name"]] = obj
        if "deletionTimestamp" in metadata and not metadata.get("finalizers"):
            del store[metadata["name"]]

    def delete(self, kind, name):
        self.put(merged(self.objects[kind][name], {"metadata": {"deletionTimestamp": "now"}}))

    def step(self):
        """One pass of the controller, then one of everyone else. Returns whether anything changed."""
        before = pickle.dumps(self.objects)
        snapshot = snapshot_of(
            pickle.loads(before),
            self.now,
            brief=True,
            missing_kinds=self.missing_kinds,
            every_pod_on=lambda node: [OperandPodView.of(pod) for pod in self._other_pods(node)],
        )
        result = self.reconciler.reconcile(snapshot, self.refused)
        for subject in result.faults.keys() - self.expected_faults:
            raise result.faults[subject]
        for write in itertools.chain(*result.shared, *result.nodes, *result.reports, *result.progress_reports):
            self._apply(write)
        for name in self.objects["Node"]:
            if self.objects["Node"][name]["status"]["conditions"][0]["status"] == "True":
                self._run_agent(name)
                self._run_daemon_sets(name)
                self._run_publishers(name)
        return self.objects != pickle.loads(before)

    def settle(self, invariant=lambda: None):
        for _ in range(400):
            changed = self.step()
            invariant()
            if not changed:
                return self
        raise AssertionError(f"the controller does not come to rest: {self.writes[-6:]}")

    def status(self, pool="a"):
        return self.objects["GpuPool"][pool]["status"]

    def labels(self, node):
        return self.objects["Node"][node]["metadata"]["labels"]

    def taints(self, node):
        return [taint["key"] for taint in self.objects["Node"][node]["spec"].get("taints", ())]

    def spec(self, node):
        return self.objects["GpuNode"][node]["spec"]

    def pods(self, node, *components):
        on_node = [pod for pod in self.objects["Pod"].values() if pod["spec"]["nodeName"] == node]
        return [pod for pod in on_node if pod["metadata"]["labels"][names.COMPONENT_LABEL] in components]

    def unavailable(self):
        """Nodes that offer nothing, going by what their agents say and not by the controller's bookkeeping."""
        return [
            name
            for name, obj in self.objects["GpuNode"].items()
            if obj.get("status", {}).get("phase") != "Ready" or not self.pods(name, "agent")
        ]

    def annotate(self, node, annotations):
        self.put(merged(self.objects["Node"][node], {"metadata": {"annotations": annotations}}))

    def _other_pods(self, node):
        yield from self.foreign_pods.get(node, [])
        for namespace, _, name in (each.partition("/") for each in self.vms.get(node, [])):
            containers = [{"resources": {"limits": {"gpu-fabric.io/a": "1"}}}]
            yield {"metadata": {"namespace": namespace, "name": name}, "spec": {"containers": containers}}

    def _apply(self, write):
        if write.kind.name == "Event":
            self.events.append(write.body["message"])
            return
        if (write.kind.name, write.name) in self.refused:
            return
        self.writes.append(write)
        store = self.objects[write.kind.name]
        if write.body.get("propagationPolicy") == "Orphan":
            for pod in self.objects["Pod"].values():
                if pod["metadata"].get("ownerReferences") == [{"uid": write.uid}]:
                    del pod["metadata"]["ownerReferences"]
        elif write.verb == "delete":
            store.pop(write.name, None)
        elif write.verb == "create":
            self.put(_copy(write.body))
        elif write.name in store:
            changes = {"status": {"status": write.body.get("status")}, "replace": write.body}.get(write.verb)
            self.put(_copy(store[write.name] | changes if changes else merged(store[write.name], write.body)))

    def _run_daemon_sets(self, node):
        """Our admission policy keeps Kubernetes from deleting a driver's pod."""
        owners = [[{"uid": each["metadata"]["uid"]}] for each in self.objects["DaemonSet"].values()]
        for pod in self.pods(node, "dra-driver", "device-plugin"):
            if pod["metadata"].get("ownerReferences") not in (None, *owners):
                del self.objects["Pod"][pod["metadata"]["name"]]
        for name, daemon_set in self.objects["DaemonSet"].items():
            if "deletionTimestamp" in daemon_set["metadata"]:
                continue
            template, key = daemon_set["spec"]["template"], f"{name}-{node}"
            owner = {"ownerReferences": [{"uid": daemon_set["metadata"]["uid"]}]}
            if not template["spec"]["nodeSelector"].items() <= self.labels(node).items():
                if template["metadata"]["labels"][names.COMPONENT_LABEL] != "driver":
                    self.objects["Pod"].pop(key, None)
            elif key in self.objects["Pod"]:
                self.objects["Pod"][key]["metadata"] |= owner
            else:
                metadata = _copy(template["metadata"]) | {"name": key, "namespace": "gpu-fabric"} | owner
                containers = [{"env": each["env"]} for each in template["spec"]["containers"]]
                spec = {"nodeName": node, "containers": _copy(containers)}
                status = {"conditions": [{"type": "Ready", "status": "True"}]}
                self.put({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec, "status": status})

    def _run_publishers(self, node):
        if node in self.mute_publishers:
            return
        self.objects["Node"][node]["status"]["allocatable"]["nvidia.com/gpu"] = str(
            8 * len(self.pods(node, "device-plugin"))
        )
        if self.pods(node, "dra-driver") and node not in self.objects["ResourceSlice"]:
            self.publish_slice(node, [{"name": "gpu-0"}])

    def _run_agent(self, node):
        obj, agents = self.objects["GpuNode"].get(node), self.pods(node, "agent")
        if obj is None or not agents or node in self.silent:
            return
        intent, vms = obj["spec"]["intent"], self.vms.get(node, [])
        history = self.intents.setdefault(node, [])
        history += [intent] if history[-1:] != [intent] else []
        phase, reason = _ANSWER[intent], "Fine"
        if intent != "Serve" and vms:
            phase, reason = "Blocked", "WorkloadsRunning"
        elif intent == "Serve" and not self.understands(agents[0], obj["spec"]["pool"]):
            phase, reason, vms = "Failed", "SpecNotUnderstood", []
        elif intent == "Serve" and node in self.out_of_service:
            phase, reason = "Blocked", "NoGpuInService"
        elif intent == "Serve" and node in self.blocked:
            phase, reason = "Blocked", "ForeignPublisher"
        elif intent == "Serve" and self.fails(node, obj["spec"]["pool"]):
            phase, reason = "Failed", "NoIommu"
        obj["status"] = {
            "observedGeneration": obj["metadata"]["generation"],
            "bootId": self.objects["Node"][node]["status"]["nodeInfo"]["bootID"],
            "agentRevision": revision_of(agents[0]),
            "phase": phase,
            "reason": reason,
            "message": ", ".join(vms),
            "gpus": 8,
            "workloads": list(vms),
            "warnings": self.warnings.get(node, []),
        }
