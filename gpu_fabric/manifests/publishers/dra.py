"""NVIDIA's DRA driver for one pool: its kubelet plugin, and what that may do."""

import json
import posixpath

from gpu_fabric.fabric import paths
from gpu_fabric.manifests.common import (
    Object,
    admission_policy,
    daemon_set,
    field_env,
    grant,
    rule,
    scc_rule,
    service_account,
)
from gpu_fabric.manifests.publishers import dra_classes
from gpu_fabric.manifests.publishers.dra_classes import COMPONENT
from gpu_fabric.manifests.slice_guard import own_slices_only
from gpu_fabric.plan.dra import resolve_dra
from gpu_fabric.plan.publishers import NVIDIA_DRA
from gpu_fabric.spec import names, roles, versions
from gpu_fabric.spec.cluster import DeploymentOptions
from gpu_fabric.spec.pool import PoolSpec
from gpu_fabric.spec.resources import DRA_DRIVER

_RENDERED_FOR_ANNOTATION = f"{names.GROUP}/rendered-for"
_HEALTH_PORT = 51516
_CDI = "/var/run/cdi"

# Less than upstream's chart grants: the rest serves compute domains and MPS, which are not deployed.
_RULES = [
    rule("resource.k8s.io", ["resourceslices"], "get list watch create update delete"),
    rule("resource.k8s.io", ["resourceclaims"], "get list watch"),
    rule("", ["nodes"], "get"),
    scc_rule("privileged"),
]


def nvidia_dra_objects(pool: PoolSpec, placement: DeploymentOptions) -> dict[str, Object]:
    """A DraDriver's children, by role."""
    assert pool.dra is not None
    name, pod = NVIDIA_DRA.daemon_set_name(pool.name), _pod(pool, placement)
    plugin = daemon_set(name, COMPONENT, placement, {names.PUBLISHER_LABEL: name}, pod, {"type": "OnDelete"})
    plugin["metadata"]["annotations"] = {_RENDERED_FOR_ANNOTATION: json.dumps(_pool_facts(pool))}
    return {
        **nvidia_dra_access(pool, placement),
        "device-class": dra_classes.pool_class(pool),
        **(dra_classes.standard_classes() if pool.dra.standard_device_classes else {}),
        "daemonset": plugin,
    }


def nvidia_dra_access(pool: PoolSpec, placement: DeploymentOptions) -> dict[str, Object]:
    """The account of the driver's pods, its rights and their confinement."""
    name, namespace = NVIDIA_DRA.daemon_set_name(pool.name), placement.namespace
    role, role_binding = grant(name, COMPONENT, namespace, _RULES)
    guard = own_slices_only(name, namespace, DRA_DRIVER, "the DRA driver")
    policy, policy_binding = admission_policy(name, COMPONENT, guard)
    return {
        "service-account": service_account(name, COMPONENT, namespace),
        "cluster-role": role,
        "cluster-role-binding": role_binding,
        "policy": policy,
        "policy-binding": policy_binding,
    }


def dra_mismatch(pool: PoolSpec, daemon_set: Object) -> str | None:
    """Why the live DaemonSet does not suit the pool as it is now, with the fix. None where it does."""
    name = NVIDIA_DRA.daemon_set_name(pool.name)
    fix = f"run `pulumi up` in the stack that declares the DraDriver of pool {pool.name}"
    annotations = daemon_set.get("metadata", {}).get("annotations") or {}
    try:
        rendered = dict(json.loads(annotations[_RENDERED_FOR_ANNOTATION]))
    except (KeyError, TypeError, ValueError):
        return f"DaemonSet {name} has no readable annotation {_RENDERED_FOR_ANNOTATION}; {fix}"
    changes = [
        f"{key} {rendered.get(key, 'unknown')} (now {now})"
        for key, now in _pool_facts(pool).items()
        if rendered.get(key) != now
    ]
    if any(change.startswith("fabricManager") for change in changes):
        fix += ". A pool's `dra` key cannot see a FabricManagerPolicy that is declared on its own: declare both one way"
    return f"DaemonSet {name} was rendered for {', '.join(changes)}; {fix}" if changes else None


def _pool_facts(pool: PoolSpec) -> dict[str, str]:
    """Everything outside `pool.dra` that the objects follow from."""
    return {
        "workload": pool.workload,
        "fabricManager.mode": roles.fabric_mode(pool),
        "fabricManager.driver.source": roles.driver_source(pool),
        "driver root": resolve_dra(pool).driver_root,
        "devices": " ".join(pool.devices.ids or pool.devices.addresses or ("all",)),
    }


