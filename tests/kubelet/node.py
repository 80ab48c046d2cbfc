"""A real kubelet and containerd that join a control plane as one node.

namespaces.py runs them on this machine, and emulated.py in the emulated host.
"""

import abc
import json
import shlex
import shutil
from dataclasses import dataclass

import pytest
import tomli_w

from gpu_fabric.kube import kinds
from gpu_fabric.lab import programs
from gpu_fabric.lab.processes import wait_for
from tests.kubelet import containerd, workload
from tests.kubelet.workload import IMAGE

NODE = "node1"

_CNI_PLUGINS = "/usr/lib/cni"
_CONTAINERD_SOCKET = "/run/containerd/containerd.sock"
_START_SECONDS = 300


def require(*tools):
    """Skip the calling test unless the container runtime and these further tools are installed."""
    tools += ("containerd", "ctr", "runc", "gcc", "ip", f"{_CNI_PLUGINS}/loopback")
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        pytest.skip(f"{', '.join(missing)} not found; install the packages in .ci/packages/kubelet.txt")


@dataclass(frozen=True)
class Report:
    """What a container of IMAGE saw. Times are in seconds since the epoch."""

    env: dict
    nodes: set
    started: float
    ended: float | None
    watched: list
    files: dict


class Node(abc.ABC):
    """A node and its pods. `plane` is the control plane and `api` its administrator.

    The node must be able to read `folder`. `network` is a CNI plugin's configuration, and `kubelet_settings` are
    KubeletConfiguration fields.
    """

    def __init__(self, plane, folder, address, network, kubelet_settings):
        self.plane, self.api, self.folder, self.address = plane, plane.api, folder, address
        self._write_configuration(network, kubelet_settings)

    @abc.abstractmethod
    def run(self, *command, check=True):
        """Run a command to its end, inside the node."""

    @abc.abstractmethod
    def _run_in_background(self, line):
        """Start a line of shell inside the node."""

    def start(self):
        try:
            path = f"PATH={containerd.folder()}:/usr/sbin:/usr/bin:/sbin:/bin:/busybox"  # it looks there for its shim
            self._spawn("containerd", "env", path, "containerd", "--config", self.folder / "containerd.toml")
            wait_for(lambda: self._succeeds("test", "-S", _CONTAINERD_SOCKET), "containerd", _START_SECONDS)
            self.import_image(workload.archive(self.folder))
            self.start_kubelet()
            wait_for(self._schedulable, "the node to be ready", _START_SECONDS)
        except Exception as error:
            error.add_note(self.logs())
            raise

    def logs(self):
        """The ends of the logs of the kubelet, containerd and every container."""
        return self.run("sh", "-c", "tail -n 30 /var/log/*.log /var/log/pods/*/*/*.log", check=False).stdout

    def import_image(self, archive):
        self.run("ctr", "--namespace=k8s.io", "images", "import", archive)

    def start_kubelet(self):
        flags = [f"--config={self.folder}/kubelet.json", f"--kubeconfig={self.plane.kubeconfig}"]
        flags.append("--housekeeping-interval=10m")  # of containers' statistics, which no test reads
        self._spawn("kubelet", programs.program("kubelet"), *flags, f"--node-ip={self.address}")

    def stop_kubelet(self):
        """With SIGKILL, so its sockets stay behind. Containers keep running."""
        pid = self.run("cat", "/run/kubelet.pid").stdout.strip()
        self.run("sh", "-c", f"kill -9 {pid}")
        wait_for(lambda: not self._succeeds("test", "-e", f"/proc/{pid}"), "the kubelet to stop")

    def create_pod(self, name, limits=None, *, namespace="default", seconds=None, watch=None, template=None, **spec):
        """A pod of IMAGE that ends after `seconds`, or never. It reads the file `watch` as it starts and ends.

        With a `template`, it has a claim from that under the name "gpus".
        """
        container = {
            "name": "main",
            "image": IMAGE,
            "imagePullPolicy": "Never",
            "args": [] if seconds is None else [str(int(seconds * 1000))],
            "resources": {"limits": {resource: str(count) for resource, count in (limits or {}).items()}},
        }
        defaults = {
            "containers": [container],
            "hostNetwork": True,
            "restartPolicy": "Never",
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
        }
        if template:
            container["resources"]["claims"] = [{"name": "gpus"}]
            defaults["resourceClaims"] = [{"name": "gpus", "resourceClaimTemplateName": template}]
        if watch:
            container["env"] = [{"name": "WATCH", "value": f"/watch/{watch.name}"}]
            container["volumeMounts"] = [{"name": "watch", "mountPath": "/watch", "readOnly": True}]
            defaults["volumes"] = [{"name": "watch", "hostPath": {"path": str(watch.parent)}}]
        metadata = {"name": name, "namespace": namespace}
        return self.api.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": defaults | spec})

    def pod(self, name, namespace="default"):
        return self.api.get(kinds.POD, name, namespace)

    def log(self, name, namespace="default", container="main"):
        """The lines that the latest run of a pod's container has printed."""
        logs = f"/var/log/pods/{namespace}_{name}_{self.pod(name, namespace)['metadata']['uid']}/{container}"
        text = self.run("sh", "-c", 'cd "$1" && cat "$(ls -v | tail -1)"', "sh", logs, check=False).stdout
        return [fields[3] for line in text.splitlines() if len(fields := line.split(" ", 3)) == 4]

    def report(self, name, namespace="default"):
        """What the pod's latest container printed, or None before it has started."""
        lines = [fields for line in self.log(name, namespace) if len(fields := line.split(" ", 1)) == 2]
        times = {key: float(value) for key, value in lines if key in ("started", "ended")}
        if "started" not in times:
            return None
        env = dict(value.split("=", 1) for key, value in lines if key == "env")
        nodes, watched = ([value for key, value in lines if key == kind] for kind in ("node", "watched"))
        files = dict(value.split(" ", 1) for key, value in lines if key == "file")
        return Report(env, set(nodes), times["started"], times.get("ended"), watched, files)

    def delete_pods(self, *names, namespace="default"):
        """Delete these pods, or all of the namespace's, and wait until they have gone."""
        names = names or [pod["metadata"]["name"] for pod in self.api.items(kinds.POD, namespace)]
        for name in names:
            self.api.delete(kinds.POD, name, namespace)
        wait_for(lambda: not any(self.pod(name, namespace) for name in names), "the pods to go")

    def status(self):
        return self.api.get(kinds.NODE, NODE)["status"]

    def _schedulable(self):
        node = self.api.get(kinds.NODE, NODE)
        conditions = {c["type"]: c["status"] for c in node["status"]["conditions"]} if node else {}
        return conditions.get("Ready") == "True" and not node["spec"].get("taints")

    def _succeeds(self, *command):
        return self.run(*command, check=False).returncode == 0

    def _spawn(self, name, *command):
        line = shlex.join(map(str, command))
        self._run_in_background(f"GOGC=400 {line} >>/var/log/{name}.log 2>&1 & echo $! >/run/{name}.pid")

    def _write_configuration(self, network, kubelet_settings):
        networks = self.folder / "cni"
        networks.mkdir()
        (networks / "pods.conflist").write_text(
            json.dumps({"cniVersion": "0.3.1", "name": "pods", "plugins": [network]})
        )
        cri = {
            "sandbox_image": IMAGE,
            "enable_cdi": True,
            "restrict_oom_score_adj": True,
            "cni": {"bin_dir": _CNI_PLUGINS, "conf_dir": str(networks)},
        }
        settings = {
            "version": 2,
            "disabled_plugins": ["io.containerd.internal.v1.opt"],
            "plugins": {"io.containerd.grpc.v1.cri": cri},
        }
        (self.folder / "containerd.toml").write_text(tomli_w.dumps(settings))
        kubelet = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "containerRuntimeEndpoint": f"unix://{_CONTAINERD_SOCKET}",
            "cgroupDriver": "cgroupfs",
            "oomScoreAdj": 0,
            "failSwapOn": False,
            "protectKernelDefaults": True,
            "makeIPTablesUtilChains": False,
            "resolvConf": "",
            "imageGCHighThresholdPercent": 100,
            "evictionHard": {"memory.available": "0%"},
            "volumePluginDir": "/var/lib/volume-plugins",
            # Open to all, but nothing outside the node's network can reach it.
            "address": self.address,
            "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
        }
        (self.folder / "kubelet.json").write_text(json.dumps(kubelet | kubelet_settings))
