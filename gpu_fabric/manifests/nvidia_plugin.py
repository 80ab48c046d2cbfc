"""NVIDIA's device plugin, for pools whose GPUs go to containers."""

from gpu_fabric.manifests.common import Object, daemon_set
from gpu_fabric.spec import names
from gpu_fabric.spec.cluster import Placement
from gpu_fabric.spec.pool import PoolSpec

_COMPONENT = "device-plugin"
_SOCKETS = "/var/lib/kubelet/device-plugins"


def daemon_set_name(pool: PoolSpec) -> str:
    return f"gpu-fabric-plugin-{pool.name}"


def plugin_daemon_set(pool: PoolSpec, placement: Placement) -> Object:
    name, settings = daemon_set_name(pool), pool.device_plugin
    container = {
        "name": "device-plugin",
        "image": settings.nvidia_image,
        # By default it idles when NVML is missing, and would look healthy while offering nothing.
        "env": [{"name": "FAIL_ON_INIT_ERROR", "value": "true"}],
        "resources": {"requests": {"cpu": "10m", "memory": "32Mi"}},
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        "volumeMounts": [{"name": "sockets", "mountPath": _SOCKETS}],
    }
    pod: Object = {
        "automountServiceAccountToken": False,
        "containers": [container],
        "volumes": [{"name": "sockets", "hostPath": {"path": _SOCKETS, "type": "Directory"}}],
    }
    if settings.runtime_class_name:
        pod["runtimeClassName"] = settings.runtime_class_name
    # A restart disturbs no running container. No surge: two plugins must never overlap.
    strategy = {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": pool.max_unavailable, "maxSurge": 0}}
    return daemon_set(name, _COMPONENT, placement, {names.PUBLISHER_LABEL: name}, pod, strategy)
