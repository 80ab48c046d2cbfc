"""A tenant's guests: a KubeVirt VM with its claim template, and a Kata pod."""

from gpu_fabric.formats.plain_data import merge_patched
from gpu_fabric.manifests.claims import claim_spec
from gpu_fabric.manifests.common import Object, revision
from gpu_fabric.manifests.guest import packing
from gpu_fabric.manifests.publishers import dra_classes
from gpu_fabric.plan.publishers import PUBLISHERS, Interface
from gpu_fabric.spec import names
from gpu_fabric.spec.guest.vm import KataPodSpec, VirtualMachineSpec
from gpu_fabric.spec.resources import DRA_DRIVER

__all__ = ["VM_LABEL", "kata_pod_spec", "virtual_machine_objects"]

VM_LABEL = f"{names.GROUP}/vm"
_CLAIM = "gpus"


def virtual_machine_objects(vm: VirtualMachineSpec, default_name: str) -> dict[str, Object]:
    """A VM's objects by role: "virtual-machine", on a DRA pool "claim-template", and with SSH keys "ssh-keys"."""
    name = vm.name or default_name
    labels = vm.labels | {VM_LABEL: name}
    metadata: Object = {"name": name, "labels": labels} | ({"namespace": vm.namespace} if vm.namespace else {})
    disks = _volumes(vm, name)
    instance = _scheduling(vm) | {
        "domain": _domain(vm, list(disks)),
        # A VM with a host device cannot migrate, and a cluster-wide LiveMigrate would block every drain.
        "evictionStrategy": "None",
        "networks": [
            {"name": "default", "pod": {}},
            *({"name": each.name, "multus": {"networkName": each.network_name}} for each in vm.networks),
        ],
        "volumes": [{"name": disk, **source} for disk, source in disks.items()],
        "architecture": vm.pool.architecture,
    }
    own_labels = labels
    if vm.pack is not False and vm.gpus:
        instance["affinity"], own_labels = packing.affinity(vm.affinity), labels | packing.labels(vm.gpus)
    objects = {}
    if vm.ssh_keys:
        secret = f"{name}-ssh-keys"
        keys = {f"key{index}": key for index, key in enumerate(vm.ssh_keys)}
        objects["ssh-keys"] = {
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": metadata | {"name": secret},
            "stringData": keys,
        }
        source = {"source": {"secret": {"secretName": secret}}, "propagationMethod": {"noCloud": {}}}
        instance["accessCredentials"] = [{"sshPublicKey": source}]
    if uses_claims(vm):
        claim = _claim(vm)
        # A template cannot be changed, so another claim needs another name.
        template = f"{name}-{_CLAIM}-{revision(claim)[:8]}"
        objects["claim-template"] = {
            "apiVersion": dra_classes.DRA_API,
            "kind": "ResourceClaimTemplate",
            "metadata": metadata | {"name": template},
            "spec": {"spec": claim},
        }
        instance["resourceClaims"] = [{"name": _CLAIM, "resourceClaimTemplateName": template}]
    annotated = {"annotations": vm.annotations} if vm.annotations else {}
    template_metadata = {"labels": own_labels} | annotated
    spec: Object = {"runStrategy": vm.run_strategy, "template": {"metadata": template_metadata, "spec": instance}}
    if data_volumes := _data_volumes(vm, name):
        spec["dataVolumeTemplates"] = data_volumes
    machine = {
        "apiVersion": "kubevirt.io/v1",
        "kind": "VirtualMachine",
        "metadata": metadata | annotated,
        "spec": merge_patched(spec, vm.patch or {}),
    }
    return objects | {"virtual-machine": machine}


def uses_claims(vm: VirtualMachineSpec) -> bool:
    """Whether the VM asks for its GPUs with a ResourceClaim."""
    return PUBLISHERS[vm.pool.publisher].interface is Interface.DRA


def kata_pod_spec(pod: KataPodSpec) -> Object:
    """The `spec` of a Pod, or of a workload's pod template."""
    offered = pod.pool.resources
    counts = {_gpu_resource(pod): pod.gpus, offered.counter: pod.gpus, offered.nvswitches: pod.nvswitches}
    # Kata sizes the guest by the limits.
    limits = {"cpu": str(pod.cpu_count), "memory": pod.memory_size}
    limits |= {name: str(count) for name, count in counts.items() if name and count}
    container: Object = {"name": "main", "image": pod.image, "resources": {"limits": limits}}
    if pod.command:
        container["command"] = list(pod.command)
    spec = _scheduling(pod) | {"runtimeClassName": pod.runtime_class, "containers": [container]}
    if pod.pack:
        spec["affinity"] = packing.affinity(pod.affinity)
    if pod.image_pull_secret:
        spec["imagePullSecrets"] = [{"name": pod.image_pull_secret}]
    return spec


def _scheduling(guest: VirtualMachineSpec | KataPodSpec) -> Object:
    return {
        "nodeSelector": guest.pool.node_selector | guest.node_selector,
        "tolerations": [each.to_data() for each in dict.fromkeys((*guest.pool.tolerations, *guest.tolerations))],
        **({"priorityClassName": guest.priority_class_name} if guest.priority_class_name else {}),
        **({"affinity": guest.affinity} if guest.affinity else {}),
    }


def _gpu_resource(guest: VirtualMachineSpec | KataPodSpec) -> str | None:
    offered = guest.pool.resources
    return offered.gpus or offered.partitions.get(str(guest.gpus))


def _gpu_names(vm: VirtualMachineSpec) -> list[str]:
    return [f"gpu{index}" for index in range(vm.gpus)]