def _pod(pool: PoolSpec, options: DeploymentOptions) -> Object:
    dra = resolve_dra(pool)
    root, gates = dra.driver_root, dra.feature_gates
    image = options.mirrored(dra.image, is_default=pool.dra is None or pool.dra.image is None)
    registry, plugins = f"{options.kubelet_dir}/plugins_registry", f"{options.kubelet_dir}/plugins"
    shared_env = {
        "NVIDIA_DRIVER_ROOT": root,
        "NVIDIA_VISIBLE_DEVICES": "void",
        "KUBELET_REGISTRAR_DIRECTORY_PATH": registry,
        "KUBELET_PLUGINS_DIRECTORY_PATH": plugins,
    }
    env = shared_env | {
        "CDI_ROOT": _CDI,
        "HEALTHCHECK_PORT": str(_HEALTH_PORT),
        "HTTP_ENDPOINT": ":8080",
        "IMAGE_NAME": image,
        "IMAGE_PULL_POLICY": options.image_pull_policy,
        "METRICS_PATH": "/metrics",
        "NVIDIA_MIG_CONFIG_DEVICES": "all",
    }
    mounts = [
        _host_mount("plugins-registry", registry),
        _host_mount("plugins", plugins, mountPropagation="Bidirectional"),
        _host_mount("cdi", _CDI),
        _host_mount("driver-root", root, "/driver-root", mountPropagation="HostToContainer"),
    ]
    if gates:
        env["FEATURE_GATES"] = ",".join(f"{gate}={str(on).lower()}" for gate, on in gates.items())
    if versions.PASSTHROUGH_GATE in gates:
        env["HOST_ROOT"] = "/host-root"
        mounts += [
            _host_mount("host-root", "/", "/host-root", "Directory", readOnly=True, mountPropagation="HostToContainer"),
            _host_mount("modules", "/lib/modules", kind="Directory", readOnly=True, mountPropagation="HostToContainer"),
            _host_mount("sys", "/sys/", kind="Directory", mountPropagation="Bidirectional"),
            _host_mount("proc", "/proc/", kind="Directory", mountPropagation="Bidirectional"),
        ]
    if versions.PARTITION_GATE in gates:
        # Beside the GPU Operator, use the path through the driver's root that NVIDIA's own guide gives.
        inside_driver = roles.driver_source(pool) == "gpu-operator" or root == "/"
        env["NVIDIA_FABRICMANAGER_UNIX_SOCKET"] = f"{'/driver-root' if inside_driver else ''}{paths.SOCKET}"
        if not inside_driver:
            mounts.append(_host_mount("fabric-manager", paths.RUN_DIR))
    # A driver container mounts its root after this pod has started, which only the parent folder shows.
    access: Object = {"readOnly": True} if root == "/" else {"mountPropagation": "HostToContainer"}
    parent = _host_mount("driver-root-parent", posixpath.dirname(root), "/driver-root-parent", **access)
    probe = {"grpc": {"port": _HEALTH_PORT, "service": "liveness"}, "timeoutSeconds": 10}
    common = {
        "image": image,
        "securityContext": {"privileged": True},
        "resources": {"requests": {"cpu": "10m", "memory": "64Mi"}},
    }
    wait_for_driver = common | {
        "name": "wait-for-driver",
        "command": ["bash", "/usr/bin/kubelet-plugin-prestart.sh"],
        "env": _env(shared_env),
        "volumeMounts": [parent[1]],
    }
    plugin = common | {
        "name": "gpus",
        "command": ["/usr/bin/gpu-kubelet-plugin", "-v", "4"],
        "env": [
            field_env("NODE_NAME", "spec.nodeName"),
            field_env("NAMESPACE", "metadata.namespace"),
            field_env("SERVICE_ACCOUNT_NAME", "spec.serviceAccountName"),
            *_env(env),
        ],
        "startupProbe": probe | {"periodSeconds": 1, "failureThreshold": 600},
        "livenessProbe": probe | {"periodSeconds": 30, "failureThreshold": 3},
        "volumeMounts": [mount for _, mount in mounts],
    }
    return {
        "serviceAccountName": NVIDIA_DRA.daemon_set_name(pool.name),
        "initContainers": [wait_for_driver],
        "containers": [plugin],
        "volumes": [volume for volume, _ in (*mounts, parent)],
    }


def _env(values: dict[str, str]) -> list[Object]:
    return [{"name": name, "value": value} for name, value in sorted(values.items())]


def _host_mount(
    name: str, path: str, at: str = "", kind: str = "DirectoryOrCreate", **options: object
) -> tuple[Object, Object]:
    """A hostPath volume and its mount."""
    return {"name": name, "hostPath": {"path": path, "type": kind}}, {"name": name, "mountPath": at or path, **options}
