"""The agent's DaemonSet and the controller's Deployment."""

from gpu_fabric.manifests.common import Object, daemon_set, field_env, kube_object, pod_workload
from gpu_fabric.spec import names
from gpu_fabric.spec.cluster import Installation

_HOST = "/host"
_NOBODY = 65532
_LONGEST_AGENT_START_SECONDS = 300
_TOLERATED = (names.STARTUP_TAINT, names.DRAINING_TAINT, "nvidia.com/gpu", "node-role.kubernetes.io/control-plane")


def _container(
    installation: Installation, command: str, arguments: list[str], memory: str, env: list[Object]
) -> Object:
    def probe(path: str, period: int, failures: int) -> Object:
        get = {"path": path, "port": "http"}
        return {"httpGet": get, "periodSeconds": period, "timeoutSeconds": 5, "failureThreshold": failures}

    identity = {"POD_NAME": "metadata.name", "POD_NAMESPACE": "metadata.namespace", "POD_IP": "status.podIP"}
    return {
        "name": command,
        "image": installation.mirrored(installation.image),
        "command": ["gpu-fabric", command],
        "args": [f"--listen=$(POD_IP):{names.HTTP_PORT}", *arguments],
        "env": [*(field_env(name, path) for name, path in identity.items()), *env],
        "ports": [{"name": "http", "containerPort": names.HTTP_PORT}],
        "resources": {"requests": {"cpu": "10m", "memory": memory}},
        "startupProbe": probe("/readyz", 2, 300),
        "readinessProbe": probe("/readyz", 5, 2),  # an agent fails it within 45 s, and a node's status follows
        "livenessProbe": probe("/healthz", 60, 3),
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }


def agent_daemon_set(installation: Installation) -> Object:
    env = [
        field_env("NODE_NAME", "spec.nodeName"),
        field_env("POD_REVISION", f"metadata.annotations['{names.REVISION_ANNOTATION}']"),
    ]
    arguments = [f"--host-root={_HOST}"]
    if installation.kubelet_dir != names.KUBELET_DIR:
        arguments.append(f"--kubelet-dir={installation.kubelet_dir}")
    container = _container(installation, "agent", arguments, "100Mi", env) | {
        "securityContext": {"privileged": True, "runAsUser": 0, "readOnlyRootFilesystem": True},
        "volumeMounts": [{"name": "host", "mountPath": _HOST, "mountPropagation": "HostToContainer"}],
    }
    pod = {
        "serviceAccountName": names.AGENT,
        "hostPID": True,  # to name the processes that hold a GPU
        "containers": [container],
        "volumes": [{"name": "host", "hostPath": {"path": "/", "type": "Directory"}}],
    }
    # The controller replaces the pods, paced. A rolling update would stall on the first dead node.
    agent = daemon_set(names.AGENT, "agent", installation, {names.AGENT_LABEL: "true"}, pod, {"type": "OnDelete"})
    agent["spec"]["template"]["metadata"]["annotations"][names.KNOWS_CORDONS_ANNOTATION] = "true"
    return agent


def controller_deployment(installation: Installation) -> Object:
    settings = installation.controller
    # Half of Pulumi's wait at most, so that the update ends with the node's reason and not with a timeout.
    deadline = min(_LONGEST_AGENT_START_SECONDS, installation.timeout_seconds // 2)
    kubevirt = "--manage-kubevirt" if installation.kubevirt.manage else "--no-manage-kubevirt"
    container = _container(
        installation, "controller", [f"--pod-deadline-seconds={deadline}", kubevirt], "128Mi", []
    ) | {
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": True,
        }
    }
    pod = {
        "serviceAccountName": names.CONTROLLER,
        "priorityClassName": "system-cluster-critical",
        "nodeSelector": {"kubernetes.io/os": "linux"} | settings.node_selector,
        "tolerations": [
            {"key": key, "operator": "Exists"} for key in dict.fromkeys((*_TOLERATED, *settings.tolerated_taints))
        ],
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": _NOBODY,
            "runAsGroup": _NOBODY,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "containers": [container],
    }
    spec = pod_workload(names.CONTROLLER, "controller", installation, pod) | {"replicas": settings.replicas}
    return kube_object("apps/v1", "Deployment", names.CONTROLLER, "controller", installation.namespace, spec=spec)
