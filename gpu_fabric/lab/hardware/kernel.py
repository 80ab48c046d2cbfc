"""The simulated kernel: its answers to sysfs writes, and its modules. tests/pci/contract.py holds it to a real one."""

import contextlib
import errno
import itertools
import os
import re
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpu_fabric.lab.hardware import tree
from gpu_fabric.lab.hardware.machines import Device, Machine
from gpu_fabric.lab.hardware.tree import DEVICES, DRIVERS, put, remove

_Matcher = Callable[[Device], bool]


def _of(vendor: str, *classes: str) -> _Matcher:
    return lambda device: device.id.startswith(vendor) and device.class_code.startswith(classes)


def _only_by_override(device: Device) -> bool:
    return False


MODULES: dict[str, dict[str, _Matcher]] = {
    "pcieport": {"pcieport": _of("", "0604")},
    "ahci": {"ahci": _of("", "0106")},
    "ast": {"ast": _of("1a03", "03")},
    "r8169": {"r8169": _of("10ec", "02")},
    "mlx5_core": {"mlx5_core": _of("15b3", "02")},
    "snd_hda_intel": {"snd_hda_intel": _of("", "0403")},
    "xhci_pci": {"xhci_hcd": _of("", "0c03")},
    "i2c_nvidia_gpu": {"nvidia-gpu": _of("10de", "0c80")},
    "nvidia": {"nvidia": _of("10de", "03"), "nvidia-nvswitch": _of("10de", "0680")},
    "nouveau": {"nouveau": _of("10de", "03")},
    "nova_core": {"NovaCore": _of("10de", "03")},
    "pci_stub": {"pci-stub": _only_by_override},
    "vfio_pci": {"vfio-pci": _only_by_override},
    "nvgrace_gpu_vfio_pci": {"nvgrace_gpu_vfio_pci": _only_by_override},
}
_MATCHERS = {driver: matcher for drivers in MODULES.values() for driver, matcher in drivers.items()}
_VFIO = ("vfio-pci", "nvgrace_gpu_vfio_pci")
_SHARES_GROUP = (*_VFIO, "pci-stub", "pcieport")


class WouldBlockError(Exception):
    """The write waits for a device, beyond the reach of signals."""

    def __init__(self, address: str) -> None:
        super().__init__(f"this would hang the caller until {address} is released")
        self.address = address


@dataclass
class State:
    """What the kernel knows beyond the files it shows."""

    iommu: bool
    nvidia_driver: bool
    vfio_ids: list[str]
    holds: dict[str, list[str]] = field(default_factory=dict)  # addresses, by PID
    unbinding: dict[str, str] = field(default_factory=dict)  # the driver that waits to let go, by address
    markers: dict[str, str] = field(default_factory=dict)  # the address that a child waits for, by its marker
    faults: list[dict[str, Any]] = field(default_factory=list)
    unplug_requests: list[str] = field(default_factory=list)
    next_pid: int = 1000
    unreachable: list[str] = field(default_factory=list)
    leaving: list[str] = field(default_factory=list)  # removed, and in sysfs until their holders let go
    widths: dict[str, int] = field(default_factory=dict)  # of narrowed links, by address
    wakes: list[str] = field(default_factory=list)
    # What the firmware and the hardware do at every boot.
    absent: list[str] = field(default_factory=list)
    regions: dict[str, str] = field(default_factory=dict)  # the kind of reserved region, by address
    claims: dict[str, str] = field(default_factory=dict)  # who has part of a function's memory, by address
    remapping: bool = True

    def after_reboot(self, iommu: bool) -> "State":
        kept = ("unplug_requests", "next_pid", "absent", "regions", "claims", "remapping")
        return State(iommu, self.nvidia_driver, self.vfio_ids, **{name: getattr(self, name) for name in kept})


def _fail(code: int) -> OSError:
    return OSError(code, os.strerror(code))


