"""Where the kubelet and its plugins keep their sockets."""

from pathlib import Path
from typing import NamedTuple

from gpu_fabric.host import Host
from gpu_fabric.spec.names import KUBELET_DIR

OWN_PREFIX = "gpu-fabric-"  # of the names of our sockets


class KubeletPaths(NamedTuple):
    """The folders and sockets of the kubelet whose `--root-dir` is `kubelet_dir`, below `host_root`."""

    host_root: Path
    kubelet_dir: str = KUBELET_DIR

    @classmethod
    def of(cls, host: Host) -> "KubeletPaths":
        return cls(host.root, host.kubelet_dir)

    @property
    def device_plugins(self) -> Path:
        # It ignores --root-dir. MicroK8s links it there, and an absolute link would lead out of the host root.
        usual = self.host_root / KUBELET_DIR.lstrip("/")
        return (self._root if usual.is_symlink() else usual) / "device-plugins"

    @property
    def registration(self) -> Path:
        return self.device_plugins / "kubelet.sock"

    @property
    def registry(self) -> Path:
        return self._root / "plugins_registry"

    @property
    def pod_resources(self) -> Path:
        return self._root / "pod-resources/kubelet.sock"

    def of_driver(self, name: str) -> Path:
        return self._root / "plugins" / name

    def on_host(self, path: Path) -> str:
        """One of these paths as the node itself sees it."""
        return f"/{path.relative_to(self.host_root)}"

    @property
    def _root(self) -> Path:
        return self.host_root / self.kubelet_dir.lstrip("/")


def identity(socket: Path) -> tuple[int, int] | None:
    """What tells a socket from its successor at the same path. Inode numbers alone are reused."""
    try:
        found = socket.stat()
    except OSError:
        return None
    return found.st_ino, found.st_mtime_ns
