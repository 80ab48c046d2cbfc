"""The files of a freshly booted simulated host, before any driver has loaded."""

import os
import shutil
import struct
import time
import uuid
from collections.abc import Collection
from pathlib import Path

from gpu_fabric.lab.hardware.machines import Device, Machine

RELEASE = "6.12.0-lab"
DEVICES = "sys/bus/pci/devices"
DRIVERS = "sys/bus/pci/drivers"
LANES = 16
ALL_ONES = b"\xff" * 64

_CPU_INFO = {"intel": "vendor_id\t: GenuineIntel", "amd": "vendor_id\t: AuthenticAMD", "grace": "CPU part\t: 0xd4f"}
_ALIASES = """\
alias vfio_pci:v*d*sv*sd*bc*sc*i* vfio_pci
alias vfio_pci:v000015B3d0000101Esv*sd*bc*sc*i* mlx5_vfio_pci
alias vfio_pci:v000010DEd00002342sv*sd*bc*sc*i* nvgrace_gpu_vfio_pci
alias vfio_pci:v000010DEd00002345sv*sd*bc*sc*i* nvgrace_gpu_vfio_pci
"""


def put(path: Path, text: str = "") -> None:
    try:
        _create(str(path), text.encode())
    except FileNotFoundError:
        path.parent.mkdir(parents=True, exist_ok=True)
        _create(str(path), text.encode())


def replace(path: Path, content: bytes) -> None:
    """`put` for a file that is read without the tree's lock, and in sysfs never reads as empty."""
    _create(f"{path}.new", content)
    os.replace(f"{path}.new", path)


def link(path: Path, target: Path) -> None:
    os.symlink(os.path.relpath(target, path.parent), path)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def install(root: Path, modules: list[str]) -> None:
    """What survives a reboot."""
    put(root / f"lib/modules/{RELEASE}/modules.alias", _ALIASES)
    put(root / f"lib/modules/{RELEASE}/modules.dep", "".join(f"kernel/{module}.ko:\n" for module in modules))
    for folder in ("etc", "var/lib", "var/log/pods"):
        (root / folder).mkdir(parents=True, exist_ok=True)


def boot(root: Path, machine: Machine, *, iommu: bool, vfio_ids: list[str], absent: Collection[str]) -> None:
    for name in ("sys", "proc", "dev", "run"):
        (root / name).mkdir(exist_ok=True)
        for child in (root / name).iterdir():
            remove(child)
    arguments = ["root=/dev/sda1", "ro"]
    if machine.cpu != "grace":
        arguments += [f"{machine.cpu}_iommu=on", "iommu=pt"] if iommu else [f"{machine.cpu}_iommu=off"]
    if vfio_ids:
        arguments.append(f"vfio_pci.ids={','.join(vfio_ids)}")
    put(root / "proc/cmdline", " ".join(arguments) + "\n")
    put(root / "proc/cpuinfo", f"processor\t: 0\n{_CPU_INFO[machine.cpu]}\n")
    put(root / "proc/stat", f"btime {int(time.time())}\n")
    put(root / "proc/sys/kernel/osrelease", RELEASE + "\n")
    put(root / "proc/sys/kernel/random/boot_id", f"{uuid.uuid4()}\n")
    put(root / "sys/bus/pci/drivers_probe")
    put(root / "dev/kvm")
    for folder in (DEVICES, DRIVERS, "sys/kernel/iommu_groups", "sys/module"):
        (root / folder).mkdir(parents=True)
    for device in machine.devices:
        if device.address not in absent:
            add_device(root, machine, device, iommu)


def add_device(root: Path, machine: Machine, device: Device, iommu: bool) -> None:
    """Show a function as it is enumerated, with no driver. Its bridge and its physical function come first."""
    folder = folder_of(root, machine, device.address)
    (folder / "power").mkdir(parents=True)
    vendor, product = device.id.split(":")
    code = device.class_code.upper()
    attributes = {
        "vendor": f"0x{vendor}",
        "device": f"0x{product}",
        "class": f"0x{device.class_code}",
        "numa_node": str(device.numa),
        "modalias": f"pci:v0000{vendor.upper()}d0000{product.upper()}sv0000{vendor.upper()}sd00000000"
        f"bc{code[:2]}sc{code[2:4]}i{code[4:]}",
        "driver_override": "(null)",
        "enable": "0",
        "power/runtime_status": "active",
        "power_state": "D0",
        "current_link_width": str(LANES),
        "max_link_width": str(LANES),
        "aer_dev_fatal": fatal_errors(0).strip(),
    }
    if code.startswith("0604") and not device.bridge:
        attributes["aer_rootport_total_err_fatal"] = "0"
    if code.startswith("0300"):
        attributes["boot_vga"] = str(int(device.boot_display))
    if device.vpd:
        attributes["vpd"] = device.vpd
    for name, value in attributes.items():
        _create(f"{folder}/{name}", f"{value}\n".encode())
    _create(f"{folder}/config", config(device))
    if iommu:
        group = root / f"sys/kernel/iommu_groups/{device.group}"
        (group / "devices").mkdir(parents=True, exist_ok=True)
        link(group / "devices" / device.address, folder)
        link(folder / "iommu_group", group)
    if device.physfn:
        parent = folder_of(root, machine, device.physfn)
        count = len(list(parent.glob("virtfn*")))
        link(parent / f"virtfn{count}", folder)
        link(folder / "physfn", parent)
        put(parent / "sriov_numvfs", f"{count + 1}\n")
    link(root / DEVICES / device.address, folder)


def remove_device(root: Path, machine: Machine, device: Device) -> None:
    remove(root / DEVICES / device.address)
    group = root / f"sys/kernel/iommu_groups/{device.group}"
    remove(group / "devices" / device.address)
    if not any(group.glob("devices/*")):
        remove(group)
    remove(folder_of(root, machine, device.address))


def folder_of(root: Path, machine: Machine, address: str) -> Path:
    """A function's own folder, which lies in that of its bridge."""
    if bridge := machine.bridge_of(address):
        return folder_of(root, machine, bridge) / address
    return root / f"sys/devices/pci{address.rpartition(':')[0]}/{address}"


def config(device: Device) -> bytes:
    """The header of a configuration space: the IDs, memory decoding on, and a list of capabilities."""
    vendor, product = (0xFFFF, 0xFFFF) if device.physfn else (int(part, 16) for part in device.id.split(":"))
    return struct.pack("<4HI52x", vendor, product, 0x0002, 0x0010, int(device.class_code, 16) << 8)


def fatal_errors(count: int) -> str:
    """`aer_dev_fatal`, cut to a few of its kinds of error."""
    return f"Undefined 0\nDLP {count}\nSDES 0\nTLP 0\nCmpltTO 0\nMalfTLP 0\nTOTAL_ERR_FATAL {count}\n"


def _create(path: str, content: bytes) -> None:
    # Not pathlib, which is slow: tests build hundreds of hosts.
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
    os.write(descriptor, content)
    os.close(descriptor)
