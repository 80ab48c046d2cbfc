"""The guest's half of test_agent.py: the lab's kubelet, the agent's process and a VM."""

import contextlib
import os
import subprocess
from pathlib import Path

from tests.pci.rigs import RealRig

LOG = "/tmp/agent.log"

_running = {}
_vm = contextlib.ExitStack()


def start_agent(node, kubeconfig):
    pod = {"metadata": {"name": "agent", "namespace": "gpu-fabric"}, "spec": {"containers": [{"name": "agent"}]}}
    _running["kubelet"].admit(pod)
    argv = ["gpu-fabric", "agent", "--node", node, "--namespace", "gpu-fabric", "--pod", "agent"]
    environment = {**os.environ, "KUBECONFIG": kubeconfig}
    with open(LOG, "a") as log:
        _running["agent"] = subprocess.Popen(argv, env=environment, stdout=log, stderr=log)


def start_kubelet():
    from gpu_fabric.lab.device_manager import DeviceManager

    _running["kubelet"] = DeviceManager(Path("/"))
    _running["kubelet"].start()


def allocatable():
    return _running["kubelet"].allocatable()


def start_vm(pod):
    """Admit a pod, and open what it is granted as QEMU would."""
    granted = _running["kubelet"].admit(pod)
    _vm.callback(_running["kubelet"].remove, pod)
    _vm.enter_context(RealRig().hold(granted.addresses[0]))
    return granted.addresses


def stop_vm():
    """Fails if the VM was ever asked to give up its GPU."""
    _vm.close()


def state():
    return RealRig().state()
