"""The pod that KubeVirt makes for an instance."""

from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import Object
from gpu_fabric.lab.kubevirt import resources
from gpu_fabric.lab.kubevirt.configuration import permitted_devices
from gpu_fabric.lab.kubevirt.objects import owner_reference

CREATED_BY_LABEL = "kubevirt.io/created-by"
SCHEDULABLE_LABEL = "kubevirt.io/schedulable"
CPU_MANAGER_LABEL = "kubevirt.io/cpumanager"
MACHINE_TYPE_LABEL = "machine-type.node.kubevirt.io"
MACHINE_TYPES = {"amd64": "q35", "arm64": "virt"}

_IMAGE = "registry.example.com/virt-launcher:v1.9.0"
_QEMU_USER = 107
_GRACE_SECONDS = 30  # the guest's by default, and what the pod gets on top of the guest's
_PASSED_ON = ("affinity", "priorityClassName", "resourceClaims", "schedulerName", "tolerations")


class LaunchError(Exception):
    """The instance can have no pod."""


def launcher_pod(instance: Object, configuration: Object | None = None) -> Object:
    """The parts that admission, the scheduler and a device plugin act on: it has no command, volume or readiness gate.

    `instance` needs a name, a namespace and a UID. `configuration` is the KubeVirt resource's. Raises LaunchError.
    """
    metadata, spec = instance["metadata"], instance["spec"]
    _check_devices(spec, configuration or {})
    _check_volumes(spec)
    hostname = metadata["name"].partition(".")[0][:63]
    labels = metadata.get("labels", {}) | {
        "kubevirt.io": "virt-launcher",
        CREATED_BY_LABEL: metadata["uid"],
        "vm.kubevirt.io/name": hostname,
    }
    annotations = metadata.get("annotations", {}) | {
        "kubectl.kubernetes.io/default-container": "compute",
        "kubevirt.io/domain": metadata["name"],
        "kubevirt.io/memory-overhead-bytes": str(resources.memory_overhead(spec)),
    }
    compute = _container("compute", _IMAGE, resources.compute_resources(spec, configuration or {}))
    compute["securityContext"]["runAsGroup"] = _QEMU_USER
    compute["securityContext"]["capabilities"]["add"] = ["NET_BIND_SERVICE"]
    user = {"runAsUser": _QEMU_USER, "runAsGroup": _QEMU_USER, "runAsNonRoot": True, "fsGroup": _QEMU_USER}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "generateName": f"virt-launcher-{metadata['name']}-",
            "namespace": metadata["namespace"],
            "labels": labels,
            "annotations": annotations,
            "ownerReferences": [owner_reference(kinds.VIRTUAL_MACHINE_INSTANCE, instance)],
        },
        "spec": {
            "automountServiceAccountToken": False,
            "containers": [compute],
            "enableServiceLinks": False,
            "hostname": hostname,
            "initContainers": _init_containers(spec),
            "nodeSelector": _node_selector(spec),
            "restartPolicy": "Never",
            "securityContext": user,
            "terminationGracePeriodSeconds": spec.get("terminationGracePeriodSeconds", _GRACE_SECONDS) + _GRACE_SECONDS,
            **{key: spec[key] for key in _PASSED_ON if key in spec},
        },
    }


def _check_devices(spec: Object, configuration: Object) -> None:
    if (permitted := permitted_devices(configuration)) is None:
        return
    problems = [
        f"{title} {each['deviceName']} is not permitted in permittedHostDevices configuration"
        for key, title in (("gpus", "GPU"), ("hostDevices", "HostDevice"))
        for each in spec["domain"]["devices"].get(key, ())
        if "deviceName" in each and each["deviceName"] not in permitted
    ]
    if problems:
        raise LaunchError(" ".join(problems))


def _check_volumes(spec: Object) -> None:
    for volume in spec.get("volumes", ()):
        if volume.keys() & {"dataVolume", "persistentVolumeClaim"}:
            raise LaunchError(f"the lab has no storage for the volume {volume['name']}; use a container disk")


def _node_selector(spec: Object) -> dict[str, str]:
    architecture = spec.get("architecture", "amd64")
    machine_type = spec["domain"].get("machine", {}).get("type") or MACHINE_TYPES[architecture]
    selector = {SCHEDULABLE_LABEL: "true", "kubernetes.io/arch": architecture, **spec.get("nodeSelector", {})}
    selector[f"{MACHINE_TYPE_LABEL}/{machine_type}"] = "true"
    return selector | ({CPU_MANAGER_LABEL: "true"} if resources.is_dedicated(spec) else {})


def _init_containers(spec: Object) -> list[Object]:
    def sized(requests: dict[str, str], limits: dict[str, str]) -> Object:
        # Dedicated cores go only to a pod in which every request equals its limit.
        return {"requests": requests | (limits if resources.is_dedicated(spec) else {}), "limits": limits}

    log = sized({"cpu": "5m", "memory": "35M"}, {"cpu": "15m", "memory": "60M"})
    disk = sized({"cpu": "1m", "memory": "1M", "ephemeral-storage": "50M"}, {"cpu": "10m", "memory": "40M"})
    return [
        _container("guest-console-log", _IMAGE, log) | {"restartPolicy": "Always"},
        *(
            _container(f"volume{volume['name']}", volume["containerDisk"]["image"], disk)
            for volume in spec.get("volumes", ())
            if "containerDisk" in volume
        ),
    ]


def _container(name: str, image: str, sizes: Object) -> Object:
    confined = {
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "runAsNonRoot": True,
        "runAsUser": _QEMU_USER,
    }
    return {"name": name, "image": image, "resources": sizes, "securityContext": confined}
