"""The claim with which a workload asks our DRA driver for GPUs."""

from gpu_fabric.manifests.common import Object
from gpu_fabric.spec import own_dra


def claim_spec(
    gpu_class: str, gpus: int, *, partitioned: bool, nvswitches: int = 0, audio: int = 0, nic_class: str | None = None
) -> Object:
    """The `spec` of a ResourceClaim, with the requests gpu0, nvswitch0, audio0, nic0 and so on.

    With `partitioned` the GPUs are one partition. With `nic_class` each gets one such device on its root complex.
    """
    requests, constraints = [], []
    for index in range(gpus):
        gpu = f"gpu{index}"
        requests.append(one_device(gpu, gpu_class, _in_seat(gpus, index) if partitioned and gpus > 1 else None))
        # These follow their GPU at once, so that the scheduler gives up early on a GPU that lacks one.
        if index < audio:
            requests.append(one_device(f"audio{index}", own_dra.class_beside(gpu_class, "audio")))
            constraints.append(_matching(own_dra.qualified(own_dra.CARD), gpu, f"audio{index}"))
        if nic_class:
            requests.append(one_device(f"nic{index}", nic_class))
            constraints.append(_matching(own_dra.PCIE_ROOT, gpu, f"nic{index}"))
    switch_class = own_dra.class_beside(gpu_class, "nvswitch")
    requests += [one_device(f"nvswitch{index}", switch_class) for index in range(nvswitches)]
    if partitioned and gpus:
        partition = own_dra.qualified(own_dra.partition(gpus))
        constraints.insert(0, _matching(partition, *(f"gpu{index}" for index in range(gpus))))
    return {"devices": {"requests": requests} | ({"constraints": constraints} if constraints else {})}


def one_device(name: str, device_class: str, selector: str | None = None) -> Object:
    """A request for a single device. KubeVirt fails at launch on a count above 1."""
    exactly: Object = {"deviceClassName": device_class, "allocationMode": "ExactCount", "count": 1}
    if selector:
        exactly["selectors"] = [{"cel": {"expression": selector}}]
    return {"name": name, "exactly": exactly}


def _in_seat(size: int, seat: int) -> str:
    # Reading an attribute that a device lacks is a scheduling error, not a mismatch.
    return f"device.attributes['{own_dra.DRIVER}'].?{own_dra.seat(size)}.orValue(-1) == {seat}"


def _matching(attribute: str, *requests: str) -> Object:
    return {"matchAttribute": attribute, "requests": list(requests)}
