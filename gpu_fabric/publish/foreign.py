"""Other publishers of NVIDIA GPUs on this node, and the pods that use GPUs through them."""

import contextlib
import os
import re
import socket
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from gpu_fabric.host import Host
from gpu_fabric.pci.inventory import DEVICES, read_function
from gpu_fabric.publish import wire
from gpu_fabric.publish.devices import address_of
from gpu_fabric.publish.endpoint import OWN_SOCKET_PREFIX
from gpu_fabric.publish.pod_resources import PodDevices

PublisherKind = Literal["nvidia-device-plugin", "dra", "host-dra", "vfio-plugin"]

_DRA_DRIVER = "gpu.nvidia.com"
_REGISTRY = "var/lib/kubelet/plugins_registry"
_BOTTLEROCKET_MARKER = "etc/nvidia-dra-driver-gpu/enabled"
_NAMES: dict[PublisherKind, str] = {
    "nvidia-device-plugin": "NVIDIA's device plugin",
    "dra": "NVIDIA's DRA driver",
    "host-dra": "Bottlerocket's own DRA driver",
    "vfio-plugin": "another passthrough device plugin",
}
# NVIDIA's network operator also publishes under nvidia.com, and KubeVirt has plugins for kvm and tun.
_CHIP = r"(?:G[A-Z]|TU|AD)\d{2,3}"
_CONTAINER_RESOURCE = re.compile(r"nvidia\.com/(?:gpu|mig-).*")
_VFIO_RESOURCE = re.compile(rf"nvidia\.com/(?:pgpu|nvswitch|{_CHIP}.*)")
_SOCKETS: tuple[tuple[PublisherKind, str, re.Pattern[str]], ...] = (
    ("nvidia-device-plugin", wire.PLUGIN_FOLDER, re.compile(r"nvidia(?:\.sock|-gpu|-mig|GPU)")),
    ("vfio-plugin", wire.PLUGIN_FOLDER, re.compile(rf".*-(?:pgpu|nvswitch|{_CHIP}\w*)\.sock")),
    ("dra", _REGISTRY, re.compile(re.escape(_DRA_DRIVER))),
    ("dra", f"var/lib/kubelet/plugins/{_DRA_DRIVER}", re.compile(r".*\.sock")),
)
_PCI_ADDRESS = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_GPU_UUID = re.compile(r"GPU-[0-9a-f-]{36}")


@dataclass(frozen=True)
class Publisher:
    kind: PublisherKind
    evidence: str

    def __str__(self) -> str:
        return f"{_NAMES[self.kind]} ({self.evidence})"


def publishers(host: Host, allocatable: Mapping[str, frozenset[str]]) -> list[Publisher]:
    """One of each kind that is running, given the kubelet's healthy devices. Ours is not among them."""
    found: dict[PublisherKind, Publisher] = {}
    for publisher in _sightings(host, allocatable):
        found.setdefault(publisher.kind, publisher)
    return list(found.values())


def stamp(host: Host) -> object:
    """Changes when a publisher may have come or gone, and costs next to nothing."""
    return [wire.identity(host.path(folder)) for folder in (wire.PLUGIN_FOLDER, _REGISTRY)]


def _sightings(host: Host, allocatable: Mapping[str, frozenset[str]]) -> Iterator[Publisher]:
    if host.read(_BOTTLEROCKET_MARKER):
        yield Publisher("host-dra", f"/{_BOTTLEROCKET_MARKER} turns it on")
    for resource, ids in sorted(allocatable.items()):
        if kind := _publisher_of(host, resource, ids):
            yield Publisher(kind, f"it offers {resource}")
    for kind, folder, pattern in _SOCKETS:
        for name in host.names(folder):
            if pattern.match(name) and not name.startswith(OWN_SOCKET_PREFIX) and _listens(host.path(folder) / name):
                yield Publisher(kind, f"it listens on /{folder}/{name}")


def _listens(path: Path) -> bool:
    """Only connects. A call could take a health update that was meant for the kubelet."""
    with socket.socket(socket.AF_UNIX) as probe, contextlib.ExitStack() as opened:
        probe.setblocking(False)
        try:
            # Through a descriptor: a path that fits a socket's 108 bytes on the host may not below the host root.
            descriptor = os.open(path, os.O_PATH)
            opened.callback(os.close, descriptor)
            probe.connect(f"/proc/self/fd/{descriptor}")
        except BlockingIOError:  # its backlog is full
            return True
        except OSError:
            return False
    return True


def _publisher_of(host: Host, resource: str, ids: Collection[str]) -> PublisherKind | None:
    if not ids or any(map(address_of, ids)):
        return None
    if any(identifier.startswith(("GPU-", "MIG-")) for identifier in ids) and resource.startswith("nvidia.com/"):
        return "nvidia-device-plugin"
    if _VFIO_RESOURCE.fullmatch(resource) or all(_gpus_named(host, identifier) for identifier in ids):
        return "nvidia-device-plugin" if any(map(_GPU_UUID.match, ids)) else "vfio-plugin"
    return "nvidia-device-plugin" if _CONTAINER_RESOURCE.fullmatch(resource) else None


def _gpus_named(host: Host, identifier: str) -> set[str]:
    """The GPUs or NVSwitches behind a device ID, which may be an address, a UUID or an IOMMU group."""
    if uuid := _GPU_UUID.match(identifier):
        gpus = "proc/driver/nvidia/gpus"
        return {a for a in host.names(gpus) if uuid.group() in (host.read(f"{gpus}/{a}/information") or "")}
    if identifier.isdecimal():
        on_vfio = host.exists(f"dev/vfio/{identifier}")
        members = host.names(f"sys/kernel/iommu_groups/{identifier}/devices") if on_vfio else []
    else:
        address = address_of(identifier) or identifier.lower()
        members = [address] if _PCI_ADDRESS.fullmatch(address) and host.exists(f"{DEVICES}/{address}") else []
    return {address for address in members if (function := read_function(host, address)) and function.is_primary}


def uses(host: Host, listed: PodDevices, addresses: Collection[str]) -> bool:
    """Whether a pod has any of these GPUs, from anyone. A GPU that cannot be told from the others counts."""
    if _DRA_DRIVER in listed.claims:
        return True
    for resource, ids in listed.devices:
        named = [_gpus_named(host, identifier) for identifier in ids]
        # Kata's plugin numbers its devices by cdev, which can pass for another GPU's group.
        if all(named) and not (_VFIO_RESOURCE.fullmatch(resource) and any(map(str.isdecimal, ids))):
            if any(address in addresses for gpus in named for address in gpus):
                return True
        elif _publisher_of(host, resource, ids):
            return True
    return False
