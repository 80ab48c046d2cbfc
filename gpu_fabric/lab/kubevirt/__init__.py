"""KubeVirt 1.9, simulated as far as it touches us: from a VirtualMachine to its launcher pod. No guest runs.

The rules follow KubeVirt's source, and the tests hold the pod to figures from pods that 1.9.0 made for our VMs. It has
the run strategies, finalizers, `permittedHostDevices`, feature gates and memory overhead. It lacks storage, huge pages,
the static CPU policy, migration, instance types and the limits that KubeVirt adds under a ResourceQuota. A field that
it does not read is kept unchecked. Without virtctl, a Manual VM is started by a `stateChangeRequests` in its status.
"""

from gpu_fabric.lab.kubevirt.launcher import LaunchError, launcher_pod
from gpu_fabric.lab.kubevirt.running import running_kubevirt

__all__ = ["LaunchError", "launcher_pod", "running_kubevirt"]
