"""NVIDIA's device plugin, for the GPUs that go to containers: all of a pool's, or its `containerGpus`."""

from gpu_fabric.manifests.common import Object, daemon_set, grant, scc_rule, service_account
from gpu_fabric.plan.publishers import NVIDIA_PLUGIN, SHARE_PLUGIN
from gpu_fabric.spec import names
from gpu_fabric.spec.cluster import DeploymentOptions
from gpu_fabric.spec.pool import PoolSpec

_COMPONENT = NVIDIA_PLUGIN.component
_SOCKETS = f"{names.KUBELET_DIR}/device-plugins"  # whatever the kubelet's root is


def plugin_objects(pool: PoolSpec, options: DeploymentOptions) -> dict[str, Object]:
    """The plugin's objects by role. The account exists only so that OpenShift admits the pod's host path."""
    name, namespace = _name(pool), options.namespace
    role, binding = grant(name, _COMPONENT, namespace, [scc_rule("privileged")], within=namespace)
    return {
        "device-plugin-service-account": service_account(name, _COMPONENT, namespace),
        "device-plugin-role": role,
        "device-plugin-role-binding": binding,
        "device-plugin": _daemon_set(pool, options),
    }


def _name(pool: PoolSpec) -> str:
    return (SHARE_PLUGIN if pool.container_gpus else NVIDIA_PLUGIN).daemon_set_name(pool.name)


def _daemon_set(pool: PoolSpec, options: DeploymentOptions) -> Object:
    name, settings = _name(pool), pool.device_plugin
    container: Object = {
        "name": "device-plugin",
        "image": options.mirrored(settings.nvidia_image, is_default=settings.image is None),
        # By default it idles when NVML is missing, and would look healthy while offering nothing.
        "env": [{"name": "FAIL_ON_INIT_ERROR", "value": "true"}],
        "resources": {"requests": {"cpu": "10m", "memory": "32Mi"}},
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "seLinuxOptions": {"type": "spc_t"},  # or SELinux keeps it from the kubelet's socket
        },
        "volumeMounts": [{"name": "sockets", "mountPath": _SOCKETS}],
    }
    if settings.pass_device_specs:
        container["env"].append({"name": "PASS_DEVICE_SPECS", "value": "true"})
        container["securityContext"] = {"privileged": True}  # as NVIDIA's own manifest for this setting
    pod: Object = {
        "serviceAccountName": name,
        "automountServiceAccountToken": False,
        "containers": [container],
        "volumes": [{"name": "sockets", "hostPath": {"path": _SOCKETS, "type": "Directory"}}],
    }
    if pool.container_gpus:
        # The kubelet holds the pod back while the file is missing. Talos shows its kubelet /run only under /var.
        pod["volumes"].append({"name": "gate", "hostPath": {"path": f"/var/{names.PLUGIN_GATE}", "type": "File"}})
        container["volumeMounts"].append({"name": "gate", "mountPath": "/etc/container-gpus.json", "readOnly": True})
    if settings.runtime_class_name:
        pod["runtimeClassName"] = settings.runtime_class_name
    return daemon_set(name, _COMPONENT, options, {names.PUBLISHER_LABEL: name}, pod, _update_strategy(pool))


def _update_strategy(pool: PoolSpec) -> Object:
    """Kubernetes rolls these pods itself, since a restart disturbs no running container. A pause must stop it too."""
    if pool.paused:
        return {"type": "OnDelete"}
    # No surge: two plugins must never overlap.
    return {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": pool.max_unavailable, "maxSurge": 0}}
