"""A one-node cluster with a real kubelet, containerd and scheduler, confined to namespaces. Needs root.

While it runs, the calling thread and whatever it starts are in the node's network namespace, which has only loopback.
The kubelet's /var/lib/kubelet is `host_root`/var/lib/kubelet, so an agent given that tree finds its sockets.
"""

import contextlib
import ctypes
import hashlib
import io
import json
import os
import shlex
import shutil
import subprocess
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
import tomli_w

from gpu_fabric.kube import kinds
from gpu_fabric.lab import programs
from gpu_fabric.lab.control_plane import running_control_plane
from gpu_fabric.lab.processes import wait_for

NODE = "node1"
IMAGE = "localhost/workload:test"

_HERE = Path(__file__).parent
_ADDRESS = "10.99.0.1"
_CNI_PLUGINS = "/usr/lib/cni"
_CGROUPS = Path("/sys/fs/cgroup")
_CONTAINERD_SOCKET = "/run/containerd/containerd.sock"
_CLONE_NEWNET = 0x40000000


@dataclass(frozen=True)
class Report:
    """What a container of IMAGE saw. Times are in seconds since the epoch."""

    env: dict
    nodes: set
    started: float
    ended: float | None
    watched: list


class Node:
    """`plane` is the control plane and `api` its administrator. Logs are in `folder`."""

    def __init__(self, plane, folder, host_root, init, kubelet_settings):
        self.plane, self.api, self.folder, self.host_root = plane, plane.api, folder, host_root
        self._init = init
        self._write_configuration(kubelet_settings)

    def start(self):
        self._spawn("containerd", "containerd", "--config", self.folder / "containerd.toml")
        wait_for(lambda: self.run("test", "-S", _CONTAINERD_SOCKET, check=False).returncode == 0, "containerd")
        self.import_image(_workload_image(self.folder))
        self.start_kubelet()
        wait_for(self._schedulable, "the node to be ready")

    def run(self, *command, check=True):
        """Run a command to its end, inside the node."""
        enter = ["nsenter", f"--target={_only_child(self._init.pid)}", "--mount", "--pid", "--net", "--uts", "--ipc"]
        done = subprocess.run([*enter, *command], capture_output=True, text=True, check=False)
        assert not check or done.returncode == 0, done.stderr
        return done

    def import_image(self, archive):
        self.run("ctr", "--namespace=k8s.io", "images", "import", archive)

    def add_device_nodes(self, paths):
        """The runtime wants a real character device at each granted path. These act like /dev/null."""
        script = 'for path; do mkdir -p "${path%/*}"; [ -e "$path" ] || mknod "$path" c 1 3; done'
        self.run("sh", "-ec", script, "sh", *paths)

    def start_kubelet(self):
        flags = [f"--config={self.folder}/kubelet.json", f"--kubeconfig={self.plane.kubeconfig}"]
        self._spawn("kubelet", programs.program("kubelet"), *flags, f"--node-ip={_ADDRESS}")

    def stop_kubelet(self):
        """With SIGKILL, so its sockets stay behind. Containers keep running."""
        stopped = self.folder / "kubelet.stopped"
        stopped.unlink(missing_ok=True)
        self._tell(f"kill -9 $kubelet; wait $kubelet; touch {shlex.quote(str(stopped))}")
        wait_for(stopped.exists, "the kubelet to stop")

    def create_pod(self, name, limits=None, *, namespace="default", seconds=None, watch=None, **spec):
        """A pod of IMAGE that ends after `seconds`, or never. It reads the file `watch` as it starts and ends."""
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
        if watch:
            container["env"] = [{"name": "WATCH", "value": f"/watch/{watch.name}"}]
            container["volumeMounts"] = [{"name": "watch", "mountPath": "/watch", "readOnly": True}]
            defaults["volumes"] = [{"name": "watch", "hostPath": {"path": str(watch.parent)}}]
        metadata = {"name": name, "namespace": namespace}
        return self.api.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": defaults | spec})

    def pod(self, name, namespace="default"):
        return self.api.get(kinds.POD, name, namespace)

    def report(self, name, namespace="default"):
        """What the pod's latest container printed, or None before it has started."""
        logs = f"/var/log/pods/{namespace}_{name}_{self.pod(name, namespace)['metadata']['uid']}/main"
        text = self.run("sh", "-c", 'cd "$1" && cat "$(ls -v | tail -1)"', "sh", logs, check=False).stdout
        lines = [fields[3:] for line in text.splitlines() if len(fields := line.split(" ", 4)) == 5]
        times = {key: float(value) for key, value in lines if key in ("started", "ended")}
        if "started" not in times:
            return None
        env = dict(value.split("=", 1) for key, value in lines if key == "env")
        nodes, watched = ([value for key, value in lines if key == kind] for kind in ("node", "watched"))
        return Report(env, set(nodes), times["started"], times.get("ended"), watched)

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

    def _spawn(self, name, *command):
        log = shlex.quote(str(self.folder / f"{name}.log"))
        self._tell(f"{shlex.join(map(str, command))} >>{log} 2>&1 & {name}=$!")

    def _tell(self, line):
        self._init.stdin.write(f"{line}\n".encode())
        self._init.stdin.flush()

    def _write_configuration(self, kubelet_settings):
        networks = self.folder / "cni"
        networks.mkdir()
        loopback = {"cniVersion": "0.3.1", "name": "loopback", "plugins": [{"type": "loopback"}]}
        (networks / "loopback.conflist").write_text(json.dumps(loopback))
        cri = {
            "sandbox_image": IMAGE,
            "restrict_oom_score_adj": True,
            "cni": {"bin_dir": _CNI_PLUGINS, "conf_dir": str(networks)},
        }
        containerd = {
            "version": 2,
            "disabled_plugins": ["io.containerd.internal.v1.opt"],
            "plugins": {"io.containerd.grpc.v1.cri": cri},
        }
        (self.folder / "containerd.toml").write_text(tomli_w.dumps(containerd))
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
            # Open to all, but only this network namespace can reach it.
            "address": _ADDRESS,
            "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
        }
        (self.folder / "kubelet.json").write_text(json.dumps(kubelet | kubelet_settings))


