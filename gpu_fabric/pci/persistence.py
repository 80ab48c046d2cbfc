"""Asking NVIDIA's persistence daemon to let go of one GPU, and to take it again."""

from gpu_fabric.host import Host, HostError

_DRIVER_CONTAINER = "run/nvidia/driver"
_SOCKET = "run/nvidia-persistenced/socket"


def set_persistence(host: Host, address: str, enabled: bool) -> str | None:
    """Returns why not, on failure."""
    in_container = any(host.exists(f"{_DRIVER_CONTAINER}/{name}") for name in (_SOCKET, "usr/bin/nvidia-smi"))
    argv = ["nvidia-smi", "-i", address, "-pm", "1" if enabled else "0"]
    try:
        done = host.run(argv, root=f"/{_DRIVER_CONTAINER}" if in_container else "/", timeout=30)
    except HostError as error:
        return str(error)
    said = (done.stderr.strip() or done.stdout.strip()).partition("\n")[0].rstrip(".")
    return f"`{' '.join(argv)}` failed: {said}." if done.returncode else None
