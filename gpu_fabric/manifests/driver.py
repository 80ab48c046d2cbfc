"""NVIDIA's driver container, for a FabricManagerPolicy whose driver source is `container`."""

from gpu_fabric.fabric import config, paths, scripts
from gpu_fabric.manifests import common
from gpu_fabric.manifests.common import Object
from gpu_fabric.plan.resolve import driver_daemon_set_name, resolve
from gpu_fabric.spec import names
from gpu_fabric.spec.cluster import DeploymentOptions
from gpu_fabric.spec.fabric import DriverSettings, FabricManagerSettings
from gpu_fabric.spec.pool import PoolSpec

__all__ = ["driver_daemon_set_name", "driver_label", "driver_objects"]

_COMPONENT = "driver"
_PROBE_PERIOD_SECONDS = 5
# The agent has the deadline for a slow driver. A kubelet that gave up first would start the build all over again.
_PROBE_DEADLINE_SECONDS = 86_400
# OpenShift admits a privileged pod only with this. Elsewhere it grants nothing.
_ON_OPENSHIFT = common.scc_rule("privileged")
_CREATED = {"type": "DirectoryOrCreate"}
_FROM_HOST = {"mountPropagation": "HostToContainer"}
_PRIVILEGED = {"privileged": True, "seLinuxOptions": {"level": "s0"}}
_RESOURCES = {"requests": {"cpu": "100m", "memory": "256Mi"}}
_FIRMWARE_PATH = "/sys/module/firmware_class/parameters/path"

# By volume name: the path on the host, options of the volume, options of the mount.
_MOUNTS: dict[str, tuple[str, Object, Object]] = {
    "run-nvidia": ("/run/nvidia", _CREATED, {"mountPropagation": "Bidirectional"}),
    "run-fabric-manager": (paths.RUN_DIR, _CREATED, {}),
    "run-topologyd": ("/run/nvidia-topologyd", _CREATED, {}),
    "var-log": ("/var/log", {}, {}),
    "dev-log": ("/dev/log", {}, {}),
    "os-release": ("/etc/os-release", {}, {"mountPath": "/host-etc/os-release", "readOnly": True}),
    "mellanox-drivers": ("/run/mellanox/drivers", _CREATED, _FROM_HOST),
    "mellanox-sources": ("/run/mellanox/drivers/usr/src", _CREATED, _FROM_HOST),
    "system-devices": ("/sys/devices/system", {"type": "Directory"}, {}),
    "firmware-search-path": (_FIRMWARE_PATH, {}, {}),
    "firmware": (f"{paths.CONTAINER_DRIVER_ROOT}/lib/firmware", _CREATED, {"mountPath": "/lib/firmware"}),
}


def driver_label(pool: PoolSpec) -> str | None:
    """The value of the driver label on the pool's nodes. None also where the DaemonSet exists but goes unused."""
    fabric = resolve(pool).fabric
    return fabric.daemon_set if fabric else None


def driver_objects(
    pool_name: str, settings: FabricManagerSettings | None, placement: DeploymentOptions
) -> dict[str, Object]:
    """The driver's objects by role."""
    name = driver_daemon_set_name(pool_name, settings)
    if name is None or settings is None:
        return {}
    image = placement.mirrored(settings.driver.resolved_image, is_default=settings.driver.image is None)
    pod = {
        "serviceAccountName": name,
        "automountServiceAccountToken": False,
        "hostPID": True,
        "terminationGracePeriodSeconds": 120,
        "initContainers": [_init_container(image)],
        "containers": [_container(settings, image)],
        "volumes": [
            *({"name": key, "hostPath": {"path": path} | volume} for key, (path, volume, _) in _MOUNTS.items()),
            {"name": "host-dev", "hostPath": {"path": "/dev"}},
            *_package_sources(settings.driver).values(),
        ],
    }
    selector = {names.DRIVER_LABEL: name}
    role, binding = common.grant(name, _COMPONENT, placement.namespace, [_ON_OPENSHIFT], within=placement.namespace)
    return {
        "service-account": common.service_account(name, _COMPONENT, placement.namespace),
        "role": role,
        "role-binding": binding,
        "daemonset": common.daemon_set(name, _COMPONENT, placement, selector, pod, {"type": "OnDelete"}),
    }


def _init_container(image: str) -> Object:
    return {
        "name": "wait-for-switches",
        "image": image,
        **_shell(scripts.CONTAINER_INIT),
        "env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}],
        "securityContext": _PRIVILEGED,
        "resources": _RESOURCES,
        "volumeMounts": [{"name": "host-dev", "mountPath": paths.POD_HOST_DEV, "readOnly": True}],
    }


def _container(settings: FabricManagerSettings, image: str) -> Object:
    driver = settings.driver
    probe = {"exec": _shell(scripts.CONTAINER_PROBE), "periodSeconds": _PROBE_PERIOD_SECONDS, "timeoutSeconds": 10}
    return {
        "name": "driver",
        "image": image,
        **_shell(scripts.CONTAINER_START),
        "env": [
            common.field_env("NODE_NAME", "spec.nodeName"),
            common.field_env("NODE_IP", "status.hostIP"),
            {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"},
            {"name": "KERNEL_MODULE_TYPE", "value": driver.kernel_module_type or "auto"},
            # While it is unchanged, a container that was killed comes back without reloading the modules.
            {"name": "DRIVER_CONFIG_DIGEST", "value": common.revision(settings.applied)},
            *config.as_environment(settings.config),
            *_proxy_variables(driver),
        ],
        **({"envFrom": [{"secretRef": {"name": driver.secret_env}}]} if driver.secret_env else {}),
        "securityContext": _PRIVILEGED,
        "resources": _RESOURCES,
        "startupProbe": probe | {"failureThreshold": _PROBE_DEADLINE_SECONDS // _PROBE_PERIOD_SECONDS},
        "readinessProbe": probe,
        "lifecycle": {"preStop": {"exec": _shell(scripts.CONTAINER_STOP)}},
        "volumeMounts": [
            *({"name": key, "mountPath": path} | mount for key, (path, _, mount) in _MOUNTS.items()),
            *({"name": v["name"], "mountPath": path, "readOnly": True} for path, v in _package_sources(driver).items()),
        ],
    }


def _proxy_variables(driver: DriverSettings) -> list[Object]:
    """In both letter cases, since apt reads only the lower one, and other programs only the upper."""
    values = {"http_proxy": driver.proxy, "https_proxy": driver.proxy, "no_proxy": ",".join(driver.no_proxy or ())}
    return [{"name": name, "value": value} for key, value in values.items() if value for name in (key, key.upper())]


def _package_sources(driver: DriverSettings) -> dict[str, Object]:
    """The volumes from which the start-up script sets up the image's package manager, by their path in the pod."""
    volumes: dict[str, Object] = {}
    if driver.uses_host_subscription:
        volumes[paths.POD_HOST_ETC] = {"name": "host-etc", "hostPath": {"path": "/etc"}}
    for path, volume, name in (
        (paths.POD_REPOSITORIES, "repositories", driver.repo_config_map),
        (paths.POD_CERTIFICATES, "certificates", driver.cert_config_map),
    ):
        if name:
            # A pod that waits for a volume is never replaced, so a misspelt name would stay. The script fails instead.
            volumes[path] = {"name": volume, "configMap": {"name": name, "optional": True}}
    return volumes


def _shell(script: str) -> Object:
    return {"command": ["sh", "-c", script]}
