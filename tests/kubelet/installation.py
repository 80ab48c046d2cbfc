"""gpu-fabric on the real kubelet's node, whose hardware is a simulated H100 board.

The agent and the controller run as processes, with the tokens of stand-in pods that the shipped manifests place.
"""

import copy
import os
import sys
from pathlib import Path

from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import ApiError
from gpu_fabric.lab.hardware import SimulatedHost
from gpu_fabric.lab.nvidia import SimulatedNvidia
from gpu_fabric.lab.processes import free_ports, wait_for
from gpu_fabric.manifests.cluster import render
from gpu_fabric.spec import names
from gpu_fabric.spec.cluster import ClusterSpec
from tests.kubelet.node import NODE
from tests.kubelet.workload import IMAGE

POOL = "hgx"
_BOOT_ID = "proc/sys/kernel/random/boot_id"
_SELECTOR = {"example.com/pool": POOL}


def make_board(root):
    host = SimulatedHost.create(root, "hgx-h100")
    SimulatedNvidia(host).install_on_host()
    # The controller believes a status only while its boot ID is the one that the kubelet reports.
    host.path(_BOOT_ID).write_text(Path("/", _BOOT_ID).read_text())


def vfio_nodes(host):
    """Every path that a grant on this simulated host can name."""
    devices = host.layout.devices
    cdevs = (f"/dev/vfio/devices/vfio{number}" for number in range(len(devices)))
    return ["/dev/vfio/vfio", *(f"/dev/vfio/{device.group}" for device in devices), *cdevs]


class Installation:
    def __init__(self, node):
        self.node, self.api = node, node.api
        self.host = SimulatedHost(node.host_root)
        self.nvidia = SimulatedNvidia(self.host)
        self._processes = {}
        self._pool = None
        node.add_device_nodes(vfio_nodes(self.host))
        self.api.patch(kinds.NODE, NODE, {"metadata": {"labels": _SELECTOR}})

    def declare(self, **pool):
        """Apply a cluster with this pool, and wait until the node serves it."""
        if pool != self._pool:
            self._pool = pool
            declared = {"image": IMAGE, "pools": [{"name": POOL, "nodeSelector": _SELECTOR, **pool}]}
            generation = self.gpu_node().get("metadata", {}).get("generation", 0) if self._processes else 0
            for obj in render(ClusterSpec.parse(declared)):
                wait_for(lambda obj=obj: self._apply(_with_stand_in(obj)), f"{obj['kind']} to be accepted", 30)
            for component in ("controller", "agent"):
                if component not in self._processes:
                    self.start(component)
            wait_for(lambda: self.gpu_node().get("metadata", {}).get("generation", 0) > generation, "the new spec")
        self.await_phase("Ready")

    def forget_pool(self):
        """Once the pool has been deleted, its agent's pod has gone. The next `declare` starts afresh."""
        self.kill("agent")
        self._pool = None

    def start(self, component):
        selector = {"labelSelector": f"{names.COMPONENT_LABEL}={component}", "fieldSelector": "status.phase=Running"}
        pod = wait_for(lambda: self.api.items(kinds.POD, names.DEFAULT_NAMESPACE, **selector), f"the {component}")[0]
        plane = self.node.plane
        kubeconfig = plane.write_kubeconfig(self.node.folder / f"{component}.kubeconfig", plane.pod_token(pod))
        flags = [f"--pod={pod['metadata']['name']}", f"--listen=127.0.0.1:{free_ports(1)[0]}"]
        if component == "agent":
            revision = pod["metadata"]["annotations"][names.REVISION_ANNOTATION]
            flags += [f"--node={NODE}", f"--revision={revision}", f"--host-root={self.host.root}"]
        self._processes[component] = plane.processes.start(
            [sys.executable, "-m", "gpu_fabric.cli.lab_main", component, *flags],
            self.node.folder / f"{component}.log",
            os.environ | {"KUBECONFIG": str(kubeconfig)},
        )

    def kill(self, component):
        process = self._processes.pop(component)
        process.kill()
        process.wait()

    def log(self, name):
        return (self.node.folder / f"{name}.log").read_text(errors="replace")

    def gpu_node(self):
        return self.api.get(kinds.GPU_NODE, NODE) or {}

    def await_phase(self, phase, reason=None):
        def reached():
            gpu_node = self.gpu_node()
            status = gpu_node.get("status", {})
            current = status and status["observedGeneration"] == gpu_node["metadata"]["generation"]
            assert not current or phase == "Failed" or status["phase"] != "Failed", status["message"]
            return current and status["phase"] == phase and reason in (None, status["reason"]) and status

        return wait_for(reached, f"the node to be {phase}")

    def _apply(self, obj):
        try:
            return self.api.apply(obj)
        except ApiError as error:
            if error.code != 404:  # a new CRD takes a moment to be served
                raise
            return None


def _with_stand_in(obj):
    if obj["kind"] not in ("DaemonSet", "Deployment"):
        return obj
    obj = copy.deepcopy(obj)
    pod = obj["spec"]["template"]["spec"]
    pod |= {"containers": [{"name": "main", "image": IMAGE, "imagePullPolicy": "Never"}], "hostNetwork": True}
    pod.pop("volumes", None)
    return obj