class Kernel:
    """Acts on a tree and its `State`. The caller holds the tree's lock."""

    def __init__(self, root: Path, machine: Machine, state: State) -> None:
        self.root, self.machine, self.state = root, machine, state
        self.devices = {device.address: device for device in machine.devices}

    def driver(self, address: str) -> str | None:
        try:
            return os.readlink(f"{self.root}/{DEVICES}/{address}/driver").rpartition("/")[2]
        except OSError:
            return None

    def write(self, relative: str, text: str) -> None:
        if not (self.root / relative).is_file():
            raise _fail(errno.ENOENT)
        if not text:
            return
        value = text.partition("\n")[0]
        if match := re.fullmatch(rf"{DEVICES}/([^/]+)/driver_override", relative):
            self.lock_device(match[1])
            put(self.root / relative, f"{value or '(null)'}\n")
            # The text "(null)" reads the same as no override, and blocks every driver.
            hidden = self.root / DEVICES / match[1] / ".override-is-null"
            put(hidden) if value == "(null)" else remove(hidden)
        elif match := re.fullmatch(rf"{DRIVERS}/([^/]+)/bind", relative):
            self._bind(self._device(value), match[1])
        elif match := re.fullmatch(rf"{DRIVERS}/([^/]+)/unbind", relative):
            self._unbind(self._device(value), match[1])
        elif relative == "sys/bus/pci/drivers_probe":
            self.lock_device(self._device(value).address)
            self._probe(self._device(value), sorted(os.listdir(self.root / DRIVERS)))
        else:
            raise _fail(errno.EACCES)

    def lock_device(self, address: str) -> None:
        if address in self.state.unbinding:
            raise WouldBlockError(address)

    def is_loaded(self, module: str) -> bool:
        return (self.root / "sys/module" / module).exists()

    def load(self, module: str, *, at_boot: bool = False) -> None:
        if self.is_loaded(module):
            return
        (self.root / "sys/module" / module).mkdir()
        if "vfio" in module:
            (self.root / "sys/module/vfio").mkdir(exist_ok=True)
            put(self.root / "sys/module/vfio_iommu_type1/parameters/allow_unsafe_interrupts", "N\n")
            put(self.root / "dev/vfio/vfio")
            put(self.root / "dev/iommu")
        if module == "nvidia":
            put(self.root / "dev/nvidiactl")
            (self.root / "proc/driver/nvidia/gpus").mkdir(parents=True, exist_ok=True)
            (self.root / "proc/driver/nvidia-nvswitch/devices").mkdir(parents=True, exist_ok=True)
        for driver in MODULES[module]:
            put(self.root / DRIVERS / driver / "bind")
            put(self.root / DRIVERS / driver / "unbind")
            for device in self.machine.devices:
                if at_boot and not self._matches_by_id(device, driver):  # nothing has an override yet
                    continue
                if device.address not in self.state.unbinding and self.on_bus(device.address):
                    self._probe(device, [driver])

    def unload(self, module: str) -> None:
        bound = [device for device in self.machine.devices if self.driver(device.address) in MODULES[module]]
        if any(self._is_held(device.address) for device in bound):
            raise _fail(errno.EBUSY)
        for device in bound:
            self._unbind(device, self.driver(device.address) or "")
        for driver in MODULES[module]:
            remove(self.root / DRIVERS / driver)
        remove(self.root / "sys/module" / module)
        if module == "nvidia":
            for name in ("dev/nvidiactl", "proc/driver/nvidia", "proc/driver/nvidia-nvswitch"):
                remove(self.root / name)

    def node_of(self, address: str) -> str:
        """The device node that opens a function. Fails as the kernel would if it cannot be opened."""
        device, driver = self._device(address), self.driver(address)
        if driver in _VFIO:
            if any(self.driver(member.address) not in (None, *_SHARES_GROUP) for member in self._group(device)):
                raise _fail(errno.EPERM)
            return f"dev/vfio/{device.group}"
        if driver == "nvidia":
            return f"dev/nvidia{self._minor(device)}"
        if driver == "nvidia-nvswitch":
            return f"dev/nvidia-nvswitch{self._minor(device)}"
        if driver == "mlx5_core":
            return "dev/infiniband/umad0"
        raise _fail(errno.ENODEV)

    def admit(self, address: str) -> None:
        """Fail as the kernel would while a VM takes a function on vfio and maps its memory."""
        if self.driver(address) not in _VFIO:
            return
        if any(self.state.regions.get(member.address) == "direct" for member in self._group(self.devices[address])):
            raise _fail(errno.EINVAL)
        unsafe = (self.root / "sys/module/vfio_iommu_type1/parameters/allow_unsafe_interrupts").read_text()
        if not self.state.remapping and unsafe.strip() != "Y":
            raise _fail(errno.EPERM)
        if address in self.state.claims:
            raise _fail(errno.EBUSY)

    def on_bus(self, address: str) -> bool:
        return os.path.exists(f"{self.root}/{DEVICES}/{address}")

    def set_answering(self, device: Device, answers: bool) -> None:
        others = [address for address in self.state.unreachable if address != device.address]
        self.state.unreachable = others if answers else [*others, device.address]
        tree.replace(self._folder(device.address) / "config", tree.config(device) if answers else tree.ALL_ONES)
        self.show_link(device)

    def show_link(self, device: Device) -> None:
        address = device.address
        widths = (63, 63) if address in self.state.unreachable else (self.state.widths.get(address), None)
        for name, width in zip(("current_link_width", "max_link_width"), widths, strict=True):
            tree.replace(self._folder(address) / name, f"{width or tree.LANES}\n".encode())

    def show_platform(self) -> None:
        """The interrupt controller, each function's memory, and each IOMMU group's reserved regions."""
        state, iomem = self.state, []
        regions: dict[int, list[str]] = {}
        if self.machine.cpu != "grace":
            controller = "IR-IO-APIC" if state.iommu and state.remapping else "IO-APIC"
            put(self.root / "proc/interrupts", f"           CPU0\n  9:          0  {controller}    9-fasteoi   acpi\n")
        for number, device in enumerate(self.machine.devices):
            if not self.on_bus(device.address):
                continue
            start = 0x90000000 + (number << 24)
            iomem.append(f"{start:08x}-{start + 0xFFFFFF:08x} : {device.address}\n")
            if name := state.claims.get(device.address):
                iomem.append(f"  {start:08x}-{start + 0x2FFFFF:08x} : {name}\n")
            regions.setdefault(device.group, [f"0x{0xFEE00000:016x} 0x{0xFEEFFFFF:016x} msi\n"])
            if kind := state.regions.get(device.address):
                regions[device.group].insert(0, f"0x{0x7B800000:016x} 0x{0x7B81FFFF:016x} {kind}\n")
        tree.replace(self.root / "proc/iomem", "".join(iomem).encode())
        for group, lines in regions.items() if state.iommu else ():
            tree.replace(self.root / f"sys/kernel/iommu_groups/{group}/reserved_regions", "".join(lines).encode())

    def remove(self, device: Device, *, holder_lets_go: bool) -> None:
        """Take a function off the bus. Its driver lets go first, and may have to wait for a holder."""
        address = device.address
        self.set_answering(device, False)
        self.state.leaving.append(address)
        letting_go = [pid for pid, held in self.state.holds.items() if holder_lets_go and address in held]
        if letting_go:
            self._drop_holds(address)
        if driver := self.driver(address):
            with contextlib.suppress(WouldBlockError):
                self._detach(device, driver)
        for descriptor in [each for pid in letting_go for each in (self.root / f"proc/{pid}/fd").iterdir()]:
            if not descriptor.exists():  # or it would lead to the node that a rescan makes
                descriptor.unlink()
        self.holds_changed([address])

    def rescan(self, device: Device) -> None:
        tree.add_device(self.root, self.machine, device, self.state.iommu)
        self._probe(device, sorted(os.listdir(self.root / DRIVERS)))

    def holds_changed(self, addresses: list[str]) -> None:
        for address in addresses:
            held = self._is_held(address)
            if self.driver(address) in _VFIO:
                self._power(address, enabled=held, awake=held)
            if not held and address in self.state.unbinding:
                self._finish_unbind(self.devices[address], self.state.unbinding.pop(address))
                self.state.markers = {m: waits for m, waits in self.state.markers.items() if waits != address}
            if not held and address in self.state.leaving:
                self.state.leaving.remove(address)
                self.state.unreachable.remove(address)
                self.state.widths.pop(address, None)
                tree.remove_device(self.root, self.machine, self.devices[address])
                self.show_platform()

    def _folder(self, address: str) -> Path:
        return tree.folder_of(self.root, self.machine, address)

    def _device(self, address: str) -> Device:
        if address not in self.devices or not self.on_bus(address):
            raise _fail(errno.ENODEV)
        return self.devices[address]

    def _group(self, device: Device) -> list[Device]:
        return [member for member in self.machine.devices if member.group == device.group]

    def _is_held(self, address: str) -> bool:
        return any(address in addresses for addresses in self.state.holds.values())

    def _is_kept_by_drm(self, address: str, driver: str) -> bool:
        """With modeset on, nvidia_drm is a user of each GPU. Only newer drivers ask it to let go."""
        modeset = self.root / "sys/module/nvidia_drm/parameters/modeset"
        if driver != "nvidia" or not modeset.exists() or not (self.root / DEVICES / address / "drm").exists():
            return False
        version = tuple(map(int, (self.root / "sys/module/nvidia/version").read_text().split(".")))
        return modeset.read_text().strip() == "Y" and (version < (580, 94, 6) or (580, 95) <= version < (580, 105, 8))

    def _minor(self, device: Device) -> int:
        return [other for other in self.machine.devices if _same_sort(other, device)].index(device)

    def _matches(self, device: Device, driver: str) -> bool:
        folder = f"{self.root}/{DEVICES}/{device.address}"
        with open(f"{folder}/driver_override", "rb", buffering=0) as file:
            override = file.read().decode().strip()
        if override != "(null)":
            return override == driver
        return self._matches_by_id(device, driver) and not os.path.exists(f"{folder}/.override-is-null")

    def _matches_by_id(self, device: Device, driver: str) -> bool:
        return _MATCHERS[driver](device) or (driver == "vfio-pci" and device.id in self.state.vfio_ids)

    def _probe(self, device: Device, drivers: list[str]) -> None:
        for driver in drivers:
            if self.driver(device.address):
                return
            try:
                self._bind(device, driver)
            except OSError:
                continue

    def _bind(self, device: Device, driver: str) -> None:
        address = device.address
        if not self._matches(device, driver):
            raise _fail(errno.ENODEV)
        self.lock_device(address)
        if self.driver(address):
            raise _fail(errno.EBUSY)
        if driver in _VFIO:
            if not self.state.iommu or device.class_code.startswith("0604"):
                raise _fail(errno.EINVAL)
            if any(other.physfn == address for other in self.machine.devices):
                raise _fail(errno.EBUSY)
        elif driver not in _SHARES_GROUP and self._owned_by_vm(device):
            raise _fail(errno.EBUSY)
        elif driver not in _SHARES_GROUP and address in self.state.unreachable:
            raise _fail(errno.ENODEV)
        for fault in self.state.faults:
            if fault["address"] == address and fault["driver"] in (None, driver):
                raise _fail(fault["errno"])
        folder = self._folder(address)
        self._show_nodes(device, driver)
        tree.link(self.root / DRIVERS / driver / address, folder)
        tree.link(folder / "driver", self.root / DRIVERS / driver)

    def _owned_by_vm(self, device: Device) -> bool:
        return any(
            self._is_held(member.address)
            and (self.driver(member.address) or self.state.unbinding.get(member.address)) in _VFIO
            for member in self._group(device)
        )

    def _show_nodes(self, device: Device, driver: str) -> None:
        address = device.address
        if driver in _VFIO:
            cdevs = self.root / "dev/vfio/devices"
            number = next(n for n in itertools.count() if not (cdevs / f"vfio{n}").exists())
            put(cdevs / f"vfio{number}")
            put(self.root / DEVICES / address / f"vfio-dev/vfio{number}/dev", f"511:{number}\n")
            put(self.root / f"dev/vfio/{device.group}")
            self._power(address, enabled=False, awake=False)
        elif driver == "nvidia":
            minor, unique = self._minor(device), uuid.uuid5(uuid.NAMESPACE_URL, f"{self.root.name}/{address}")
            put(self.root / f"dev/nvidia{minor}")
            put(
                self.root / f"proc/driver/nvidia/gpus/{address}/information",
                f"Model: \t\t {self.machine.model}\nGPU UUID: \t GPU-{unique}\n"
                f"Bus Location: \t {address}\nDevice Minor: \t {minor}\n",
            )
        elif driver == "nvidia-nvswitch":
            put(self.root / f"dev/nvidia-nvswitch{self._minor(device)}")
            put(self.root / f"proc/driver/nvidia-nvswitch/devices/{address}/information", f"Bus Location: {address}\n")
        elif driver == "mlx5_core":
            port = self.root / f"sys/class/infiniband/mlx5_{self._minor(device)}"
            port.mkdir(parents=True, exist_ok=True)
            (port / "device").symlink_to(f"../../../bus/pci/devices/{address}")

    def _unbind(self, device: Device, driver: str) -> None:
        address = device.address
        if self.state.unbinding.get(address) == driver:
            raise WouldBlockError(address)
        if self.driver(address) != driver:
            raise _fail(errno.ENODEV)
        if driver in _VFIO and self._is_held(address):
            self.state.unplug_requests.append(address)
        self._detach(device, driver)

    def _detach(self, device: Device, driver: str) -> None:
        address = device.address
        folder = self.root / DEVICES / address
        remove(folder / "driver")
        remove(self.root / DRIVERS / driver / address)
        if driver in _VFIO:
            for cdev in (folder / "vfio-dev").iterdir():
                remove(self.root / "dev/vfio/devices" / cdev.name)
            remove(folder / "vfio-dev")
        if (self._is_held(address) and driver in (*_VFIO, "nvidia")) or self._is_kept_by_drm(address, driver):
            self.state.unbinding[address] = driver
            raise WouldBlockError(address)
        # Other drivers let go at once, and leave their users with a dead descriptor.
        self._drop_holds(address)
        self._finish_unbind(device, driver)

    def _drop_holds(self, address: str) -> None:
        self.state.holds = {pid: [a for a in held if a != address] for pid, held in self.state.holds.items()}

    def _finish_unbind(self, device: Device, driver: str) -> None:
        if driver in _VFIO:
            self._power(device.address, enabled=False, awake=True)
            if not any(self.driver(member.address) in _VFIO for member in self._group(device)):
                remove(self.root / f"dev/vfio/{device.group}")
        elif driver == "nvidia":
            remove(self.root / f"dev/nvidia{self._minor(device)}")
            remove(self.root / f"proc/driver/nvidia/gpus/{device.address}")
        elif driver == "nvidia-nvswitch":
            remove(self.root / f"dev/nvidia-nvswitch{self._minor(device)}")
            remove(self.root / f"proc/driver/nvidia-nvswitch/devices/{device.address}")
        elif driver == "mlx5_core":
            remove(self.root / f"sys/class/infiniband/mlx5_{self._minor(device)}")

    def _power(self, address: str, *, enabled: bool, awake: bool) -> None:
        put(self.root / DEVICES / address / "enable", f"{int(enabled)}\n")
        put(self.root / DEVICES / address / "power/runtime_status", "active\n" if awake else "suspended\n")
        put(self.root / DEVICES / address / "power_state", "D0\n" if awake else "D3hot\n")


def _same_sort(one: Device, other: Device) -> bool:
    return (one.id[:4], one.class_code[:2]) == (other.id[:4], other.class_code[:2])
