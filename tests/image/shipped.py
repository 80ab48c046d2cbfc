"""The shipped DaemonSet and Deployment, run from the built image by a real kubelet, on a simulated HGX H100 board."""

import contextlib
import copy
import json
from pathlib import Path

from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import ApiError
from gpu_fabric.lab.hardware import SimulatedHost
from gpu_fabric.lab.processes import wait_for
from gpu_fabric.manifests.cluster import render
from gpu_fabric.spec import names
from gpu_fabric.spec.cluster import ClusterSpec
from tests.image.builder import IMAGE
from tests.kubelet import cgroups
from tests.kubelet.installation import make_board, vfio_nodes
from tests.kubelet.namespaces import running_node
from tests.kubelet.node import NODE

POOL = "hgx"
SHARED = {"mode": "shared-nvswitch", "driver": {"source": "host"}}

_SELECTOR = {"example.com/pool": POOL}
_WORKLOADS = ("DaemonSet", "Deployment")
_TIMEOUT_SECONDS = 150


def shipped_objects(**pool):
    return render(ClusterSpec.parse({"image": IMAGE, "pools": [{"name": POOL, "nodeSelector": _SELECTOR, **pool}]}))


def for_the_lab(workload, host_root, api_port):
    """The only changes: the simulated tree and its entry point, and the host's network for want of a pod network."""
    workload = copy.deepcopy(workload)
    pod = workload["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    pod["hostNetwork"] = True
    api = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(api_port)}
    container["env"] += [{"name": name, "value": value} for name, value in api.items()]
    if container["name"] == "agent":
        container["command"][:1] = ["python3", "-P", "-m", "gpu_fabric.cli.lab_main"]
        next(volume for volume in pod["volumes"] if volume["name"] == "host")["hostPath"]["path"] = str(host_root)
        # The runtime gives a privileged container the machine's sysfs, writable, unless something else is there.
        pod["volumes"].append({"name": "no-sysfs", "emptyDir": {}})
        container["volumeMounts"].append({"name": "no-sysfs", "mountPath": "/sys"})
    else:
        port = names.HTTP_PORT + 1  # on the host's network, the two would share one
        container["args"] = [argument.replace(f":{names.HTTP_PORT}", f":{port}") for argument in container["args"]]
        container["ports"][0]["containerPort"] = port
    return workload


def assert_confined(workload, host_root):
    """The last check before a workload is applied: its pods can reach no hardware but the simulated."""
    assert (host_root / ".gpu-fabric-lab").is_dir(), f"{host_root} is not a simulated host"
    pod = workload["spec"]["template"]["spec"]
    volumes = {volume["name"]: volume for volume in pod.get("volumes", [])}
    for volume in volumes.values():
        assert "hostPath" not in volume or volume["hostPath"]["path"] == str(host_root), f"{volume} is this machine's"
    for container in (*pod.get("initContainers", []), *pod["containers"]):
        if container.get("securityContext", {}).get("privileged"):
            mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in container.get("volumeMounts", [])}
            assert "emptyDir" in mounted.get("/sys", {}), f"{container['name']} would see this machine's /sys"


class Cluster:
    def __init__(self, node):
        self.node, self.api = node, node.api
        self.host = SimulatedHost(node.host_root)
        node.add_device_nodes(vfio_nodes(self.host))
        self.api.patch(kinds.NODE, NODE, {"metadata": {"labels": _SELECTOR}})

    def declare(self, **pool):
        """Apply the cluster with this pool, and return the pool's status once it is Ready."""
        for obj in shipped_objects(**pool):
            if obj["kind"] in _WORKLOADS:
                obj = for_the_lab(obj, self.host.root, self.node.plane.port)
                assert_confined(obj, self.host.root)
            wait_for(lambda obj=obj: self._apply(obj), f"{obj['kind']} to be accepted")
        return self.wait_for(self._ready_status, "the pool to be Ready")

    def wait_for(self, condition, what):
        """As the lab's, with the pods' logs added to a failure."""
        try:
            return wait_for(condition, what, _TIMEOUT_SECONDS)
        except Exception as error:
            error.add_note(json.dumps([pool.get("status") for pool in self.api.items(kinds.GPU_POOL)]))
            error.add_note(json.dumps([pod["status"] for pod in self.api.items(kinds.POD, names.DEFAULT_NAMESPACE)]))
            error.add_note(self.node.logs())
            raise

    def pod(self, component):
        """The component's pod, once its probes pass."""

        def ready():
            selector = f"{names.COMPONENT_LABEL}={component}"
            for pod in self.api.items(kinds.POD, names.DEFAULT_NAMESPACE, labelSelector=selector):
                passes = any(container["ready"] for container in pod["status"].get("containerStatuses", []))
                if passes and "deletionTimestamp" not in pod["metadata"]:
                    return pod
            return None

        return self.wait_for(ready, f"the {component}'s pod to be ready")

    def log(self, pod):
        return self.api.text(kinds.POD.path(pod["metadata"]["namespace"], pod["metadata"]["name"], "log"))

    def read(self, path):
        """A file as the node sees it."""
        return self.node.run("cat", path).stdout

    def cgroup(self, pod, controller):
        """The folder of the cgroup of the pod's one container."""
        container = pod["status"]["containerStatuses"][0]["containerID"].rpartition("/")[2]
        hierarchy = "/sys/fs/cgroup" if cgroups.is_v2() else f"/sys/fs/cgroup/*{controller}*"
        found = self.node.run("sh", "-c", f"ls -d {hierarchy}/kubepods/*/pod*/{container}")
        return Path(found.stdout.strip())

    def processes(self, pod):
        """The node's PIDs of everything in the pod's one container."""
        return self.read(self.cgroup(pod, "memory") / "cgroup.procs").split()

    def _ready_status(self):
        pool = self.api.get(kinds.GPU_POOL, POOL)
        status = pool.get("status", {})
        current = status.get("observedGeneration") == pool["metadata"]["generation"]
        assert not current or status["phase"] != "Failed"
        return current and status["phase"] == "Ready" and status

    def _apply(self, obj):
        try:
            return self.api.apply(obj)
        except ApiError as error:
            if error.code != 404:  # a new CRD takes a moment to be served
                raise
            return None


@contextlib.contextmanager
def running_cluster(archive):
    with running_node(make_board) as node:
        node.import_image(archive)
        yield Cluster(node)
