"""An agent's memory, threads and descriptors while its kubelet keeps restarting, beside the first release's agent.

Usage: python -m benchmarks.restarts [--restarts 1000]

The two agents run side by side as plain processes, each on a simulated H100 board in shared mode, against a real API
server. The simulated kubelet is restarted as soon as it has the whole offer again. Each row is read after 20 s of rest.
"""

import argparse
import contextlib
import os
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import ApiError
from gpu_fabric.lab.control_plane import running_control_plane
from gpu_fabric.lab.device_manager import DeviceManager
from gpu_fabric.lab.processes import free_ports, wait_for
from gpu_fabric.manifests.installation import crds
from tests.compatibility import release

_FABRIC_MANAGER = {"mode": "shared-nvswitch", "driver": {"source": "host"}}
_POOL = {"name": "hgx", "nodeSelector": {"example.com/pool": "hgx"}, "fabricManager": _FABRIC_MANAGER}
_OFFER = {f"gpu-fabric.io/hgx-x{size}": 8 for size in (1, 2, 4, 8)}
_AGENT_POD = {"metadata": {"name": "agent", "namespace": "gpu-fabric"}, "spec": {"containers": [{"name": "agent"}]}}
_MAKE_HOST = "import sys, gpu_fabric.lab.hardware as lab; lab.SimulatedHost.create(sys.argv[1], 'hgx-h100')"
_GIVE_UP_SECONDS = 30
_SETTLING_SECONDS = 20


class Contender:
    """One agent's process, from a source `tree`, on a simulated board of that tree's making."""

    def __init__(self, plane, name, tree, module):
        self._plane, self.name, self._tree, self._module = plane, name, tree, module
        self._root = plane.folder.parent / name
        self._replaced, self._peak = 0, 0.0
        release.run_python(tree, "-c", _MAKE_HOST, self._root)
        self._kubelet = DeviceManager(self._root)
        self._kubelet.start()
        self._kubelet.admit(_AGENT_POD)
        plane.api.create({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}})
        wait_for(self._create_gpu_node, "the GpuNode kind")
        self._start()

    def run(self, restarts):
        rows, marks = [], {0, restarts // 10, restarts // 2, restarts}
        for done in range(restarts + 1):
            if done:
                self._restart_kubelet()
            if done in marks:
                time.sleep(_SETTLING_SECONDS)
                rows.append(self._row(done))
        assert self._plane.api.get(kinds.GPU_NODE, self.name)["status"]["phase"] == "Ready"
        self._kubelet.stop()
        return rows

    def _restart_kubelet(self):
        self._kubelet.restart()
        if not self._registers():  # as an administrator would, in the end
            self._peak = max(self._peak, self._status("VmHWM") / 1024)
            self._replaced += 1
            self._process.kill()
            self._process.wait()
            self._start()

    def _registers(self):
        deadline = time.monotonic() + _GIVE_UP_SECONDS
        while self._kubelet.allocatable() != _OFFER:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
        return True

    def _row(self, done):
        resident, peak = self._status("VmRSS") / 1024, max(self._peak, self._status("VmHWM") / 1024)
        descriptors = len(os.listdir(f"/proc/{self._process.pid}/fd"))
        cells = (
            self.name,
            done,
            f"{resident:.1f}",
            f"{peak:.1f}",
            self._status("Threads"),
            descriptors,
            self._replaced,
        )
        return f"| {' | '.join(map(str, cells))} |"

    def _status(self, field):
        return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{self._process.pid}/status").read_text())[1])

    def _start(self):
        (port,) = free_ports(1)
        options = {"node": self.name, "pod": "agent", "host-root": self._root, "listen": f"127.0.0.1:{port}"}
        command = [sys.executable, "-P", "-m", self._module, "agent", *(f"--{k}={v}" for k, v in options.items())]
        environment = os.environ | {"KUBECONFIG": str(self._plane.kubeconfig), "PYTHONPATH": str(self._tree)}
        self._process = self._plane.processes.start(command, self._root.with_suffix(".log"), environment)
        wait_for(lambda: self._kubelet.allocatable() == _OFFER, f"the agent of {self.name}")

    def _create_gpu_node(self):
        head = {"apiVersion": kinds.GPU_NODE.api_version, "kind": "GpuNode", "metadata": {"name": self.name}}
        with contextlib.suppress(ApiError):  # its definition is not served yet
            return self._plane.api.create(head | {"spec": {"pool": _POOL, "intent": "Serve"}})
        return None


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--restarts", type=int, default=1000)
    restarts = parser.parse_args().restarts
    with running_control_plane() as plane:
        for definition in crds.definitions().values():
            plane.api.create(definition)
        contenders = [
            Contender(plane, "current", release.ROOT, "gpu_fabric.cli.lab_main"),
            Contender(plane, "first-release", release.unpack(plane.folder.parent / "source"), "gpu_fabric"),
        ]
        print("| Agent | Restarts | Resident, MiB | Peak, MiB | Threads | Descriptors | Times it had to be replaced |")
        print("|---|---|---|---|---|---|---|")
        with ThreadPoolExecutor() as workers:
            for rows in workers.map(lambda contender: contender.run(restarts), contenders):
                print("\n".join(rows), flush=True)


if __name__ == "__main__":
    main()
