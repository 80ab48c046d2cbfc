"""A `Host` whose kernel is simulated. All its state is in the tree, so any number of processes can share one."""

import contextlib
import errno
import fcntl
import json
import os
import sys
import time
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from gpu_fabric.host import LAB_FOLDER, BlockedError, Host, HostError
from gpu_fabric.lab.hardware import tree
from gpu_fabric.lab.hardware.kernel import MODULES, Kernel, State, WouldBlockError
from gpu_fabric.lab.hardware.machines import Device, Machine

_LOADED_ON_DEMAND = ("nvidia", "nouveau", "nova_core", "pci_stub", "vfio_pci", "nvgrace_gpu_vfio_pci")


@dataclass(frozen=True)
class Write:
    time: float  # as time.time()
    path: str  # under the host root
    text: str


@dataclass(frozen=True)
class Hold:
    """A pretend process. Also a context manager."""

    host: "KernelHost"
    pid: int

    def release(self) -> None:
        self.host.end_process(self.pid)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class KernelHost(Host):
    """The kernel and processes of a `SimulatedHost`, on which its simulated programs are built."""

    def __init__(self, root: Path | str) -> None:
        """Open a tree that `SimulatedHost.create` made."""
        super().__init__(root)
        self._lab = self.root / LAB_FOLDER
        try:
            layout = json.loads((self._lab / "machine.json").read_text())
        except (OSError, ValueError):
            raise HostError(f"{self.root} is not a whole simulated host. Create it anew.") from None
        self.layout = Machine(**{**layout, "devices": tuple(Device(**device) for device in layout["devices"])})
        self.machine = self.layout.name

    def reboot(self, iommu: bool | None = None) -> None:
        """A new boot ID and boot-time drivers; /run, processes and faults are gone. `iommu` None keeps the setting."""
        with self._kernel() as kernel:
            old = kernel.state
            iommu = old.iommu if iommu is None else iommu
            kernel.state = old.after_reboot(iommu)
            tree.boot(self.root, self.layout, iommu=iommu, vfio_ids=old.vfio_ids, absent=old.absent)
            kernel.show_platform()
            modules = [module for module in MODULES if module not in _LOADED_ON_DEMAND]
            for module in ["vfio_pci"] * bool(old.vfio_ids) + modules + ["nvidia"] * old.nvidia_driver:
                kernel.load(module, at_boot=True)

    def drivers(self) -> dict[str, str | None]:
        """The driver of every PCI function, NVIDIA's or not."""
        with self._locked():
            return {d.address: self.link(f"{tree.DEVICES}/{d.address}/driver") for d in self.layout.devices}

    def on_bus(self, address: str) -> bool:
        return self.exists(f"{tree.DEVICES}/{address}")

    def answers(self, address: str) -> bool:
        """Whether a driver could talk to it. Unlike a read of `config`, this wakes nothing."""
        try:
            return self.path(f"{tree.DEVICES}/{address}/config").read_bytes() != tree.ALL_ONES
        except OSError:
            return False

    def writes(self) -> list[Write]:
        """Every sysfs write so far, failed ones and earlier boots included."""
        with self._locked():
            return [Write(*json.loads(line)) for line in (self._lab / "writes.jsonl").read_text().splitlines()]

    def unplug_requests(self) -> list[str]:
        """The functions that a running VM was ever asked to give up."""
        with self._kernel() as kernel:
            return kernel.state.unplug_requests

    def is_loaded(self, module: str) -> bool:
        return self.exists(f"sys/module/{module.replace('-', '_')}")

    def load_module(self, module: str) -> None:
        """As insmod from a driver container: the module need not be installed on the host."""
        with self._kernel() as kernel:
            kernel.load(module.replace("-", "_"))

    def unload_module(self, module: str) -> None:
        """Raises OSError (EBUSY) while a process holds one of its devices."""
        with self._kernel() as kernel:
            kernel.unload(module.replace("-", "_"))

    def uninstall_module(self, module: str) -> None:
        """Make modprobe fail for a module."""
        for name in ("modules.dep", "modules.alias"):
            path = self.path(f"lib/modules/{tree.RELEASE}/{name}")
            lines = path.read_text().splitlines(keepends=True)
            path.write_text("".join(line for line in lines if not line.endswith((f"/{module}.ko:\n", f" {module}\n"))))

    def fail_probe(self, address: str, driver: str | None = None, error: int = errno.EIO) -> None:
        """Make binding a function fail, to one driver or to all, until `clear_faults` or a reboot."""
        with self._kernel() as kernel:
            kernel.state.faults.append({"address": address, "driver": driver, "errno": error})

    def clear_faults(self) -> None:
        with self._kernel() as kernel:
            kernel.state.faults.clear()

    def hold(
        self,
        addresses: Iterable[str],
        command: str = "qemu-kvm",
        pod_uid: str | None = None,
        pod: str | None = None,
        *,
        mapping_only: bool = False,
    ) -> Hold:
        """Start a pretend process that opens functions through the driver each is on. `pod` is "namespace/name".

        Raises OSError as the kernel would: ENODEV with no such driver, EPERM for a group that is not viable,
        EBUSY for a group that another process has, and what `Kernel.admit` raises.
        """
        addresses = list(addresses)
        with self._kernel() as kernel:
            nodes = list(dict.fromkeys(map(kernel.node_of, addresses)))
            taken = {kernel.node_of(a) for held in kernel.state.holds.values() for a in held if kernel.driver(a)}
            if any(node in taken and "vfio" in node for node in nodes):
                raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))
            for address in addresses:
                kernel.admit(address)
            pid = kernel.state.next_pid = kernel.state.next_pid + 1
            kernel.state.holds[str(pid)] = addresses
            self._show_process(pid, command, nodes, pod_uid or (pod and str(uuid.uuid4())), pod, mapping_only)
            kernel.holds_changed(addresses)
        return Hold(self, pid)

    @contextlib.contextmanager
    def holding_gpus(self, command: str) -> Iterator[None]:
        """Meanwhile a pretend process has every GPU on nvidia open. It ends even if its caller is killed."""
        with contextlib.ExitStack() as stack:
            with self._kernel() as kernel:
                gpus = [gpu.address for gpu in self.layout.gpus if kernel.driver(gpu.address) == "nvidia"]
                pid = kernel.state.next_pid = kernel.state.next_pid + 1
                (self._lab / "commands").mkdir(exist_ok=True)
                fcntl.flock(stack.enter_context(open(self._lab / f"commands/{pid}", "w")).fileno(), fcntl.LOCK_EX)
                kernel.state.holds[str(pid)] = gpus
                self._show_process(pid, command, list(map(kernel.node_of, gpus)), None, None, False)
            stack.callback(self._end_command, pid)
            yield

    def close_function(self, command: str, address: str) -> None:
        """Have each pretend process of that name close one function, and keep its others."""
        with self._kernel() as kernel:
            for pid, addresses in list(kernel.state.holds.items()):
                if address not in addresses or self.read(f"proc/{pid}/cmdline") != f"{command}\0":
                    continue
                addresses.remove(address)
                for link in self.path(f"proc/{pid}/fd").iterdir():
                    if link.readlink() == self.path(kernel.node_of(address)):
                        link.unlink()
                if not addresses:
                    del kernel.state.holds[pid]
                    tree.remove(self.path(f"proc/{pid}"))
            kernel.holds_changed([address])

    def processes(self) -> dict[int, tuple[str, list[str]]]:
        """The command and held addresses of each pretend process, by PID."""
        with self._kernel() as kernel:
            return {
                int(pid): ((self.read(f"proc/{pid}/cmdline") or "").rstrip("\0"), addresses)
                for pid, addresses in kernel.state.holds.items()
            }

    def end_process(self, pid: int) -> None:
        """End a pretend process, if it still runs. An unbind that waited for it goes through."""
        with self._kernel() as kernel:
            tree.remove(self.path(f"proc/{pid}"))
            kernel.holds_changed(kernel.state.holds.pop(str(pid), []))

    def read(self, relative: str, *, limit: int = sys.maxsize) -> str | None:
        if relative.endswith(("/driver_override", "/uevent")):  # as Linux 6.1, the stricter kernel
            with self._kernel() as kernel:
                kernel.lock_device(relative.split("/")[-2])
        return super().read(relative, limit=limit)

    def names(self, relative: str) -> list[str]:
        for pid in super().names(f"{LAB_FOLDER}/commands") if relative == "proc" else ():
            # The lock is free only if the caller of `holding_gpus` has died.
            with self._locked(), contextlib.ExitStack() as stack:
                try:
                    file = stack.enter_context(open(self._lab / f"commands/{pid}"))
                    fcntl.flock(file.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
                except OSError:
                    continue
            self._end_command(int(pid))
        return super().names(relative)

    def write(self, relative: str, text: str) -> None:
        """Raises WouldBlockError where a real kernel would hang the caller."""
        self._write(relative, text, None)

    def write_in_child(self, relative: str, text: str, *, marker: Path, timeout: float) -> None:
        self._write(relative, text, marker)

    def read_in_child(self, relative: str, *, marker: Path, timeout: float) -> str:
        with self._kernel() as kernel, self._as_child(kernel, marker):
            kernel.lock_device(relative.split("/")[-2])
            return self.path(relative).read_text().strip()

    def is_blocked(self, marker: Path, *, grace: float = 0) -> bool:
        with self._kernel() as kernel:
            return str(marker) in kernel.state.markers

    def start_children(self, count: int) -> None:
        """A simulated write needs no child: one that would block is at its deadline at once."""

    def _end_command(self, pid: int) -> None:
        self.end_process(pid)
        (self._lab / f"commands/{pid}").unlink(missing_ok=True)

    def _write(self, relative: str, text: str, marker: Path | None) -> None:
        with self._kernel() as kernel, self._as_child(kernel, marker):
            with open(self._lab / "writes.jsonl", "a") as log:
                log.write(json.dumps([time.time(), relative, text]) + "\n")
            kernel.write(relative, text)

    @contextlib.contextmanager
    def _as_child(self, kernel: Kernel, marker: Path | None) -> Iterator[None]:
        try:
            yield
        except WouldBlockError as error:
            if marker is None:
                raise
            kernel.state.markers[str(marker)] = error.address
            raise BlockedError(error.address) from None

    def _show_process(
        self, pid: int, command: str, nodes: list[str], uid: str | None, pod: str | None, mapping_only: bool
    ) -> None:
        draft = self._lab / "process"
        (draft / "fd").mkdir(parents=True)
        slice_ = f"kubepods.slice/kubepods-pod{uid.replace('-', '_')}.slice" if uid else "system.slice"
        tree.put(draft / "comm", command[:15] + "\n")
        tree.put(draft / "cmdline", command + "\0")
        tree.put(draft / "cgroup", f"0::/{slice_}/{pid}.scope\n")
        mapped = ["anon_inode:[vfio-device]" if "vfio" in node else f"/{node}" for node in nodes if mapping_only]
        tree.put(draft / "maps", "".join(f"7f0000000000-7f0000001000 rw-s 00000000 00:05 9 {m}\n" for m in mapped))
        for descriptor, node in enumerate([] if mapping_only else nodes, 3):
            (draft / f"fd/{descriptor}").symlink_to(self.path(node))
        if pod:
            self.path(f"var/log/pods/{pod.replace('/', '_')}_{uid}").mkdir(parents=True, exist_ok=True)
        draft.rename(self.path(f"proc/{pid}"))

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        descriptor = os.open(self._lab, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)

    @contextlib.contextmanager
    def _kernel(self) -> Iterator[Kernel]:
        with self._locked():
            path = self._lab / "state.json"
            before = path.read_text()
            kernel = Kernel(self.root, self.layout, State(**json.loads(before)))
            try:
                yield kernel
            finally:
                if (after := json.dumps(vars(kernel.state))) != before:
                    path.with_suffix(".new").write_text(after)
                    path.with_suffix(".new").replace(path)
