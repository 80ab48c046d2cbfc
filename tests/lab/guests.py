"""Our VMs, as a tenant's program declares them."""

from gpu_fabric.manifests.guest.pool import pool_output
from gpu_fabric.manifests.guest.vm import virtual_machine_objects
from gpu_fabric.spec import PoolSpec
from gpu_fabric.spec.guest.vm import VirtualMachineSpec

SHARED = {"fabricManager": {"mode": "shared-nvswitch"}}
FIXED = SHARED | {"devicePlugin": {"partitions": [4, 2, 2]}}
GRACE = {"nodeImage": {"os": "ubuntu", "cpu": "grace"}}
GH200 = {"devices": {"ids": ["10de:2342"]}}
DRA = SHARED | {"devicePlugin": {"enabled": False}, "dra": {"enabled": True}}


def pool(keys=None):
    return PoolSpec.parse({"name": "hgx", "nodeSelector": {"example.com/pool": "hgx"}, **(keys or {})})


def machine(pool_keys=None, name="vm", **keys):
    output = pool_output(pool(pool_keys))
    spec = VirtualMachineSpec.parse({"pool": output, "image": "disk:1", "namespace": "default", **keys})
    return virtual_machine_objects(spec, name)["virtual-machine"]


def instance(*arguments, **keys):
    template = machine(*arguments, **keys)["spec"]["template"]
    metadata = template["metadata"] | {"name": "vm", "namespace": "default", "uid": "1234"}
    return template | {"kind": "VirtualMachineInstance", "metadata": metadata}


def gates(*on, off=()):
    return {"developerConfiguration": {"featureGates": list(on), "disabledFeatureGates": list(off)}}


def permitting(*names, selector="10DE:FFFF"):
    entries = [{"resourceName": name, "pciVendorSelector": selector} for name in names]
    return {"permittedHostDevices": {"pciHostDevices": entries}}
