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
from gpu_fabric.spec import names, roles, versions
from gpu_fabric.spec.cluster import Placement
from gpu_fabric.spec.pool import PoolSpec
from gpu_fabric.spec.publishing import DraSettings
from gpu_fabric.spec.resources import DRA_DRIVER

_RENDERED_FOR_ANNOTATION = f"{names.GROUP}/rendered-for"
_HEALTH_PORT = 51516
_REGISTRY = "/var/lib/kubelet/plugins_registry"
_PLUGINS = "/var/lib/kubelet/plugins"
_CDI = "/var/run/cdi"

# Less than upstream's chart grants: the rest serves compute domains and MPS, which are not deployed.
_RULES = [
    rule("resource.k8s.io", ["resourceslices"], "get list watch create update delete"),
    rule("resource.k8s.io", ["resourceclaims"], "get list watch"),
    rule("", ["nodes"], "get"),
    scc_rule("privileged"),
]


def daemon_set_name(pool: PoolSpec) -> str:
    return f"gpu-fabric-dra-{pool.name}"


def dra_objects(pool: PoolSpec, placement: Placement) -> dict[str, Object]:
    """A DraDriver's children, by role. Only `pool.dra` decides which roles there are.

    They outlive `enabled: false`: a node keeps its driver pod until its last VM has ended.
    """
    if pool.dra is None:
        return {}
    name, namespace = daemon_set_name(pool), placement.namespace
    role, role_binding = grant(name, COMPONENT, namespace, _RULES)
    policy, policy_binding = admission_policy(name, COMPONENT, _own_slices_only(name, namespace))
    pod = _pod(pool, pool.dra, placement)
    plugin = daemon_set(name, COMPONENT, placement, {names.PUBLISHER_LABEL: name}, pod, {"type": "OnDelete"})
    plugin["metadata"]["annotations"] = {_RENDERED_FOR_ANNOTATION: json.dumps(_pool_facts(pool))}
    return {
        "service-account": service_account(name, COMPONENT, namespace),
        "cluster-role": role,
        "cluster-role-binding": role_binding,
        "policy": policy,
        "policy-binding": policy_binding,
        "device-class": dra_classes.pool_class(pool),
        **(dra_classes.standard_classes() if pool.dra.standard_device_classes else {}),
        "daemonset": plugin,
    }


def dra_mismatch(pool: PoolSpec, daemon_set: Object) -> str | None:
    """Why the live DaemonSet does not suit the pool as it is now, with the fix. None where it does."""
    fix = f"run `pulumi up` in the stack that declares the DraDriver of pool {pool.name}"
    annotations = daemon_set.get("metadata", {}).get("annotations") or {}
    try:
        rendered = dict(json.loads(annotations[_RENDERED_FOR_ANNOTATION]))
    except (KeyError, TypeError, ValueError):
        return f"DaemonSet {daemon_set_name(pool)} has no readable annotation {_RENDERED_FOR_ANNOTATION}; {fix}"
    changes = [
        f"{key} {rendered.get(key, 'unknown')} (now {now})"
        for key, now in _pool_facts(pool).items()
        if rendered.get(key) != now
    ]
    if any(change.startswith("fabricManager") for change in changes):
        fix += ". A pool's `dra` key cannot see a FabricManagerPolicy that is declared on its own: declare both one way"
    return f"DaemonSet {daemon_set_name(pool)} was rendered for {', '.join(changes)}; {fix}" if changes else None


def _pool_facts(pool: PoolSpec) -> dict[str, str]:
    """Everything outside `pool.dra` that the objects follow from."""
    return {
        "workload": pool.workload,
        "fabricManager.mode": roles.fabric_mode(pool),
        "fabricManager.driver.source": _driver_source(pool),
        "driver root": _driver_root(pool),
        "devices": " ".join(pool.devices.ids or pool.devices.addresses or ("all",)),
    }


def _driver_source(pool: PoolSpec) -> str:
    return pool.fabric_manager.driver_source if pool.fabric_manager else "host"


