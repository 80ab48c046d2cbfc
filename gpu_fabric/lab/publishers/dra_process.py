"""The DRA driver as a process of a simulated host: what it sees of the GPU driver, and why it prepares no claim."""

import contextlib
import os
import socket
from typing import Self

from gpu_fabric.lab.hardware import SimulatedHost
from gpu_fabric.spec.resources import DRA_DRIVER

SOCKET = f"{DRA_DRIVER}/dra.sock"  # in the kubelet's folder of plugins
_COMMAND = "gpu-kubelet-plugin"
_REQUEST, _PREPARED = b"prepare", "prepared"
_TIMEOUT_SECONDS = 5


class DraProcess:
    """Like a bind mount, it keeps the driver's root that it found at its start, whatever is put there later."""

    def __init__(self, host: SimulatedHost, driver_root: str, pod_uid: str, *, passthrough: bool) -> None:
        self._host, self._passthrough = host, passthrough
        for pid, (command, _) in host.processes().items():
            if command == _COMMAND:  # of a container that was killed
                host.end_process(pid)
        self._mount_point = host.path(driver_root)
        self._root = os.open(self._mount_point, os.O_PATH)
        self._process = host.hold([], command=_COMMAND, pod_uid=pod_uid)
        mount = host.path(f"proc/{self._process.pid}/root/driver-root")
        mount.parent.mkdir()
        mount.symlink_to(f"/proc/{os.getpid()}/fd/{self._root}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.release()
        os.close(self._root)

    def refusal(self) -> str | None:
        """Why no claim can be prepared."""
        if not self._mount_point.exists() or not self._mount_point.samefile(f"/proc/self/fd/{self._root}"):
            return "the driver's root has no device nodes"
        if self._passthrough and not self._host.exists("usr/bin/fuser"):
            return "timed out waiting for the GPU to be free: the host has no fuser"
        return None

    def answer(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            connection.settimeout(_TIMEOUT_SECONDS)
            if connection.recv(len(_REQUEST)) == _REQUEST:
                connection.sendall((self.refusal() or _PREPARED).encode())


def prepare(host: SimulatedHost) -> str | None:
    """The kubelet's call for a pod's claims. Returns why they are not prepared."""
    path = host.path(f"{host.kubelet_dir}/plugins/{SOCKET}")
    if not path.parent.exists():  # no driver has ever run here, so the slices are a test's own
        return None
    with socket.socket(socket.AF_UNIX) as client, contextlib.ExitStack() as opened:
        client.settimeout(_TIMEOUT_SECONDS)
        try:
            descriptor = os.open(path, os.O_PATH)  # a socket's path holds 108 bytes
            opened.callback(os.close, descriptor)
            client.connect(f"/proc/self/fd/{descriptor}")
            client.sendall(_REQUEST)
            reply = client.recv(1024).decode()
        except OSError:
            reply = ""
    return None if reply == _PREPARED else reply or f"the DRA driver {DRA_DRIVER} does not answer"
