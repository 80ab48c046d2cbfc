"""A one-node cluster whose node is the emulated host: a real kernel with cgroup v2, an IOMMU and VFIO. Needs no root.

Pods have a network of their own, and find the API server at its Service's address, so manifests run unchanged.
"""

import contextlib
import shlex

from gpu_fabric.lab import programs
from gpu_fabric.lab.control_plane import SERVICE_ADDRESS, running_control_plane
from tests import vmlab
from tests.kubelet import containerd
from tests.kubelet.node import NODE, Node, require

_POD_NETWORK = {
    "type": "ptp",
    "ipam": {"type": "host-local", "subnet": "10.244.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]},
}
_KUBELET_SETTINGS = {
    "protectKernelDefaults": False,  # the kernel is the node's own
    "localStorageCapacityIsolation": False,  # all its storage is memory
}
_COMMAND_SECONDS = 600
# Go's runtime sets timers all the time, and each one is costly to emulate.
_KERNEL_ARGUMENTS = "highres=off preempt=none transparent_hugepage=never audit=0 nowatchdog"


class EmulatedNode(Node):
    def __init__(self, plane, folder, guest):
        super().__init__(plane, folder, vmlab.ADDRESS, _POD_NETWORK, _KUBELET_SETTINGS)
        self.guest = guest

    def run(self, *command, check=True):
        return self.guest.run(shlex.join(map(str, command)), timeout=_COMMAND_SECONDS, check=check)

    def _run_in_background(self, line):
        self.guest.run(line, check=True)


@contextlib.contextmanager
def emulated_node(topology, shares=()):
    """`topology` and `shares` are as for `vmlab.boot`."""
    vmlab.require()
    require()
    kubelet = programs.program("kubelet")
    with running_control_plane(node_lifecycle=True) as plane:
        folder = plane.folder.parent / "node"
        folder.mkdir()
        shares = [plane.folder, folder, kubelet.parents[1], containerd.folder(), *shares]
        options = {"kernel": "6.12", "append": _KERNEL_ARGUMENTS, "memory": 3072}
        with vmlab.boot(topology, ports=[plane.port], shares=shares, **options) as guest:
            guest.run("bash tests/vmlab/containers.sh", check=True)
            guest.run(f"hostname {NODE} && ip address add {SERVICE_ADDRESS}/32 dev lo", check=True)
            guest.forward(plane.port, SERVICE_ADDRESS, 443)
            node = EmulatedNode(plane, folder, guest)
            node.start()
            yield node
