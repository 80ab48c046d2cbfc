"""The words in which our DRA driver's slices, the DeviceClasses and the claims speak of a device."""

from typing import Literal

from gpu_fabric.spec import names, resources
from gpu_fabric.spec.pool_keys import PoolKeys

DRIVER = names.GROUP
OLDEST_KUBERNETES = (1, 34)

DeviceType = Literal["gpu", "nvswitch", "audio"]

# Attributes in the driver's own domain.
TYPE = "type"
POOL = "pool"
CARD = "card"  # the same for a GPU and its audio function
MODEL = "model"
UUID = "uuid"
NUMA_NODE = "numaNode"

# Attributes that Kubernetes names, so that they can be matched across drivers.
PCI_BUS_ID = "resource.kubernetes.io/pciBusID"
PCIE_ROOT = "resource.kubernetes.io/pcieRoot"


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
