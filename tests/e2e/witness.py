"""Watching a lab node from outside, for who publishes its GPUs."""

import threading

from gpu_fabric.kube import kinds
from gpu_fabric.lab.processes import wait_for


def slices(lab, node):
    return lab.api.items(kinds.RESOURCE_SLICE, fieldSelector=f"spec.nodeName={node}")


def publishers(lab, node):
    """A publisher counts while its pod's process lives, or the kubelet or scheduler knows of its devices."""
    devices = lab.nodes[node].devices.allocatable()
    claimed = lab.api.get(kinds.NODE, node)["status"]["allocatable"]
    offered = {name for name in claimed | devices if devices.get(name) or claimed.get(name, "0") != "0"}
    drivers = {each["spec"]["driver"] for each in slices(lab, node)}
    signs = {
        "ours": any(name.startswith("gpu-fabric.io/") for name in offered),
        "nvidia": "nvidia.com/gpu" in offered or any(pod.process for pod in lab.pods("device-plugin", node)),
        "own-dra": "gpu-fabric.io" in drivers,
        "dra": "gpu.nvidia.com" in drivers or any(pod.process for pod in lab.pods("dra-driver", node)),
    }
    return {publisher for publisher, seen in signs.items() if seen}


class Witness:
    """`history` is each set of publishers that the node has had, in order, without the gaps between them."""

    def __init__(self, lab, node):
        self.history = []
        self._lab, self._node = lab, node
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stopped.set()
        self._thread.join()

    def awaits(self, *expected):
        wait_for(lambda: self.history[-1:] == [set(expected)], f"{expected} to publish {self._node}")

    def _watch(self):
        before = set()
        while not self._stopped.wait(0.03):
            now = publishers(self._lab, self._node)
            # One look takes several requests, so only what two in a row agree on was there at one moment.
            if (both := before & now) and self.history[-1:] != [both]:
                self.history.append(both)
            before = now
