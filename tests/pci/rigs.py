"""One machine, twice: on the simulated kernel, and on the real one in the emulated host."""

import contextlib
import os
import shutil
import signal
import struct
import subprocess
import sys
import threading
import time
from pathlib import Path

from gpu_fabric.host import BlockedError, Host
from gpu_fabric.pci import Binder, scan

DEVICES, DRIVERS = "sys/bus/pci/devices", "sys/bus/pci/drivers"
TOPOLOGY = "quad,audio,gpu,bridged,switch,grace"
QUAD = [f"0000:01:00.{n}" for n in range(4)]
VGA, AUDIO = "0000:02:00.0", "0000:02:00.1"
GPU, BRIDGED, SWITCH, GRACE = (f"0000:0{bus}:00.0" for bus in range(3, 7))
GPU_PORT, ROOT_PORT = "0000:00:03.0", "0000:00:04.0"  # above GPU and BRIDGED
AT_BOOT = {
    **dict(zip(QUAD, ["nvidia", "snd_hda_intel", "xhci_hcd", "nvidia-gpu"], strict=True)),
    VGA: "nvidia",
    AUDIO: "snd_hda_intel",
    GPU: "nvidia",
    BRIDGED: "nvidia",
    SWITCH: "nvidia-nvswitch",
    GRACE: "nvidia",
}
UNSAFE_INTERRUPTS = "sys/module/vfio_iommu_type1/parameters/allow_unsafe_interrupts"
POD_UID = "0f6c1c9e-6a0b-4c57-9d0e-3f1b2a7c8d55"


class Killed(BaseException):
    """Stands for SIGKILL: nothing may catch it, and no write follows it."""


def intercept(host, hook, blocked=None):
    """A second handle on `host` that passes each write through `hook(path, text, write)`.

    Only the function `blocked` keeps the binder's deadline, so that a short one cannot fail others on a busy machine.
    """

    class Intercepted(type(host)):
        def write(self, relative, text):
            hook(relative, text, lambda: super(Intercepted, self).write(relative, text))

        def write_in_child(self, relative, text, **options):
            options |= {} if text == blocked else {"timeout": 120}
            hook(relative, text, lambda: super(Intercepted, self).write_in_child(relative, text, **options))

    return Intercepted(host.root)


class Rig:
    def binder(self, hook=lambda path, text, write: write(), blocked=None):
        return Binder(intercept(self.host, hook, blocked), self.state_dir, timeout=2 if blocked else 30)

    def driver(self, address):
        return self.host.link(f"{DEVICES}/{address}/driver")

    def drivers(self):
        return {address: self.driver(address) for address in AT_BOOT}

    def override(self, address):
        return self.host.read(f"{DEVICES}/{address}/driver_override")

    def state(self):
        return {address: (self.driver(address), self.override(address)) for address in AT_BOOT}

    def write(self, path, text):
        """The errno, or 0."""
        try:
            self.host.write(path, text)
        except OSError as error:
            return error.errno
        return 0

    def put(self, address, driver, *, keep_override=True):
        """Move one function by hand, as another tool would."""
        self.host.write(f"{DEVICES}/{address}/driver_override", f"{driver or ''}\n")
        if current := self.driver(address):
            self.host.write(f"{DRIVERS}/{current}/unbind", address)
        if driver:
            self.host.write(f"{DRIVERS}/{driver}/bind", address)
        if not keep_override:
            self.host.write(f"{DEVICES}/{address}/driver_override", "\n")

    def modprobe(self, module):
        assert self.host.run(["modprobe", module]).returncode == 0


