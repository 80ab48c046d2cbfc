"""What a launcher pod asks of its node, by KubeVirt's arithmetic."""

import math
from collections import Counter
from decimal import Decimal

from lightkube.utils.quantity import parse_quantity

from gpu_fabric.kube.api import Object
from gpu_fabric.lab.kubevirt.configuration import has_gate

_MIB = 2**20
_FIXED_OVERHEAD_MIB = 260  # the launcher, libvirt, QEMU, one I/O thread and video memory
_PER_CPU_MIB = 8
_VFIO_MIB = 1024
_ARM_FIRMWARE_MIB = 128
_DEDICATED_MIB = 100
_BYTES_PER_PAGE_TABLE_BYTE = 512


def amount(quantity: object) -> Decimal:
    """Zero for a quantity that is not given."""
    return parse_quantity(str(quantity or 0)) or Decimal()


def host_devices(spec: Object) -> list[Object]:
    devices = spec["domain"]["devices"]
    return [*devices.get("gpus", ()), *devices.get("hostDevices", ())]


def is_dedicated(spec: Object) -> bool:
    return bool(spec["domain"].get("cpu", {}).get("dedicatedCpuPlacement"))


def virtualization_devices(configuration: Object) -> list[str]:
    """The resources that virt-handler offers on each node, and that a VM with a virtio network asks for."""
    names = ["kvm", "tun", "vhost-net", *(["iommufd"] if has_gate(configuration, "IOMMUFD") else [])]
    return [f"devices.kubevirt.io/{name}" for name in names]


def memory_overhead(spec: Object) -> int:
    """In bytes. Page tables count only where the instance has a memory request of its own."""
    mebibytes = _FIXED_OVERHEAD_MIB + _PER_CPU_MIB * _cpu_count(spec)
    mebibytes += _VFIO_MIB * bool(host_devices(spec))
    mebibytes += _ARM_FIRMWARE_MIB * (spec.get("architecture") == "arm64")
    mebibytes += _DEDICATED_MIB * is_dedicated(spec)
    kilobytes = math.ceil(amount(_own(spec, "requests").get("memory")) / 1000)
    return mebibytes * _MIB + kilobytes * 1000 // _BYTES_PER_PAGE_TABLE_BYTE


def compute_resources(spec: Object, configuration: Object) -> Object:
    """The `resources` of the container that holds the guest, with the requests that the API server would add."""
    settings = configuration.get("developerConfiguration", {})
    devices = Counter(virtualization_devices(configuration))
    devices.update(each["deviceName"] for each in host_devices(spec) if "deviceName" in each)
    limits = {name: str(count) for name, count in devices.items()} | _own(spec, "limits")
    if is_dedicated(spec):
        limits["cpu"] = str(_cpu_count(spec))
    share = math.ceil(1000 * _cpu_count(spec) / (settings.get("cpuAllocationRatio") or 10))
    requests = {"cpu": f"{share}m" if share % 1000 else str(share // 1000)} | limits | _own(spec, "requests")
    requests["ephemeral-storage"] = "50M"

    memory = spec["domain"].get("memory", {})
    guest, limit = int(amount(memory.get("guest"))), int(amount(limits.get("memory")))
    request = int(amount(requests.get("memory"))) or guest * 100 // (settings.get("memoryOvercommit") or 100)
    limit = request if is_dedicated(spec) else limit
    in_pages = 0
    if "hugepages" in memory:
        in_pages = min(request, guest or request)
        name = f"hugepages-{memory['hugepages']['pageSize']}"
        requests[name] = limits[name] = _bytes(in_pages)
    requests["memory"] = _bytes(request - in_pages + memory_overhead(spec))
    if limit:
        limits["memory"] = _bytes(limit - in_pages + memory_overhead(spec))

    claims = [
        {"name": each["claimName"], "request": each["requestName"]}
        for each in host_devices(spec)
        if "claimName" in each
    ]
    return {"limits": limits, "requests": requests} | ({"claims": claims} if claims else {})


def _own(spec: Object, section: str) -> dict[str, str]:
    return {name: str(value) for name, value in spec["domain"].get("resources", {}).get(section, {}).items()}


def _cpu_count(spec: Object) -> int:
    cpu = spec["domain"].get("cpu", {})
    if topology := [cpu[key] for key in ("sockets", "cores", "threads") if cpu.get(key)]:
        return int(math.prod(topology))
    return math.ceil(amount((_own(spec, "requests") | _own(spec, "limits")).get("cpu"))) or 1


def _bytes(count: int) -> str:
    for unit, size in (("Ti", 2**40), ("Gi", 2**30), ("Mi", _MIB)):
        if count % size == 0:
            return f"{count // size}{unit}"
    return str(count)