def _claim(vm: VirtualMachineSpec) -> Object:
    if vm.pool.by_own_dra:
        assert vm.pool.device_class is not None
        return claim_spec(
            vm.pool.device_class,
            vm.gpus,
            partitioned=vm.pool.fabric_mode == "shared-nvswitch",
            nvswitches=vm.nvswitches,
            audio=vm.audio,
            nic_class=vm.nic_class,
        )
    # One request for each GPU: KubeVirt fails at launch on a count above 1.
    one_gpu = {"deviceClassName": vm.pool.device_class, "allocationMode": "ExactCount", "count": 1}
    devices: Object = {
        "requests": [{"name": name, "exactly": dict(one_gpu)} for name in _gpu_names(vm)],
        "config": [dra_classes.vfio_config()],
    }
    if vm.pool.fabric_mode == "shared-nvswitch":
        devices["constraints"] = [{"matchAttribute": f"{DRA_DRIVER}/partition{vm.gpus}"}]
    return {"devices": devices}


def _domain(vm: VirtualMachineSpec, disks: list[str]) -> Object:
    serials = {disk.name: {"serial": disk.name} for disk in vm.disks}
    domain: Object = {
        # UEFI firmware sizes the 64-bit PCI window, which large BARs need, by the real CPU's address width.
        # Without maxSockets KubeVirt adds spare sockets for hotplug, and above 255 possible CPUs the VM cannot start.
        "cpu": {"model": "host-passthrough", "cores": vm.cpu_count, "sockets": 1, "maxSockets": 1},
        "machine": {"type": "virt" if vm.pool.architecture == "arm64" else "q35"},
        "firmware": {"bootloader": {"efi": {"secureBoot": False}}},
        "memory": {"guest": vm.memory_size},
        # vfio pins all of it, so the cluster's memoryOvercommit must not shrink the request.
        "resources": {"requests": {"memory": vm.memory_size}},
        "devices": {
            "disks": [{"name": name, "disk": {"bus": "virtio"}} | serials.get(name, {}) for name in disks],
            "interfaces": [
                {"name": "default", "masquerade": {}},
                *({"name": each.name, each.binding: {}} for each in vm.networks),
            ],
            **_host_devices(vm),
        },
    }
    if vm.page_size:
        domain["memory"]["hugepages"] = {"pageSize": vm.page_size}
    if vm.pinned:
        domain["cpu"] |= {"dedicatedCpuPlacement": True, "numa": {"guestMappingPassthrough": {}}}
    if vm.pool.resources.counter:
        domain["resources"]["limits"] = {vm.pool.resources.counter: str(vm.gpus)}
    return domain


def _host_devices(vm: VirtualMachineSpec) -> Object:
    offered = vm.pool.resources

    def entries(kind: str, count: int, resource: str | None = None) -> list[Object]:
        named = [f"{kind}{index}" for index in range(count)]
        if uses_claims(vm):
            return [{"name": name, "claimName": _CLAIM, "requestName": name} for name in named]
        return [{"name": name, "deviceName": resource} for name in named]

    lists = {
        "gpus": entries("gpu", vm.gpus, _gpu_resource(vm)),
        "hostDevices": [
            *entries("nvswitch", vm.nvswitches, offered.nvswitches),
            *entries("audio", vm.audio, offered.audio),
            *entries("nic", vm.gpus if vm.nic_class else 0),
        ],
    }
    return {key: listed for key, listed in lists.items() if listed}


def _volumes(vm: VirtualMachineSpec, name: str) -> dict[str, Object]:
    volumes: dict[str, Object] = {}
    if vm.disk_size:
        volumes["root"] = {"dataVolume": {"name": f"{name}-root"}}
    else:
        secret = {"imagePullSecret": vm.image_pull_secret} if vm.image_pull_secret else {}
        volumes["root"] = {"containerDisk": {"image": vm.image, **secret}}
    if vm.user_data_secret:
        volumes["cloud-init"] = {"cloudInitNoCloud": {"secretRef": {"name": vm.user_data_secret}}}
    elif vm.user_data or vm.ssh_keys:  # the keys travel on this volume, and KubeVirt refuses an empty one
        text = _as_cloud_init_reads_it(vm.user_data or "#cloud-config\n{}\n")
        volumes["cloud-init"] = {"cloudInitNoCloud": {"userData": text}}
    for disk in vm.disks:
        existing = {"persistentVolumeClaim": {"claimName": disk.claim_name}}
        volumes[disk.name] = existing if disk.claim_name else {"dataVolume": {"name": f"{name}-{disk.name}"}}
    return volumes


def _as_cloud_init_reads_it(text: str) -> str:
    """The text without a byte order mark, behind which cloud-init ignores it, or CRLF, which breaks a `#!` line."""
    return text.removeprefix("\ufeff").replace("\r\n", "\n")


def _data_volumes(vm: VirtualMachineSpec, name: str) -> list[Object]:
    def template(disk: str, source: Object, size: str, storage_class: str | None) -> Object:
        storage: Object = {"resources": {"requests": {"storage": size}}}
        if storage_class:
            storage["storageClassName"] = storage_class
        return {"metadata": {"name": f"{name}-{disk}"}, "spec": {"source": source, "storage": storage}}

    registry = {"url": f"docker://{vm.image}"} | ({"secretRef": vm.image_pull_secret} if vm.image_pull_secret else {})
    root = [template("root", {"registry": registry}, vm.disk_size, vm.storage_class)] if vm.disk_size else []
    return root + [template(each.name, {"blank": {}}, each.size, each.storage_class) for each in vm.disks if each.size]
