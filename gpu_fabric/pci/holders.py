"""Which processes have a function open. A scan can prove "busy" but not "free": the kernel has users of its own."""

import ctypes
import os
import re
import stat
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from gpu_fabric.host import Host
from gpu_fabric.pci.address import address_key
from gpu_fabric.pci.inventory import DEVICES, Function, Inventory, Kind

__all__ = ["Holder", "holders"]

_Number = tuple[int, int]

_GPU_MAJOR = 195
_ANONYMOUS_VFIO = "anon_inode:[vfio-device]"
# As /proc/PID/comm shows them, cut to 15 characters.
_FABRIC_MANAGERS = ("nv-fabricmanage", "nvlsm")
_PERSISTENCE_DAEMON = "nvidia-persiste"
# Every node of NVIDIA's modules. Each counts as a use of them, also with no GPU behind it.
_NVIDIA_NODE = re.compile(
    r"/dev/nvidia(\d+|ctl|-modeset|-nvlink|-nvswitch(\d+|ctl)|-uvm(-tools)?|-vgpu\w+|-caps[-a-z]*/[-a-z]+\d+)"
    r"( \(deleted\))?$"
)
_POD_UID = r"pod([0-9a-f]{8}(?:[-_]?[0-9a-f]{4}){3}[-_]?[0-9a-f]{12})"
_SHARED_MAPPING = re.compile(rb"\n0*([0-9a-f]+)-0*([0-9a-f]+) ...s \S+ \S+ \S+ +(.+)")

_AT_FDCWD, _AT_STATX_DONT_SYNC, _STATX_TYPE = -100, 0x4000, 1
_statx = getattr(ctypes.CDLL(None), "statx", None)


class Holder(NamedTuple):
    """A process that has a function open."""

    address: str
    pid: int | None  # None: the kernel says that the function is open, by no process that we can see
    command: str
    through: Literal["vfio", "nvidia"]
    pod_uid: str | None = None
    pod: str | None = None  # "namespace/name"

    @property
    def is_persistence_daemon(self) -> bool:
        return self.command.startswith(_PERSISTENCE_DAEMON)

    @property
    def is_fabric_manager(self) -> bool:
        return self.command.startswith(_FABRIC_MANAGERS)

    def __str__(self) -> str:
        if self.pid is None:
            return "a process that is not visible from here"
        pod = self.pod or self.pod_uid
        text = f"{self.command} (pid {self.pid}{f', pod {pod}' if pod else ''})"
        # A tenant's process chooses its own name, and this reaches an administrator's terminal.
        return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def holders(host: Host, inventory: Inventory, addresses: Iterable[str]) -> list[Holder]:
    """Every process that holds one of `addresses`, by descriptor or mapping. A vfio group's holder holds all of it."""
    functions = [inventory.functions[address] for address in addresses if address in inventory.functions]
    nodes = _DeviceNodes(host, inventory, functions)
    switches = {function.address for function in functions if function.kind is Kind.NVSWITCH and function.spoils_group}
    if not nodes.by_name and not switches:
        return []

    open_by_pid: dict[int, set[str]] = {}
    anonymous = []
    proc = str(host.path("proc"))
    for pid in map(int, filter(str.isdecimal, host.names("proc"))):
        found = set()
        if switches and (host.read(f"proc/{pid}/comm") or "").startswith(_FABRIC_MANAGERS):
            found |= switches
        for name, link in _open_files(f"{proc}/{pid}"):
            if name == _ANONYMOUS_VFIO:
                anonymous.append(pid)
            elif name.startswith("/"):
                found |= nodes.reached_by(name, link)
        if found:
            open_by_pid[pid] = found

    # A vfio device descriptor does not say which device it is, but the kernel says which devices are open.
    explained = set().union(*open_by_pid.values())
    unexplained = {
        function.address
        for function in functions
        if function.on_vfio
        and function.address not in explained
        and any(member.on_vfio and open_in_vm(host, member.address) for member in inventory.group_of(function.address))
    }
    suspects = {pid for pid in anonymous if not _has_vfio_node(f"{proc}/{pid}")} if unexplained else set()
    for pid in suspects:
        open_by_pid.setdefault(pid, set()).update(unexplained)

    result = [] if suspects else [Holder(address, None, "", "vfio") for address in unexplained]
    pods = _pod_names(host) if open_by_pid else {}
    for pid, found in open_by_pid.items():
        command, uid = _command(host, pid), pod_uid(host, pid)
        for address in found:
            through: Literal["vfio", "nvidia"] = "vfio" if inventory.functions[address].on_vfio else "nvidia"
            result.append(Holder(address, pid, command, through, uid, pods.get(uid or "")))
    return sorted(result, key=lambda holder: (address_key(holder.address), holder.pid or 0))


def nvidia_holders(host: Host) -> list[Holder]:
    """Every process that has a node of NVIDIA's driver open, once each and with no address."""
    proc = str(host.path("proc"))
    pids = [
        pid
        for pid in sorted(map(int, filter(str.isdecimal, host.names("proc"))))
        if any(_is_nvidias(name, link) for name, link in _open_files(f"{proc}/{pid}"))
    ]
    pods, uids = _pod_names(host) if pids else {}, {pid: pod_uid(host, pid) for pid in pids}
    return [Holder("", pid, _command(host, pid), "nvidia", uid, pods.get(uid or "")) for pid, uid in uids.items()]


