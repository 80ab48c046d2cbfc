"""Where the kubelet and its plugins keep their sockets, under the host root."""

from pathlib import Path

PLUGIN_FOLDER = "var/lib/kubelet/device-plugins"
REGISTRY_FOLDER = "var/lib/kubelet/plugins_registry"
REGISTRATION = f"{PLUGIN_FOLDER}/kubelet.sock"
POD_RESOURCES = "var/lib/kubelet/pod-resources/kubelet.sock"
OWN_PREFIX = "gpu-fabric-"  # of the names of our sockets


def identity(socket: Path) -> tuple[int, int] | None:
    """What tells a socket from its successor at the same path. Inode numbers alone are reused."""
    try:
        found = socket.stat()
    except OSError:
        return None
    return found.st_ino, found.st_mtime_ns
