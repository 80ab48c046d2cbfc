"""Why KubeVirt's webhooks would refuse a VM or an instance. Only the rules that our VMs come near are here."""

from collections.abc import Iterator

from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import Object
from gpu_fabric.lab.kubevirt.configuration import has_gate
from gpu_fabric.lab.kubevirt.domain import has_grace_gpu, maps_numa
from gpu_fabric.lab.kubevirt.launcher import MACHINE_TYPES
from gpu_fabric.lab.kubevirt.objects import is_deleting
from gpu_fabric.lab.kubevirt.resources import amount, host_devices, is_dedicated

_RUN_STRATEGIES = ("Always", "RerunOnFailure", "Once", "Manual", "Halted")
_GRACE_GATES = ("GraceIOVirtualization", "PCINUMAAwareTopology", "IOMMUFD")
_MOST_USER_DATA_BYTES = 2048


def refusals(obj: Object, configuration: Object) -> list[str]:
    """`obj` has passed its schema."""
    if is_deleting(obj):
        return []
    spec, found = obj["spec"], []
    if obj["kind"] == kinds.VIRTUAL_MACHINE.name:
        if ("running" in spec) == ("runStrategy" in spec):
            found.append("give exactly one of runStrategy and running")
        if spec.get("runStrategy", "Always") not in _RUN_STRATEGIES:
            found.append(f"runStrategy {spec['runStrategy']} is none of {', '.join(_RUN_STRATEGIES)}")
        spec = spec["template"]["spec"]
    return [*found, *_of_devices(spec, configuration), *_of_grace(spec, configuration), *_of_guest(spec)]


def _of_devices(spec: Object, configuration: Object) -> Iterator[str]:
    devices = spec["domain"]["devices"]
    if "hostDevices" in devices and not has_gate(configuration, "HostDevices"):
        yield "hostDevices needs the feature gate HostDevices"
    for key, gate in (("gpus", "GPUsWithDRA"), ("hostDevices", "HostDevicesWithDRA")):
        if any("claimName" in each for each in devices.get(key, ())) and not has_gate(configuration, gate):
            yield f"a claim in {key} needs the feature gate {gate}"
    if len({"claimName" in each for each in devices.get("gpus", ())}) > 1:
        yield "gpus mixes claims and device names; use one of the two"
    declared, requests = {claim["name"] for claim in spec.get("resourceClaims", ())}, set()
    for each in host_devices(spec):
        if each.keys() & {"deviceName", "claimName", "requestName"} not in (
            {"deviceName"},
            {"claimName", "requestName"},
        ):
            yield f"{each['name']} needs either a deviceName, or a claimName and a requestName"
        elif "claimName" in each:
            if each["claimName"] not in declared:
                yield f"resourceClaims lacks {each['claimName']}, the claim of {each['name']}"
            if (request := f"{each['claimName']}/{each['requestName']}") in requests:
                yield f"two devices name the request {request}; give each its own"
            requests.add(request)


def _of_grace(spec: Object, configuration: Object) -> Iterator[str]:
    if has_grace_gpu(spec, configuration):
        yield from (f"a Grace GPU needs the feature gate {g}" for g in _GRACE_GATES if not has_gate(configuration, g))
        if spec.get("architecture") != "arm64" or not is_dedicated(spec):
            yield "a Grace GPU needs the architecture arm64 and dedicatedCpuPlacement"
        if not spec["domain"].get("machine", {}).get("type", "virt").startswith("virt"):
            yield "a Grace GPU needs the machine type virt"


def _of_guest(spec: Object) -> Iterator[str]:
    domain = spec["domain"]
    memory, own = domain.get("memory", {}), domain.get("resources", {})
    size = amount(own.get("requests", {}).get("memory") or memory.get("guest") or own.get("limits", {}).get("memory"))
    page = amount(memory.get("hugepages", {}).get("pageSize"))
    if spec.get("architecture", "amd64") not in MACHINE_TYPES:
        yield f"the architecture {spec['architecture']} is none of {', '.join(MACHINE_TYPES)}"
    if not size:
        yield "it asks for no memory; set memory.guest"
    if page and size % page:
        yield f"its memory is not a multiple of the page size {memory['hugepages']['pageSize']}"
    if 0 < domain.get("cpu", {}).get("maxSockets", 0) < domain.get("cpu", {}).get("sockets", 0):
        yield "it has more sockets than maxSockets"
    if maps_numa(spec) and not (page and is_dedicated(spec)):
        yield "guestMappingPassthrough needs huge pages and dedicatedCpuPlacement"
    volumes = spec.get("volumes", ())
    by_no_cloud = (
        each.get("sshPublicKey", {}).get("propagationMethod", {}) for each in spec.get("accessCredentials", ())
    )
    if any("noCloud" in each for each in by_no_cloud) and not any("cloudInitNoCloud" in each for each in volumes):
        yield "SSH keys that go by noCloud need a cloudInitNoCloud volume"
    for volume in volumes:
        if len(volume.get("cloudInitNoCloud", {}).get("userData", "").encode()) > _MOST_USER_DATA_BYTES:
            yield f"the user data of {volume['name']} is over {_MOST_USER_DATA_BYTES} bytes; put it in a Secret"
