"""The guest's half of test_agent.py: the lab's kubelet, the agent's process and a VM."""

import contextlib
import os
import subprocess
from pathlib import Path

from tests.pci import real_qemu
from tests.pci.rigs import DEVICES, RealRig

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
    """Admit a pod, and start a real QEMU on what it is granted."""
    granted = _running["kubelet"].admit(pod)
    _vm.callback(_running["kubelet"].remove, pod)
    _running["qemu"] = _vm.enter_context(real_qemu.holding(granted.addresses[0]))
    return granted.addresses


def vm_was_reset():
    return _running["qemu"].was_reset()


def reset(address):
    RealRig().host.write(f"{DEVICES}/{address}/reset", "1")


def remove_from_bus(address):
    RealRig().remove_from_bus(address)


def rescan():
    RealRig().mend()


def stop_vm():
    _vm.close()


def state():
    return RealRig().state()
