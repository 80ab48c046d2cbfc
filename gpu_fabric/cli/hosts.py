"""What the commands that work on one host share, without click."""

from collections.abc import Iterable
from pathlib import Path

from gpu_fabric.host import LAB_FOLDER, Host
from gpu_fabric.pci import Notice

__all__ = ["notice_lines", "open_host", "resolve_state_dir"]


def open_host(root: Path) -> Host:
    """The lab's simulated host if the tree is one of the lab's, else the real one."""
    if (root / LAB_FOLDER).exists():
        from gpu_fabric.lab.hardware import SimulatedHost

        return SimulatedHost(root)
    return Host(root)


def resolve_state_dir(host: Host, state_dir: Path | None) -> Path:
    """The value of `--state-dir`, or its default."""
    return state_dir or host.path("var/lib/gpu-fabric")


def notice_lines(label: str, notices: Iterable[Notice]) -> list[str]:
    """One line for each message, with all the addresses that it is about."""
    addresses: dict[tuple[str, str], list[str]] = {}
    for notice in notices:
        addresses.setdefault((notice.reason, notice.message), []).extend(filter(None, [notice.address]))
    return [
        f"{label} {', '.join(about) or 'host'}: {reason}: {message}" for (reason, message), about in addresses.items()
    ]
