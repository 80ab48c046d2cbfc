"""What virt-handler tells a cluster about each node."""

from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import Api, Object
from gpu_fabric.lab.kubevirt import launcher
from gpu_fabric.lab.kubevirt.resources import virtualization_devices


def reconcile(api: Api, node: Object, configuration: Object) -> None:
    name, present = node["metadata"]["name"], node["metadata"].get("labels", {})
    devices = dict.fromkeys(virtualization_devices(configuration), "1k")
    if not devices.items() <= node["status"].get("capacity", {}).items():
        api.patch(kinds.NODE, name, {"status": {"capacity": devices, "allocatable": devices}}, "", "status")
    machine_type = launcher.MACHINE_TYPES["arm64" if present.get("kubernetes.io/arch") == "arm64" else "amd64"]
    labels = {
        launcher.SCHEDULABLE_LABEL: "true",
        launcher.CPU_MANAGER_LABEL: "false",  # no kubelet of the lab has the static CPU policy
        f"{launcher.MACHINE_TYPE_LABEL}/{machine_type}": "true",
    }
    if not labels.items() <= present.items():
        api.patch(kinds.NODE, name, {"metadata": {"labels": labels}})
