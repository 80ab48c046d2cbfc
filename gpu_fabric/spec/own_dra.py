"""The words in which our DRA driver's slices, the DeviceClasses and the claims speak of a device."""

import re
from typing import Literal

from gpu_fabric.spec import names, resources
from gpu_fabric.spec.pool_keys import PoolKeys

DRIVER = names.GROUP
MOST_DEVICES = 32  # in one claim

DeviceType = Literal["gpu", "nvswitch", "audio"]

# Attributes in the driver's own domain.
TYPE = "type"
POOL = "pool"
CARD = "card"  # the same for a GPU and its audio function
MODEL = "model"
PCI_ID = "pciId"
UUID = "uuid"
NUMA_NODE = "numaNode"

# Attributes that Kubernetes names, so that they can be matched across drivers.
PCI_BUS_ID = "resource.kubernetes.io/pciBusID"
PCIE_ROOT = "resource.kubernetes.io/pcieRoot"


def device_name(address: str) -> str:
    """The name of a PCI function in its node's slice, which may hold neither a colon nor a dot."""
    return f"pci-{re.sub('[:.]', '-', address)}"


def address_of(name: str) -> str | None:
    """The PCI address behind such a name."""
    match = re.fullmatch(r"pci-([0-9a-f]{4,8})-([0-9a-f]{2})-([0-9a-f]{2})-([0-7])", name)
    return "{}:{}:{}.{}".format(*match.groups()) if match else None


def partition(size: int) -> str:
    """The attribute with Fabric Manager's ID of the partition of this size that a GPU is in."""
    return f"partition{size}"


def seat(size: int) -> str:
    """The attribute with a GPU's place in that partition, from 0. It spares the scheduler trying every order."""
    return f"seat{size}"


def qualified(attribute: str) -> str:
    """An attribute of the driver's own as a claim's constraint names it."""
    return f"{DRIVER}/{attribute}"


def class_of(pool: PoolKeys, device_type: DeviceType) -> str:
    """The DeviceClass of one type of the pool's devices."""
    return class_beside(resources.device_class(pool), device_type)


def class_beside(gpu_class: str, device_type: DeviceType) -> str:
    """The same, from the name of the pool's class of GPUs."""
    return gpu_class if device_type == "gpu" else f"{gpu_class}.{device_type}"
