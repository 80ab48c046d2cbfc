"""A node's ResourceSlice, with the devices and attributes that NVIDIA's DRA driver gives it."""

import uuid
from collections.abc import Collection, Mapping

from gpu_fabric.kube.api import Object
from gpu_fabric.lab.hardware import Device, SimulatedHost
from gpu_fabric.spec import versions
from gpu_fabric.spec.resources import DRA_DRIVER


def gpu_uuid(host: SimulatedHost, address: str) -> str:
    return f"GPU-{uuid.uuid5(uuid.NAMESPACE_URL, f'{host.root.name}/{address}')}"


def resource_slice(
    node: Object,
    host: SimulatedHost,
    gates: Collection[str],
    module_ids: Mapping[str, int],
    partitions: Mapping[int, Collection[int]],
) -> Object:
    """`module_ids` is by PCI address, and `partitions` gives the module IDs of each partition ID."""
    name, drivers = node["metadata"]["name"], host.drivers()
    devices = []
    for index, gpu in enumerate(host.layout.gpus):
        shared: Object = {
            "productName": {"string": host.layout.model},
            "resource.kubernetes.io/pciBusID": {"string": gpu.address},
        }
        if gpu.numa >= 0:
            shared["resource.kubernetes.io/numaNode"] = {"int": gpu.numa}
        # Only NVIDIA's driver can tell a GPU's module ID.
        if drivers[gpu.address] == "nvidia":
            if gpu.address in module_ids:
                shared |= _fabric_attributes(module_ids[gpu.address], partitions)
            own = {"type": {"string": "gpu"}, "uuid": {"string": gpu_uuid(host, gpu.address)}}
            devices.append(
                {"name": f"gpu-{index}", "attributes": shared | own, "capacity": _capacity("memory", "80Gi")}
            )
        if versions.PASSTHROUGH_GATE in gates:
            capacity = _capacity("addressableMemory", "128Gi")
            devices.append({"name": f"gpu-vfio-{index}", "attributes": shared | _vfio(host, gpu), "capacity": capacity})
    owner = {"apiVersion": "v1", "kind": "Node", "name": name, "uid": node["metadata"]["uid"], "controller": True}
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceSlice",
        "metadata": {"generateName": f"00000-{DRA_DRIVER}-{name}-", "ownerReferences": [owner]},
        "spec": {
            "driver": DRA_DRIVER,
            "nodeName": name,
            "pool": {"name": name, "generation": 1, "resourceSliceCount": 1},
            "devices": devices,
        },
    }


def _fabric_attributes(module_id: int, partitions: Mapping[int, Collection[int]]) -> Object:
    holding = {f"partition{len(modules)}": {"int": id_} for id_, modules in partitions.items() if module_id in modules}
    return {"gpuModuleID": {"int": module_id}, **holding}


def _vfio(host: SimulatedHost, gpu: Device) -> Object:
    vendor, device = gpu.id.split(":")
    return {
        "type": {"string": "vfio"},
        "uuid": {"string": str(uuid.uuid5(uuid.NAMESPACE_DNS, gpu.address))},
        "vendorID": {"string": f"0x{vendor}"},
        "deviceID": {"string": f"0x{device}"},
        "iommuFDEnabled": {"bool": host.exists("dev/iommu")},
    }


def _capacity(name: str, value: str) -> Object:
    return {name: {"value": value}}
