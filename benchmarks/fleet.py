"""Many nodes: for each, a kubelet that only reports, and a real agent loop."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor

from benchmarks.agents import AgentProcess, record
from gpu_fabric.agent.loop import Identity
from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import ApiError
from gpu_fabric.lab.node import LabNode
from gpu_fabric.lab.pod import Pod
from gpu_fabric.manifests.common import revision_of
from gpu_fabric.spec import names

LABELS = {"example.com/pool": "hgx"}
THREADS = 8
# The same at every size, or an agent would cost more in a large cluster, through the heap and the lock that it shares.
AGENTS_A_PROCESS = 100


class Fleet:
    def __init__(self, plane, count, pool):
        self._plane, self._process_by_node, self._pods = plane, {}, {}
        self._workers = ThreadPoolExecutor(THREADS)
        recording = record(plane.folder.parent / "recorded", pool)
        self._control = LabNode(plane.api, "control", None)
        self._control.register({}, [])
        nodes = [f"hgx-{index}" for index in range(count)]
        list(self._workers.map(self._add_node, nodes))
        # Only now, or Kubernetes would catch up on the cluster's size, with a write a node, while the pool converges.
        list(self._workers.map(self._taint, nodes))
        for first in range(0, count, AGENTS_A_PROCESS):
            kubeconfigs = {node: self._kubeconfig(node) for node in nodes[first : first + AGENTS_A_PROCESS]}
            self._process_by_node |= dict.fromkeys(kubeconfigs, AgentProcess(kubeconfigs, recording))
        for process in set(self._process_by_node.values()):
            process.await_prepared()
        threading.Thread(target=self._watch_pods, daemon=True).start()

    @property
    def controller(self):
        return next(pod for pod in self._pods.values() if pod)

    def close(self):
        for process in set(self._process_by_node.values()):
            process.close()
        self.controller.cut_power()

    def _add_node(self, name):
        room = {"cpu": "224", "memory": "2Ti", "pods": "110"}
        status = {"capacity": room, "allocatable": room, "nodeInfo": {"bootID": "boot"}}
        status["conditions"] = [{"type": "Ready", "status": "True"}]
        self._plane.api.create(
            {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": LABELS}, "status": status}
        )

    def _taint(self, name):
        self._plane.api.patch(
            kinds.NODE, name, {"spec": {"taints": [{"key": names.STARTUP_TAINT, "effect": "NoSchedule"}]}}
        )

    def _kubeconfig(self, node):
        """Like a pod's client, one made from this reads its token on connecting."""
        kubeconfig = self._plane.write_kubeconfig(self._plane.folder / f"{node}.json", "")
        config = json.loads(kubeconfig.read_text())
        config["users"][0]["user"] = {"tokenFile": f"{node}.token"}
        kubeconfig.write_text(json.dumps(config))
        return kubeconfig

    def _watch_pods(self):
        version = next(self._plane.api.pages(kinds.POD))["metadata"]["resourceVersion"]
        with contextlib.suppress(ApiError):  # the server has gone
            while True:
                for event, pod in self._plane.api.watch(kinds.POD, version, fieldSelector="spec.nodeName!="):
                    version = pod["metadata"]["resourceVersion"]
                    if event == "ADDED" and pod["metadata"]["uid"] not in self._pods:
                        on_control = pod["spec"]["nodeName"] == "control"
                        self._pods[pod["metadata"]["uid"]] = (
                            Pod(pod, self._control, self._plane) if on_control else None
                        )
                        if not on_control:  # every node has a kubelet of its own, which waits for no other
                            threading.Thread(target=self._start_agent, args=[pod], daemon=True).start()

    def _start_agent(self, pod):
        name, namespace, node = pod["metadata"]["name"], pod["metadata"]["namespace"], pod["spec"]["nodeName"]
        (self._plane.folder / f"{node}.token").write_text(self._plane.pod_token(pod))
        self._process_by_node[node].start_agent(Identity(node, f"{namespace}/{name}", revision_of(pod)))
        running = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
        self._plane.api.patch(kinds.POD, name, {"status": running}, namespace, "status")
