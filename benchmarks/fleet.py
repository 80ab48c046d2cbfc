"""Many nodes in one process: a kubelet that only reports, and a real agent loop for each node.

Each agent has its own token, connection and watch. What its host would answer is replayed from one real convergence
of a simulated H100 board, since real nodes do that work side by side and not on the control plane's cores.
"""

import contextlib
import json
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

from gpu_fabric.agent import loop
from gpu_fabric.agent.node import Node
from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import Api, ApiError
from gpu_fabric.lab.device_manager import DeviceManager
from gpu_fabric.lab.hardware import SimulatedHost
from gpu_fabric.lab.node import LabNode
from gpu_fabric.lab.pod import Pod
from gpu_fabric.manifests.common import revision_of
from gpu_fabric.spec import names
from gpu_fabric.spec.node import GpuNodeSpec

LABELS = {"example.com/pool": "hgx"}
THREADS = 8


def record(folder, pool):
    """The distinct observations of one real convergence, and its patches of the Node."""
    host = SimulatedHost.create(folder, "hgx-h100")
    kubelet = DeviceManager(host.root)
    kubelet.start()
    kubelet.admit(
        {"metadata": {"namespace": "ns", "name": "agent", "uid": "1"}, "spec": {"containers": [{"name": "agent"}]}}
    )
    patches, passes = [], {}
    node = Node(host, folder / "state", pod="ns/agent", patch_status=patches.append, wake=lambda: None)
    while not passes or list(passes.values())[-1].phase != "Ready":
        seen = node.converge(GpuNodeSpec.parse({"pool": pool, "intent": "Serve"}))
        assert seen.phase in ("Converging", "Ready"), seen.obstacle
        passes[seen.phase, seen.obstacle] = seen
        time.sleep(0.5)
    node.close()
    kubelet.stop()
    return list(passes.values()), list(patches)


class Fleet:
    def __init__(self, plane, count, pool):
        self._plane, self._agents, self._pods = plane, [], {}
        self._workers = ThreadPoolExecutor(THREADS)
        passes, patches = record(plane.folder.parent / "recorded", pool)

        class Replay:
            def __init__(self, _host, _state_dir, *, pod, patch_status, wake):
                self._left, self._patches, self._patch = list(passes), list(patches), patch_status

            def converge(self, _spec):
                while self._patches:
                    self._patch(self._patches.pop(0))
                return self._left.pop(0) if len(self._left) > 1 else self._left[0]

            def close(self):
                pass

        self._replaying = mock.patch.object(loop, "Node", Replay)
        self._replaying.start()
        self._control = LabNode(plane.api, "control", None)
        self._control.register({}, [])
        nodes = [f"hgx-{index}" for index in range(count)]
        list(self._workers.map(self._add_node, nodes))
        # Only now, or Kubernetes would catch up on the cluster's size, with a write a node, while the pool converges.
        list(self._workers.map(self._taint, nodes))
        self._clients = {name: self._client(name) for name in nodes}
        threading.Thread(target=self._watch_pods, daemon=True).start()

    @property
    def controller(self):
        return next(pod for pod in self._pods.values() if pod)

    def close(self):
        for agent in self._agents:
            agent.stop()
        self._replaying.stop()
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

    def _client(self, node):
        """Made ahead, as starting a process is the node's work. Like a pod's, it reads its token on connecting."""
        kubeconfig = self._plane.write_kubeconfig(self._plane.folder / f"{node}.json", "")
        config = json.loads(kubeconfig.read_text())
        config["users"][0]["user"] = {"tokenFile": f"{node}.token"}
        kubeconfig.write_text(json.dumps(config))
        return Api(kubeconfig, manager=names.AGENT)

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
                        if not on_control:
                            self._workers.submit(self._start_agent, pod)

    def _start_agent(self, pod):
        name, namespace, node = pod["metadata"]["name"], pod["metadata"]["namespace"], pod["spec"]["nodeName"]
        (self._plane.folder / f"{node}.token").write_text(self._plane.pod_token(pod))
        identity = loop.Identity(node, f"{namespace}/{name}", revision_of(pod))
        host = types.SimpleNamespace(boot_id=lambda: "boot")
        agent = loop.Agent(self._clients[node], host, Path(), identity)
        self._agents.append(agent)
        threading.Thread(target=agent.run, args=(lambda: None,), daemon=True).start()
        running = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
        self._plane.api.patch(kinds.POD, name, {"status": running}, namespace, "status")