class SimulatedRig(Rig):
    def __init__(self, root, iommu=True):
        from gpu_fabric.lab.hardware import Device, Machine, SimulatedHost

        labels = ["1e04/030000", "10f7/040300", "1ad6/0c0330", "1ad7/0c8000", "2203/030000", "1aef/040300"]
        labels += ["2330/030200", "2330/030200", "22a3/068000", "2342/030200"]
        bridges = {GPU: GPU_PORT, BRIDGED: ROOT_PORT}
        ports = [Device(GPU_PORT, "1b36:000c", "060400", group=30), Device(ROOT_PORT, "1b36:000c", "060400", group=4)]
        devices = [
            Device(address, f"10de:{label[:4]}", label[5:], group=int(address[5:7]), bridge=bridges.get(address))
            for address, label in zip(AT_BOOT, labels, strict=True)
        ]
        self._machine = Machine("contract", (*ports, *devices))
        self.host = SimulatedHost.create(root, self._machine, iommu=iommu)
        self.state_dir = root / "var/lib/gpu-fabric"
        self._leaving = False
        for name in ("make_unreachable", "narrow_link", "count_fatal_error", "claim_memory", "mend"):
            setattr(self, name, getattr(self.host, name))

    def await_recovery(self):
        pass

    def use_poor_firmware(self):
        self.host.set_interrupt_remapping(False)
        self.host.reserve_region(AUDIO)
        self.host.reserve_region(GPU, "direct-relaxable")

    def allow_unsafe_interrupts(self):
        self.host.path(UNSAFE_INTERRUPTS).write_text("Y\n")

    def remove_from_bus(self, address):
        self._leaving = True
        self.host.remove_from_bus(address, holder_lets_go=False)

    def boot_with_ids(self, pci_id):
        self.host = type(self.host).create(self.host.root, self._machine, vfio_ids=[pci_id])

    def unload_nvidia(self):
        self.host.unload_module("nvidia")

    def fail_nvidia_probe(self, address):
        self.host.fail_probe(address, "nvidia") if address else self.host.clear_faults()

    def vm_errno(self, address):
        try:
            self.host.hold([address]).release()
        except OSError as error:
            return error.errno
        return 0

    @contextlib.contextmanager
    def hold(self, address, command="qemu-kvm", *, mapping_only=False, pod=None, expect_unplug=False):
        with self.host.hold([address], command, pod and POD_UID, pod, mapping_only=mapping_only) as hold:
            yield hold.pid
        assert bool(self.host.unplug_requests()) == (expect_unplug and not self._leaving)

    def killed_after(self, count, action):
        """Run `action(binder)` and kill it after `count` writes. False if it ended first."""
        done, lock = [], threading.Lock()

        def hook(path, text, write):
            with lock:
                if len(done) == count:
                    raise Killed
                write()
                done.append(path)
                if len(done) == count:
                    raise Killed

        try:
            action(self.binder(hook))
        except Killed:
            return True
        return False


