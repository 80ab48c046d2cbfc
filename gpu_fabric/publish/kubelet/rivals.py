"""Other publishers of NVIDIA GPUs on this node, and the pods that use GPUs through them."""

import contextlib
import os
import re
import socket
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from gpu_fabric.host import Host
from gpu_fabric.pci.address import FULL_ADDRESS
from gpu_fabric.pci.inventory import DEVICES, read_function
from gpu_fabric.plan.node_plan import GpuGroup
from gpu_fabric.plan.publishers import CHIP, RIVALS, RivalTraits, RunBy, SeenAs
from gpu_fabric.publish.kubelet import sockets
from gpu_fabric.publish.kubelet.device_ids import address_of
from gpu_fabric.publish.kubelet.pod_resources import PodDevices
from gpu_fabric.spec.resources import DRA_DRIVER

_BOTTLEROCKET_MARKER = "etc/nvidia-dra-driver-gpu/enabled"
# NVIDIA's network operator also publishes under nvidia.com, and KubeVirt has plugins for kvm and tun.
_CONTAINER_RESOURCE = re.compile(r"nvidia\.com/(?:gpu|mig-).*")
_VFIO_RESOURCE = re.compile(rf"nvidia\.com/(?:pgpu|nvswitch|{CHIP}.*)")
_GPU_UUID = re.compile(r"GPU-[0-9a-f-]{36}")


@dataclass(frozen=True)
class OtherPublisher:
    """A publisher of NVIDIA GPUs that is not the agent, and how it was noticed."""

    kind: SeenAs
    evidence: str

    def __str__(self) -> str:
        return f"{RIVALS[self.kind].title} ({self.evidence})"


def scan(host: Host, allocatable: Mapping[str, frozenset[str]]) -> list[OtherPublisher]:
    """The other publishers that are running, one of each kind. `allocatable` are the kubelet's healthy devices."""
    found: dict[SeenAs, OtherPublisher] = {}
    for publisher in _sightings(host, allocatable):
        found.setdefault(publisher.kind, publisher)
    return list(found.values())


def is_rival(other: OtherPublisher, group: GpuGroup) -> bool:
    if group.publisher.run_by is RunBy.USER:
        # People turn ours off to run their own. That clashes only if theirs needs the GPUs on NVIDIA's driver.
        return group.binder == "agent" and RIVALS[other.kind].needs_nvidia_driver
    return other.kind not in group.publisher.seen_as


def keeping_off(host: Host, allocatable: Mapping[str, frozenset[str]], ours: Collection[str]) -> set[SeenAs]:
    """The kinds of device plugin that are known to offer only other GPUs than `ours`."""
    elsewhere: dict[SeenAs, bool] = {}
    for resource, ids in allocatable.items():
        if kind := _publisher_of(host, resource, ids):
            # A number may be an IOMMU group or a cdev, so it proves nothing.
            named = [set() if each.isdecimal() else _gpus_named(host, each) for each in ids]
            elsewhere[kind] = elsewhere.get(kind, True) and all(gpus and gpus.isdisjoint(ours) for gpus in named)
    return {kind for kind, holds in elsewhere.items() if holds}


def how_to_stop(rivals: Collection[OtherPublisher]) -> str:
    return next(filter(None, (RIVALS[rival.kind].how_to_stop for rival in rivals)), "Stop it on this node.")


def stamp(host: Host) -> object:
    """A value that changes when a publisher may have come or gone. It is much cheaper than `scan`."""
    paths = sockets.KubeletPaths.of(host)
    return [sockets.identity(folder) for folder in (paths.device_plugins, paths.registry)]


def _sightings(host: Host, allocatable: Mapping[str, frozenset[str]]) -> Iterator[OtherPublisher]:
    if host.read(_BOTTLEROCKET_MARKER):
        yield OtherPublisher("host-dra", f"/{_BOTTLEROCKET_MARKER} turns it on")
    for resource, ids in sorted(allocatable.items()):
        if kind := _publisher_of(host, resource, ids):
            yield OtherPublisher(kind, f"it offers {resource}")
    paths = sockets.KubeletPaths.of(host)
    for kind, traits in RIVALS.items():
        for folder, pattern in _sockets_of(traits, paths):
            for name in host.names(paths.on_host(folder)):
                theirs = re.match(pattern, name) and not name.startswith(sockets.OWN_PREFIX)
                if theirs and _listens(folder / name):
                    yield OtherPublisher(kind, f"it listens on {paths.on_host(folder / name)}")


def _sockets_of(traits: RivalTraits, paths: sockets.KubeletPaths) -> Iterator[tuple[Path, str]]:
    """Each folder in which such a publisher listens, with a pattern for the socket's name."""
    if traits.plugin_socket:
        yield paths.device_plugins, traits.plugin_socket
    if traits.dra_driver:
        yield paths.registry, re.escape(traits.dra_driver)
        yield paths.of_driver(traits.dra_driver), r".*\.sock"


def _listens(path: Path) -> bool:
    """Whether a socket takes connections. No call is made, which could take a health update from the kubelet."""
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


def _publisher_of(host: Host, resource: str, ids: Collection[str]) -> SeenAs | None:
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
        members = [address] if re.fullmatch(FULL_ADDRESS, address) and host.exists(f"{DEVICES}/{address}") else []
    return {address for address in members if (function := read_function(host, address)) and function.is_primary}


def named_gpus(host: Host, listed: PodDevices) -> set[str]:
    """The GPUs that a pod has from other plugins, as far as their IDs tell for certain."""
    return {
        address
        for resource, ids in listed.devices
        for identifier in ids
        if not address_of(identifier) and not identifier.isdecimal() and _publisher_of(host, resource, ids)
        for address in _gpus_named(host, identifier)
    }


def uses(host: Host, listed: PodDevices, addresses: Collection[str]) -> bool:
    """Whether a pod has any of these GPUs, from anyone. A GPU that cannot be told from the others counts."""
    if DRA_DRIVER in listed.claims:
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
