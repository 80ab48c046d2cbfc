"""A one-node cluster on this machine, with its kubelet and containerd confined to namespaces. Needs root.

While it runs, the calling thread and whatever it starts are in the node's network namespace, which has only loopback.
The kubelet's /var/lib/kubelet is `host_root`/var/lib/kubelet, so an agent given that tree finds its sockets.
"""

import contextlib
import ctypes
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

import pytest

from gpu_fabric.lab import programs
from gpu_fabric.lab.control_plane import running_control_plane
from gpu_fabric.lab.processes import wait_for
from tests.kubelet import cgroups, containerd
from tests.kubelet.node import NODE, Node, require

_HERE = Path(__file__).parent
_ADDRESS = "10.99.0.1"
_CLONE_NEWNET = 0x40000000


class NamespacedNode(Node):
    def __init__(self, plane, folder, host_root, init, kubelet_settings):
        super().__init__(plane, folder, _ADDRESS, {"type": "loopback"}, kubelet_settings)
        self.host_root = host_root
        self._init = init

    def run(self, *command, check=True):
        enter = ["nsenter", f"--target={_only_child(self._init.pid)}", "--mount", "--pid", "--net", "--uts", "--ipc"]
        done = subprocess.run([*enter, *command], capture_output=True, text=True, check=False)
        assert not check or done.returncode == 0, done.stderr
        return done

    def add_device_nodes(self, paths):
        """The runtime wants a real character device at each granted path. These act like /dev/null."""
        script = 'for path; do mkdir -p "${path%/*}"; [ -e "$path" ] || mknod "$path" c 1 3; done'
        self.run("sh", "-ec", script, "sh", *paths)

    def _run_in_background(self, line):
        self._init.stdin.write(f"{line}\n".encode())
        self._init.stdin.flush()


@contextlib.contextmanager
def running_node(make_host=None, **kubelet_settings):
    """`make_host(path)` fills the node's tree first. `kubelet_settings` are KubeletConfiguration fields."""
    if os.geteuid() != 0:
        pytest.skip("a kubelet in namespaces needs root")
    require("unshare", "nsenter")
    for name in ("etcd", "kubelet"):  # while there is still a network to install them from
        programs.program(name)
    containerd.folder()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gfk-", dir="/tmp")))
        host_root = folder / "host"
        if make_host:
            make_host(host_root)
        own = stack.enter_context(cgroups.own_cgroups(folder.name))
        init = stack.enter_context(_namespaces(folder, host_root, own))
        stack.enter_context(_network_of(init.pid))
        plane = stack.enter_context(running_control_plane(node_lifecycle=True))
        node = NamespacedNode(plane, folder, host_root, init, kubelet_settings)
        node.start()
        yield node


@contextlib.contextmanager
def _namespaces(folder, host_root, own_cgroups):
    """Everything inside ends when the input of its first process closes, so also when this process dies."""
    join = "".join(f"echo $$ >{shlex.quote(str(cgroup / 'cgroup.procs'))}; " for cgroup in own_cgroups)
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
        if cgroups.is_v2():
            cgroups.delegate(*own_cgroups)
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
