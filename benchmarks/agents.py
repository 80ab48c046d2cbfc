"""Real agent loops that share a process, each with its own token, connection and watch.

What an agent's host would answer is replayed from one real convergence of a simulated H100 board, since real nodes do
that work side by side and not on the control plane's cores.
"""

import logging
import multiprocessing
import threading
import time
import types
from pathlib import Path
from unittest import mock

from gpu_fabric.agent import loop
from gpu_fabric.agent.node import Node
from gpu_fabric.api.gpu_node import GpuNodeSpec
from gpu_fabric.clock import Clock
from gpu_fabric.kube.api import Api
from gpu_fabric.lab.device_manager import DeviceManager
from gpu_fabric.lab.hardware import SimulatedHost
from gpu_fabric.spec import names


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


class AgentProcess:
    def __init__(self, kubeconfig_by_node, recording):
        context = multiprocessing.get_context("spawn")
        self._identities, self._prepared = context.SimpleQueue(), context.Event()
        arguments = (kubeconfig_by_node, recording, self._identities, self._prepared)
        self._process = context.Process(target=_serve, args=arguments, daemon=True)
        self._process.start()

    def await_prepared(self):
        assert self._prepared.wait(300), "a process of agents did not start"

    def start_agent(self, identity):
        self._identities.put(identity)

    def close(self):
        self._process.kill()
        self._process.join()


def _serve(kubeconfig_by_node, recording, identities, prepared):
    logging.disable(logging.WARNING)  # every agent would report the end of its server
    passes, patches = recording

    class Replay:
        def __init__(self, _host, _state_dir, *, patch_status, **_):
            self._left, self._patches, self._patch = list(passes), list(patches), patch_status

        def recall(self, _report):
            pass

        def converge(self, _spec):
            while self._patches:
                self._patch(self._patches.pop(0))
            return self._left.pop(0) if len(self._left) > 1 else self._left[0]

        def close(self):
            pass

    # Made ahead, as starting a process is the node's work.
    clients = {node: Api(kubeconfig, manager=names.AGENT) for node, kubeconfig in kubeconfig_by_node.items()}
    host = types.SimpleNamespace(boot_id=lambda: "boot", clock=Clock())
    prepared.set()
    with mock.patch.object(loop, "Node", Replay):
        for identity in iter(identities.get, None):
            agent = loop.Agent(clients[identity.node], host, Path(), identity)
            threading.Thread(target=agent.run, args=(lambda: None,), daemon=True).start()
