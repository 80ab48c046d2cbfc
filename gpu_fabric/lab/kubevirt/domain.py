"""Why an admitted instance, whose pod runs, would still get no guest from virt-launcher, libvirt or QEMU."""

from gpu_fabric.kube.api import Object
from gpu_fabric.lab.kubevirt.configuration import has_gate, permitted_devices
from gpu_fabric.lab.kubevirt.resources import host_devices

_GRACE_SELECTORS = ("10DE:2342", "10DE:2348", "10DE:2941")
_HOTPLUG_RATIO = 4
_MOST_HOTPLUG_CPUS = 512
_MOST_CPUS_WITHOUT_VIOMMU = 255


def start_failure(spec: Object, configuration: Object) -> str | None:
    if has_gate(configuration, "GraceIOVirtualization") and has_grace_gpu(spec, configuration) and not maps_numa(spec):
        return "GraceIOVirtualization requires guest NUMA cells"
    if spec.get("architecture", "amd64") == "amd64" and host_devices(spec):
        count = _possible_cpus(spec["domain"].get("cpu", {}), configuration)
        if count > _MOST_CPUS_WITHOUT_VIOMMU:
            return f"{count} possible CPUs bring an intel-iommu without caching-mode, which takes no host device"
    return None


def has_grace_gpu(spec: Object, configuration: Object) -> bool:
    """KubeVirt knows a Grace GPU by its selector, even where someone else provides the resource."""
    selectors = permitted_devices(configuration) or {}
    return any(selectors.get(each.get("deviceName", ""), "").upper() in _GRACE_SELECTORS for each in host_devices(spec))


def maps_numa(spec: Object) -> bool:
    return "guestMappingPassthrough" in spec["domain"].get("cpu", {}).get("numa", {})


def _possible_cpus(cpu: Object, configuration: Object) -> int:
    """With the spare sockets that KubeVirt adds for hotplug."""
    sockets, per_socket = cpu.get("sockets", 0), cpu.get("cores", 1) * cpu.get("threads", 1)
    most = cpu.get("maxSockets", 0)
    if not most and configuration.get("vmRolloutStrategy", "LiveUpdate") == "LiveUpdate":
        settings = configuration.get("liveUpdateConfiguration", {})
        most = settings.get("maxCpuSockets") or sockets * (settings.get("maxHotplugRatio") or _HOTPLUG_RATIO)
        if "threads" in cpu and not settings.get("maxCpuSockets"):  # upstream's limit multiplies by unset threads
            most = min(most, _MOST_HOTPLUG_CPUS // per_socket)
    return int(max(most, sockets, 1) * per_socket)
