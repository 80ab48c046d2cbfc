"""The DeviceClasses through which claims reach NVIDIA's DRA driver."""

import json

from gpu_fabric.manifests.common import Object, kube_object
from gpu_fabric.plan.publishers import NVIDIA_DRA
from gpu_fabric.spec.pool import PoolSpec
from gpu_fabric.spec.resources import DRA_DRIVER, device_class

COMPONENT = NVIDIA_DRA.component
DRA_API = "resource.k8s.io/v1"

_STANDARD_CLASSES = {"gpu": DRA_DRIVER, "vfio": f"vfio.{DRA_DRIVER}", "mig": "mig.nvidia.com"}
_OWN = f"device.attributes['{DRA_DRIVER}']"
_STANDARD = "device.attributes['resource.kubernetes.io']"


def vfio_config() -> Object:
    """The device configuration that KubeVirt needs: the group's device node, and /dev/vfio/vfio beside it."""
    parameters = {
        "apiVersion": "resource.nvidia.com/v1beta1",
        "kind": "VfioDeviceConfig",
        "iommu": {"backendPolicy": "LegacyOnly", "enableAPIDevice": True},
    }
    return {"opaque": {"driver": DRA_DRIVER, "parameters": parameters}}


def pool_class(pool: PoolSpec) -> Object:
    """The pool's DeviceClass. The driver publishes every GPU of a node, so this is what honours `devices`."""
    device_type = "gpu" if pool.workload == "container" else "vfio"
    tests = [_is_type(device_type)]
    # Reading an attribute that a device lacks is a scheduling error, not a mismatch.
    if pool.devices.ids:
        ids = json.dumps([f"0x{pci_id.partition(':')[2]}" for pci_id in pool.devices.ids])
        tests.append(f"has({_OWN}.deviceID) && {_OWN}.deviceID in {ids}")
    if pool.devices.addresses:
        tests.append(f"has({_STANDARD}.pciBusID) && {_STANDARD}.pciBusID in {json.dumps(pool.devices.addresses)}")
    spec: Object = {"selectors": [{"cel": {"expression": " && ".join(tests)}}]}
    if device_type == "vfio":
        spec["config"] = [vfio_config()]
    return kube_object(DRA_API, "DeviceClass", device_class(pool), COMPONENT, spec=spec)


def standard_classes() -> dict[str, Object]:
    """The classes that claims written for NVIDIA's own chart name, by role."""
    return {
        f"{device_type}-device-class": kube_object(
            DRA_API,
            "DeviceClass",
            name,
            COMPONENT,
            spec={"selectors": [{"cel": {"expression": _is_type(device_type)}}]},
        )
        for device_type, name in _STANDARD_CLASSES.items()
    }


def _is_type(device_type: str) -> str:
    return f"device.driver == '{DRA_DRIVER}' && {_OWN}.type == '{device_type}'"