def _driver_root(pool: PoolSpec) -> str:
    if pool.dra is not None and pool.dra.driver_root:
        return pool.dra.driver_root
    if _driver_source(pool) != "host":
        return paths.CONTAINER_DRIVER_ROOT
    return "/usr/local" if pool.node_image is not None and pool.node_image.os == "talos" else "/"


def _feature_gates(pool: PoolSpec, dra: DraSettings) -> dict[str, bool]:
    gates = dict(dra.feature_gates)
    if pool.workload != "container":
        gates |= {versions.PASSTHROUGH_GATE: True, versions.METADATA_GATE: True}
    if roles.fabric_mode(pool) == "shared-nvswitch":
        gates[versions.PARTITION_GATE] = True
    return dict(sorted(gates.items()))


def _pod(pool: PoolSpec, dra: DraSettings, placement: Placement) -> Object:
    root, gates = _driver_root(pool), _feature_gates(pool, dra)
    shared_env = {
        "NVIDIA_DRIVER_ROOT": root,
        "NVIDIA_VISIBLE_DEVICES": "void",
        "KUBELET_REGISTRAR_DIRECTORY_PATH": _REGISTRY,
        "KUBELET_PLUGINS_DIRECTORY_PATH": _PLUGINS,
    }
    env = shared_env | {
        "CDI_ROOT": _CDI,
        "HEALTHCHECK_PORT": str(_HEALTH_PORT),
        "HTTP_ENDPOINT": ":8080",
        "IMAGE_NAME": dra.driver_image,
        "IMAGE_PULL_POLICY": placement.image_pull_policy,
        "METRICS_PATH": "/metrics",
        "NVIDIA_MIG_CONFIG_DEVICES": "all",
    }
    mounts = [
        _host_mount("plugins-registry", _REGISTRY),
        _host_mount("plugins", _PLUGINS, mountPropagation="Bidirectional"),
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
        inside_driver = _driver_source(pool) == "gpu-operator" or root == "/"
        env["NVIDIA_FABRICMANAGER_UNIX_SOCKET"] = f"{'/driver-root' if inside_driver else ''}{paths.SOCKET}"
        if not inside_driver:
            mounts.append(_host_mount("fabric-manager", paths.RUN_DIR))
    # A driver container mounts its root after this pod has started, which only the parent folder shows.
    options: Object = {"readOnly": True} if root == "/" else {"mountPropagation": "HostToContainer"}
    parent = _host_mount("driver-root-parent", posixpath.dirname(root), "/driver-root-parent", **options)
    probe = {"grpc": {"port": _HEALTH_PORT, "service": "liveness"}, "timeoutSeconds": 10}
    common = {
        "image": dra.driver_image,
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
        "serviceAccountName": daemon_set_name(pool),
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


def _own_slices_only(account: str, namespace: str) -> Object:
    slices = {
        "apiGroups": ["resource.k8s.io"],
        "apiVersions": ["*"],
        "operations": ["CREATE", "UPDATE", "DELETE"],
        "resources": ["resourceslices"],
    }
    is_driver = f"request.userInfo.username == 'system:serviceaccount:{namespace}:{account}'"
    node = "request.userInfo.extra[?'authentication.kubernetes.io/node-name'][0].orValue('')"
    # Both the node and the driver of a slice are immutable, so an update needs no look at the old one.
    return {
        "matchConstraints": {"resourceRules": [slices]},
        "matchConditions": [{"name": "dra-driver", "expression": is_driver}],
        "variables": [
            {"name": "node", "expression": node},
            {"name": "slice", "expression": "(request.operation == 'DELETE' ? oldObject : object).spec"},
        ],
        "validations": [
            {
                "expression": "variables.node != '' && variables.slice.?nodeName.orValue('') == variables.node"
                f" && variables.slice.pool.name == variables.node && variables.slice.driver == '{DRA_DRIVER}'",
                "message": f"the DRA driver may change only the {DRA_DRIVER} slices of the node that its pod runs on",
                "reason": "Forbidden",
            }
        ],
    }
