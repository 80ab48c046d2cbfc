"""Asking NVIDIA's persistence daemon to let go of GPUs, and to take them again.

nvidia-smi opens every GPU while it runs, whichever one it is asked about. So no two calls may overlap, and none may
overlap a move.
"""

from collections.abc import Sequence

from gpu_fabric.host import Host, HostError
from gpu_fabric.pci.holders import Holder, holders
from gpu_fabric.pci.inventory import Inventory

_DRIVER_CONTAINER = "run/nvidia/driver"
_SOCKET = "run/nvidia-persistenced/socket"
_CLOSE_SECONDS = 30  # the driver tears a GPU down as its last user closes it, one GPU after the other
_POLL_SECONDS = 0.2


def end_persistence(host: Host, inventory: Inventory, addresses: Sequence[str]) -> dict[str, str]:
    """Turn persistence mode off for these GPUs, and wait until they are closed. Returns why not, by address."""
    problems: dict[str, str] = {}
    for index, address in enumerate(addresses):
        try:
            if problem := _run_nvidia_smi(host, address, False):
                problems[address] = problem
        except HostError as error:  # it hangs with every GPU open, and so would the next
            return problems | dict.fromkeys(addresses[index:], str(error))
    ended = [address for address in addresses if address not in problems]
    deadline = host.clock.monotonic() + _CLOSE_SECONDS
    while any(map(_is_closing, holders(host, inventory, ended))) and host.clock.monotonic() < deadline:
        host.clock.sleep(_POLL_SECONDS)
    return problems


def set_persistence(host: Host, address: str, enabled: bool) -> str | None:
    """Returns why not, on failure."""
    try:
        return _run_nvidia_smi(host, address, enabled)
    except HostError as error:
        return str(error)


def _run_nvidia_smi(host: Host, address: str, enabled: bool) -> str | None:
    in_container = any(host.exists(f"{_DRIVER_CONTAINER}/{name}") for name in (_SOCKET, "usr/bin/nvidia-smi"))
    argv = ["nvidia-smi", "-i", address, "-pm", "1" if enabled else "0"]
    done = host.run(argv, root=f"/{_DRIVER_CONTAINER}" if in_container else "/", timeout=30)
    said = (done.stderr.strip() or done.stdout.strip()).partition("\n")[0].rstrip(".")
    return f"`{' '.join(argv)}` failed: {said}." if done.returncode else None


def _is_closing(holder: Holder) -> bool:
    return holder.is_persistence_daemon or holder.command == "nvidia-smi"