class RealRig(Rig):
    def __init__(self):
        assert os.path.isdir("/sys/module/relabel"), "only for the emulated host"
        self.host, self.state_dir = Host("/"), Path("/var/lib/gpu-fabric")

    def reset(self):
        for folder in (self.state_dir, "/run/gpu-fabric"):
            shutil.rmtree(folder, ignore_errors=True)
        self.mend()
        self.knob("fail_probe", "")
        self.knob("remove_ms", 0)
        if self.host.exists("sys/module/vfio_pci") or self.host.exists("sys/module/nvgrace_gpu_vfio_pci"):
            subprocess.run(["modprobe", "-r", "nvgrace_gpu_vfio_pci", "vfio_pci"], check=True)
        for address, found in self.state().items():
            if found != (AT_BOOT[address], "(null)"):
                self.put(address, AT_BOOT[address], keep_override=False)

    def knob(self, name, value):
        if not self.host.exists("sys/module/nvidia"):
            self.modprobe("nvidia")
        self.host.write(f"sys/module/nvidia/parameters/{name}", f"{value}\n")

    def make_unreachable(self, address):
        self.host.write("sys/module/relabel/parameters/dead", address[5:10])

    def narrow_link(self, address):
        self.host.write("sys/module/relabel/parameters/narrow", address[5:10])

    def claim_memory(self, address, name="BOOTFB"):
        self.spoil(address, f"claim={name}")

    def spoil(self, address, how):
        subprocess.run(["modprobe", "spoil", f"bus={int(address[5:7], 16)}", how], check=True)

    def allow_unsafe_interrupts(self):
        self.host.write(UNSAFE_INTERRUPTS, "Y")

    def count_fatal_error(self, address):
        """A data link protocol error, through the kernel's own injector."""
        self.modprobe("aer_inject")
        bus, slot, function, uncorrectable = int(address[5:7], 16), int(address[8:10], 16), int(address[-1]), 0x10
        with open("/dev/aer_inject", "wb", buffering=0) as injector:
            injector.write(struct.pack("3BxI24x", bus, slot, function, uncorrectable))

    def await_recovery(self):
        """After a fatal error the kernel resets the link, on a thread of its own."""
        threads = [
            comm.parent for comm in Path("/proc").glob("[0-9]*/comm") if "aerdrv" in (self.host.read(str(comm)) or "")
        ]
        eventually(lambda: all("irq_" in (thread / "wchan").read_text() for thread in threads))

    def remove_from_bus(self, address):
        """As a surprise removal: the function falls silent, and then the kernel takes it away."""
        self.make_unreachable(address)
        with contextlib.suppress(BlockedError):
            self.host.write_in_child(f"{DEVICES}/{address}/remove", "1", marker=Path("/tmp/removal"), timeout=3)
        self.host.stop_worker()

    def mend(self, address=None):
        for name in ("dead", "narrow"):
            self.host.write(f"sys/module/relabel/parameters/{name}", "-")
        if self.host.exists("sys/module/spoil"):
            subprocess.run(["modprobe", "-r", "spoil"], check=True)
        if not all(self.host.exists(f"{DEVICES}/{each}") for each in AT_BOOT):
            self.host.write("sys/bus/pci/rescan", "1")

    def boot_with_ids(self, pci_id):
        for function in scan(self.host).functions.values():
            if function.id == pci_id:
                self.put(function.address, None)
        subprocess.run(["modprobe", "vfio_pci", f"ids={pci_id}"], check=True)

    def unload_nvidia(self):
        subprocess.run(["modprobe", "-r", "nvidia"], check=True)

    def fail_nvidia_probe(self, address):
        self.knob("fail_probe", address or "")

    def vm_errno(self, address):
        from tests.pci.vm_process import start_and_stop

        try:
            start_and_stop(address)
        except OSError as error:
            return error.errno
        return 0

    @contextlib.contextmanager
    def hold(self, address, command="qemu-kvm", *, mapping_only=False, pod=None, expect_unplug=False):
        script = Path(__file__).with_name("vm_process.py")
        argv = [sys.executable, "-I", "-S", script, command, address, *["mapping"] * mapping_only]
        with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
            assert process.stdout.readline() == "held\n"
            if pod:
                self._put_in_pod(process.pid, pod)
            yield process.pid
            assert process.communicate()[0] == ("unplug\n" if expect_unplug else "undisturbed\n")

    def killed_after(self, count, action):
        done = []

        def hook(path, text, write):
            write()
            done.append(path)
            if len(done) == count:
                os.kill(os.getpid(), signal.SIGKILL)

        if (pid := os.fork()) == 0:
            try:
                action(self.binder(hook))
            finally:
                os._exit(0)
        return os.WIFSIGNALED(os.waitpid(pid, 0)[1])

    def _put_in_pod(self, pid, pod):
        if not os.path.exists("/sys/fs/cgroup/cgroup.procs"):
            subprocess.run(["/busybox/mount", "-t", "cgroup2", "none", "/sys/fs/cgroup"], check=True)
        cgroup = Path(f"/sys/fs/cgroup/kubepods.slice/kubepods-pod{POD_UID.replace('-', '_')}.slice")
        cgroup.mkdir(parents=True, exist_ok=True)
        (cgroup / "cgroup.procs").write_text(str(pid))
        os.makedirs(f"/var/log/pods/{pod.replace('/', '_')}_{POD_UID}", exist_ok=True)


def eventually(condition, seconds=20):
    give_up = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < give_up, "gave up waiting"
        time.sleep(0.05)