def _is_nvidias(name: str, link: str) -> bool:
    if _NVIDIA_NODE.search(name):
        return True
    number = _device_number(link) if name.startswith("/") else None
    return number is not None and number[0] == _GPU_MAJOR


def open_in_vm(host: Host, address: str) -> bool:
    """Whether a function on vfio is open. vfio enables and wakes a device only for that long; neither read blocks."""
    folder = f"{DEVICES}/{address}"
    return host.read(f"{folder}/enable") not in (None, "0") and (
        host.read(f"{folder}/power/runtime_status") != "suspended"
    )


class _DeviceNodes:
    """The device nodes that lead to some functions. Containers rename nodes, so a number counts before a name."""

    def __init__(self, host: Host, inventory: Inventory, functions: list[Function]) -> None:
        self.by_name: dict[str, set[str]] = defaultdict(set)
        self._by_number: dict[_Number, set[str]] = defaultdict(set)
        self._numbered: set[str] = set()
        for function in functions:
            for name, number in _nodes_of(host, inventory, function):
                self.by_name[name].add(function.address)
                if number := number or _device_number(str(host.path(f"dev/{name}"))):
                    self._by_number[number].add(function.address)
                    self._numbered.add(name)

    def reached_by(self, path: str, link: str) -> set[str]:
        number = _device_number(link)
        if number in self._by_number:
            return self._by_number[number]
        name = path.removesuffix(" (deleted)").rpartition("/dev/")[2]
        return set() if number and name in self._numbered else self.by_name.get(name, set())


def _nodes_of(host: Host, inventory: Inventory, function: Function) -> Iterator[tuple[str, _Number | None]]:
    def listed(relative: str) -> _Number | None:
        match = re.fullmatch(r"(\d+):(\d+)", host.read(f"{relative}/dev") or "")
        return (int(match[1]), int(match[2])) if match else None

    folder = f"{DEVICES}/{function.address}"
    if function.on_vfio:
        yield f"vfio/{function.group}", listed(f"sys/class/vfio/{function.group}")
        for member in inventory.group_of(function.address):
            if member.cdev:
                yield f"vfio/devices/{member.cdev}", listed(f"{DEVICES}/{member.address}/vfio-dev/{member.cdev}")
    elif function.driver == "nvidia-nvswitch":
        # Nothing tells which node is which switch, and Fabric Manager opens them all.
        yield from ((name, None) for name in host.names("dev") if re.fullmatch(r"nvidia-nvswitch\d+", name))
    elif function.driver:
        information = host.read(f"proc/driver/nvidia/gpus/{function.address}/information") or ""
        if match := re.search(r"Device Minor:\s*(\d+)", information):
            yield f"nvidia{match[1]}", (_GPU_MAJOR, int(match[1]))
        for name in host.names(f"{folder}/drm"):
            yield f"dri/{name}", listed(f"{folder}/drm/{name}")


def _open_files(process: str) -> Iterator[tuple[str, str]]:
    """The name of each descriptor and shared mapping, with the link in /proc that leads to the file itself."""
    try:
        for descriptor in os.listdir(f"{process}/fd"):
            link = f"{process}/fd/{descriptor}"
            try:
                yield os.readlink(link), link
            except OSError:
                continue
    except OSError:
        pass  # the process has ended, or is not ours to see
    try:
        with open(f"{process}/maps", "rb", buffering=0) as file:
            maps = b"\n" + file.read()
    except OSError:
        return
    for start, end, name in _SHARED_MAPPING.findall(maps):
        yield os.fsdecode(name), f"{process}/map_files/{start.decode()}-{end.decode()}"


def _has_vfio_node(process: str) -> bool:
    return any(re.search(r"/vfio/(\d+|devices/vfio\d+)$", name) for name, _ in _open_files(process))


def _device_number(path: str) -> _Number | None:
    """A character device's major and minor. Unlike stat, statx need not ask a file server, which may be down."""
    buffer = ctypes.create_string_buffer(256)
    if _statx and _statx(_AT_FDCWD, os.fsencode(path), _AT_STATX_DONT_SYNC, _STATX_TYPE, buffer) == 0:
        mode, major, minor = struct.unpack_from("=28xH98xII", buffer)
    else:
        try:
            status = os.stat(path)
        except OSError:
            return None
        mode, major, minor = status.st_mode, os.major(status.st_rdev), os.minor(status.st_rdev)
    return (major, minor) if stat.S_ISCHR(mode) else None


def _command(host: Host, pid: int) -> str:
    short = host.read(f"proc/{pid}/comm") or "unknown"
    program = (host.read(f"proc/{pid}/cmdline") or "").partition("\0")[0].rpartition("/")[2]
    return program if len(short) == 15 and program.startswith(short) else short


def pod_uid(host: Host, pid: int) -> str | None:
    match = re.search(_POD_UID, host.read(f"proc/{pid}/cgroup") or "")
    return match[1].replace("_", "-") if match else None


def _pod_names(host: Host) -> dict[str, str]:
    """By UID, from the kubelet's log folders, which are named NAMESPACE_NAME_UID."""
    folders = (name.split("_") for name in host.names("var/log/pods"))
    return {parts[2]: f"{parts[0]}/{parts[1]}" for parts in folders if len(parts) == 3}