@contextlib.contextmanager
def running_node(make_host=None, **kubelet_settings):
    """`make_host(path)` fills the node's tree first. `kubelet_settings` are KubeletConfiguration fields."""
    _require_tools()
    for name in ("etcd", "kubelet"):  # while there is still a network to install them from
        programs.program(name)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gfk-", dir="/tmp")))
        host_root = folder / "host"
        if make_host:
            make_host(host_root)
        init = stack.enter_context(_namespaces(folder, host_root, stack.enter_context(_own_cgroups(folder.name))))
        stack.enter_context(_network_of(init.pid))
        plane = stack.enter_context(running_control_plane(node_lifecycle=True))
        node = Node(plane, folder, host_root, init, kubelet_settings)
        try:
            node.start()
        except Exception as error:
            for log in folder.glob("*.log"):
                error.add_note(f"{log.name}:\n{log.read_text(errors='replace')[-2000:]}")
            raise
        yield node


def _require_tools():
    if os.geteuid() != 0:
        pytest.skip("a real kubelet needs root")
    if not (_CGROUPS / "memory").is_dir():
        pytest.skip("the kubelet's confinement is written for cgroup v1")
    tools = ("containerd", "ctr", "runc", "gcc", "ip", "unshare", "nsenter", f"{_CNI_PLUGINS}/loopback")
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        pytest.skip(f"{', '.join(missing)} not found; install the packages in .ci/packages/kubelet.txt")


@contextlib.contextmanager
def _own_cgroups(name):
    """A child of this process's cgroup in every hierarchy, for the kubelet to take as its root."""
    made = []
    try:
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, current = line.split(":", 2)
            parent = _CGROUPS / (controllers.removeprefix("name=") or "unified") / current.lstrip("/")
            (parent / name).mkdir()
            made.append(parent / name)
            if controllers == "cpuset":
                for setting in ("cpuset.cpus", "cpuset.mems"):
                    (parent / name / setting).write_text((parent / setting).read_text())
        yield made
    finally:
        wait_for(lambda: all([_remove_cgroup(cgroup) for cgroup in made]), "the node's cgroups to empty")  # noqa: C419


def _remove_cgroup(cgroup):
    with contextlib.suppress(OSError):
        for path, _, _ in os.walk(cgroup, topdown=False):
            os.rmdir(path)
    return not cgroup.exists()


@contextlib.contextmanager
def _namespaces(folder, host_root, cgroups):
    """Everything inside ends when the input of its first process closes, so also when this process dies."""
    join = "".join(f"echo $$ >{shlex.quote(str(cgroup / 'cgroup.procs'))}; " for cgroup in cgroups)
    unshare = "unshare --net --mount --pid --uts --ipc --cgroup --fork --kill-child --mount-proc --propagation private"
    command = [*unshare.split(), "bash", _HERE / "enter.sh", folder, host_root, NODE, _ADDRESS]
    environment = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "AWS_EC2_METADATA_DISABLED": "true"}
    log = folder / "init.log"
    with (
        log.open("wb") as output,
        subprocess.Popen(
            ["sh", "-ec", f'{join}exec "$@"', "sh", *command],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=environment,
        ) as init,
    ):
        wait_for(lambda: (folder / "entered").exists() or init.poll() is not None, "the node's namespaces")
        assert init.poll() is None, log.read_text()
        yield init


def _only_child(pid):
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if stat.read_text().rpartition(")")[2].split()[1] == str(pid):
                return stat.parent.name
    raise AssertionError("the node's first process has ended")


@contextlib.contextmanager
def _network_of(pid):
    def enter(namespace):
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET) != 0:
            raise OSError(ctypes.get_errno(), "setns failed")

    with open("/proc/thread-self/ns/net") as outside, open(f"/proc/{pid}/ns/net") as inside:
        enter(inside)
        try:
            yield
        finally:
            enter(outside)


def _workload_image(folder):
    """An archive in `docker save` form that holds one static program."""
    subprocess.run(["gcc", "-static", "-Os", "-s", "-o", folder / "workload", _HERE / "workload.c"], check=True)
    layer = _tar({"workload": (folder / "workload").read_bytes()})
    config = {
        "architecture": "amd64",
        "os": "linux",
        "config": {"Entrypoint": ["/workload"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"]}]
    files = {
        "layer.tar": layer,
        "config.json": json.dumps(config).encode(),
        "manifest.json": json.dumps(manifest).encode(),
    }
    archive = folder / "workload.tar"
    archive.write_bytes(_tar(files))
    return archive


def _tar(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), 0o755
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()
