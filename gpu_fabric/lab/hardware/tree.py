"""The files of a freshly booted simulated host, before any driver has loaded."""

import os
import shutil
import uuid
from pathlib import Path

from gpu_fabric.lab.hardware.machines import Device, Machine

RELEASE = "6.12.0-lab"
DEVICES = "sys/bus/pci/devices"
DRIVERS = "sys/bus/pci/drivers"

_CPU_INFO = {"intel": "vendor_id\t: GenuineIntel", "amd": "vendor_id\t: AuthenticAMD", "grace": "CPU part\t: 0xd4f"}
_ALIASES = """\
alias vfio_pci:v*d*sv*sd*bc*sc*i* vfio_pci
alias vfio_pci:v000015B3d0000101Esv*sd*bc*sc*i* mlx5_vfio_pci
alias vfio_pci:v000010DEd00002342sv*sd*bc*sc*i* nvgrace_gpu_vfio_pci
alias vfio_pci:v000010DEd00002345sv*sd*bc*sc*i* nvgrace_gpu_vfio_pci
"""


def put(path: Path, text: str = "") -> None:
    try:
        path.write_text(text)
    except FileNotFoundError:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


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


def boot(root: Path, machine: Machine, *, iommu: bool, vfio_ids: list[str]) -> None:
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
    put(root / "proc/sys/kernel/osrelease", RELEASE + "\n")
    put(root / "proc/sys/kernel/random/boot_id", f"{uuid.uuid4()}\n")
    put(root / "sys/bus/pci/drivers_probe")
    put(root / "dev/kvm")
    for folder in (DEVICES, DRIVERS, "sys/kernel/iommu_groups", "sys/module"):
        (root / folder).mkdir(parents=True)
    for device in machine.devices:
        _add_device(root, device, iommu)
    for device in machine.devices:
        if device.physfn:
            parent = root / DEVICES / device.physfn
            count = len(list(parent.glob("virtfn*")))
            (parent / f"virtfn{count}").symlink_to(f"../{device.address}")
            (root / DEVICES / device.address / "physfn").symlink_to(f"../{device.physfn}")
            put(parent / "sriov_numvfs", f"{count + 1}\n")


def _add_device(root: Path, device: Device, iommu: bool) -> None:
    folder = root / DEVICES / device.address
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
        "power/runtime_status": "suspended",
    }
    if code.startswith("0300"):
        attributes["boot_vga"] = str(int(device.boot_display))
    if device.vpd:
        attributes["vpd"] = device.vpd
    for name, value in attributes.items():
        put(folder / name, value + "\n")
    if iommu:
        members = root / f"sys/kernel/iommu_groups/{device.group}/devices"
        members.mkdir(parents=True, exist_ok=True)
        os.symlink(f"../../../../bus/pci/devices/{device.address}", members / device.address)
        os.symlink(f"../../../../kernel/iommu_groups/{device.group}", folder / "iommu_group")
