"""Runs in the emulated host: the device plugin on the real kernel's sysfs and /dev."""

import json
import os
import stat
import time
from pathlib import Path

from gpu_fabric import pci
from gpu_fabric.host import Host
from gpu_fabric.lab.device_manager import DeviceManager
from gpu_fabric.plan.resolve import resolve
from gpu_fabric.publish.node import Publishing
from gpu_fabric.publish.publisher import Usable
from gpu_fabric.spec import PoolSpec


def grant_everything():
    """Bind, publish for Kata and admit a pod for each device. Returns CDI files, grants and device nodes."""
    assert os.path.isdir("/sys/module/relabel"), "this is not the emulated host"
    host, state_dir, selection = Host("/"), Path("/var/lib/gpu-fabric"), pci.Selection(nvswitches=True)
    assert not pci.Binder(host, state_dir).bind(selection).refusals
    inventory = pci.scan(host)
    groups = pci.usable_groups(host, inventory, pci.select(inventory, selection).addresses)

    kubelet = DeviceManager(host.root)
    kubelet.start()
    kubelet.admit(_pod("agent", {}))
    plugin = Publishing(host, state_dir, pod="default/agent", patch_node_status=lambda _: None, wake=lambda: None)
    keys = {"workload": "kata", "devicePlugin": {"resourceName": "example.com/gpu"}}
    group = resolve(PoolSpec.parse({"name": "mixed", "nodeSelector": {"pool": "mixed"}, **keys})).primary
    deadline = time.monotonic() + 120
    while not (outcome := plugin.serve(group, Usable(inventory, groups, None), accepting=True)).done:
        assert time.monotonic() < deadline, outcome
    admitted = [
        kubelet.admit(_pod(f"{resource}-{n}", {resource: 1}))
        for resource in (group.resources.gpus, group.resources.nvswitches)
        for n in range(plugin.offered()[resource])
    ]
    plugin.close()
    kubelet.stop()
    return {
        "specs": [json.loads(path.read_text()) for path in Path("/run/cdi").iterdir()],
        "grants": {admission.cdi_devices[0]: admission.device_paths for admission in admitted},
        "nodes": {str(path): _behind(path) for path in Path("/dev/vfio").rglob("*") if not path.is_dir()},
    }


def _pod(name, limits):
    container = {"name": "main", "resources": {"limits": limits}}
    return {"metadata": {"name": name, "namespace": "default"}, "spec": {"containers": [container]}}


def _behind(path):
    """The PCI functions that a node leads to, found from its device number and not from its name."""
    node = path.stat()
    assert stat.S_ISCHR(node.st_mode)
    device = Path(f"/sys/dev/char/{os.major(node.st_rdev)}:{os.minor(node.st_rdev)}").resolve()
    if device.parent.name == "vfio-dev":
        return [device.parents[1].name]
    if device.parent.name == "vfio":
        return sorted(os.listdir(f"/sys/kernel/iommu_groups/{device.name}/devices"))
    return []
