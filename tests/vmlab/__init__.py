"""The emulated host: a Debian kernel under QEMU, with an IOMMU and PCI functions that read as NVIDIA's.

The PCI core, IOMMU groups and vfio-pci are the kernel's own; the GPU, audio and USB drivers are stubs (modules/).
The guest sees /usr, this repository and this Python environment, read-only and at their own paths; all else is in
memory. The stubs are GPL-2.0, as kernel modules must be, and are not part of the package. It needs Debian 12 on x86-64
with .ci/packages/vm.txt, and downloads its kernels to ~/.cache/vmlab, or $VMLAB_CACHE.

    @pytest.mark.vm
    def test_it():
        vmlab.require()
        with vmlab.boot(append="intel_iommu=off") as guest:
            assert "intel_iommu=off" in guest.run("gpu-fabric doctor").stdout
"""

import compileall
import contextlib
import json
import os
import platform
import select
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.vmlab import firmware, image
from tests.vmlab.image import KERNELS, LabError, unpacked

__all__ = ["ADDRESS", "KERNELS", "Guest", "LabError", "boot", "missing", "precompile", "require", "run", "unpacked"]

ADDRESS = "10.0.2.15"  # the guest's own, if it has `ports`

_REPOSITORY = Path(__file__).resolve().parents[2]
# What sits behind one root port: a "device ID/class" for each function. The nth card is on bus n.
_CARDS = {
    "gpu": ["2330/030200"],
    "audio": ["2203/030000", "1aef/040300"],
    "quad": ["1e04/030000", "10f7/040300", "1ad6/0c0330", "1ad7/0c8000"],
    "switch": ["22a3/068000"],
    "grace": ["2342/030200"],
    "bridged": ["2330/030200"],  # its root port has no ACS, and so joins its IOMMU group
}
_TOPOLOGIES = {"hgx": "gpu*8,switch*4", "mixed": "quad,audio,gpu*2,switch"}


def missing():
    """Why the emulated host cannot boot here, or None."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return "the emulated host needs x86-64 Linux"
    tools = ("qemu-system-x86_64", "apt-get", "cpio", "depmod", "gcc", "make")
    if absent := [tool for tool in tools if not shutil.which(tool, path=image.PATH)]:
        return f"the emulated host needs {', '.join(absent)}: on Debian 12, install .ci/packages/vm.txt"
    return None


def require():
    """Skip the calling test where the emulated host cannot boot."""
    import pytest

    if reason := missing():
        pytest.skip(reason)


def precompile(*modules):
    """Leave bytecode for these modules and all they import. A guest compiles slowly, and cannot keep the result."""
    subprocess.run([sys.executable, "-E", "-c", f"import {', '.join(modules)}"], cwd=_REPOSITORY, check=True)


class Guest:
    def __init__(self, qemu, console):
        self._qemu, self._console = qemu, console
        self.release = self._answer(300)

    def run(self, command, *, timeout=180, check=False):
        """Run a bash command as root, in the repository. Returns a CompletedProcess with text."""
        done = subprocess.CompletedProcess(command, *self._ask(timeout, "shell", command))
        if check and done.returncode:
            raise AssertionError(f"`{command}` gave {done.returncode} in the guest\n{done.stdout}{done.stderr}")
        return done

    def call(self, module, function, *arguments, timeout=300):
        """Call a function in the guest's one Python process, where imports are paid once. Values travel as JSON."""
        return self._ask(timeout, "call", module, function, arguments)

    def forward(self, port, *address):
        """Serve one of the `ports` that the guest was booted with at this host and port of the guest's."""
        self._ask(60, "forward", port, address)

    def console(self):
        return self._console.read_text(errors="replace") if self._console.exists() else ""

    def _ask(self, timeout, *request):
        self._qemu.stdin.write(json.dumps(request).encode() + b"\n")
        return self._answer(timeout)

    def _answer(self, timeout):
        line, give_up = b"", time.monotonic() + timeout
        while not line.endswith(b"\n"):
            if not select.select([self._qemu.stdout], [], [], max(0, give_up - time.monotonic()))[0]:
                self._qemu.kill()
                raise LabError(f"no answer in {timeout} s; the console ends:\n{self.console()[-3000:]}")
            if not (data := self._qemu.stdout.read(65536)):
                raise LabError(f"the guest stopped; the console ends:\n{self.console()[-3000:]}")
            line += data
        answer = json.loads(line)
        if "error" in answer:
            raise AssertionError(f"in the guest:\n{answer['error']}")
        return answer["result"]


@contextlib.contextmanager
def boot(
    topology="mixed",
    *,
    kernel="6.1",
    append="",
    iommu=True,
    acs=True,
    drivers=True,
    shares=(),
    ports=(),
    memory=768,
    reserved=(),
):
    """Boot a guest for the length of a `with` block.

    topology: "hgx", "mixed", or up to 16 of gpu, audio, quad, switch, grace and bridged, as in "quad,gpu*2"
    append:   the kernel arguments that follow the lab's own; these include intel_iommu=on unless `append` sets it
    acs:      without it, each root port joins its card's IOMMU group
    drivers:  load the stub drivers at boot; if not, `modprobe -a nvidia siblings` does it later
    shares:   more folders to see read-only, at their own paths
    ports:    TCP ports of this machine's loopback to reach at the guest's; the guest has no other network
    reserved: functions for which the firmware reserves a region; such firmware has no interrupt remapping either
    """
    vmlinuz, initramfs = image.prepare(kernel)
    compileall.compile_dir(_REPOSITORY / "gpu_fabric", quiet=2)
    precompile("gpu_fabric.cli.inspection")
    # no_timer_check: on a busy machine the timer is late, and the kernel takes that for a broken one.
    arguments = "console=ttyS0 quiet panic=-1 mitigations=off no_timer_check"
    # At a new address QEMU translates a program's code again, which makes each start three times as slow.
    arguments += " sysctl.kernel.randomize_va_space=0 init_on_alloc=0"
    arguments += "" if "intel_iommu=" in append else " intel_iommu=on"
    # thread=single: with a host thread for each CPU, a guest can panic as it patches its own code.
    qemu = shlex.split(
        f"qemu-system-x86_64 -machine q35 -accel tcg,thread=single -m {memory} -nodefaults -display none "
        "-no-reboot -initrd initramfs -serial file:console -chardev stdio,id=requests,signal=off "
        "-serial chardev:requests"
    )
    qemu += ["-kernel", str(vmlinuz), "-append", f"{arguments} {append}"]
    qemu += ["-device", "intel-iommu,intremap=on"] if iommu else []  # before any PCI device
    qemu += ["-device", "VGA,addr=1e,romfile="]  # as a server's BMC, or the first card is the boot display
    setup = []
    _add_cards(qemu, setup, topology, acs)
    setup += ["modprobe -a nvidia siblings"] if drivers else []
    _add_shares(qemu, setup, ["/usr", sys.base_prefix, sys.prefix, _REPOSITORY, *shares])
    _add_network(qemu, setup, ports, vmlinuz.parents[1] / "bin/busybox")
    path = f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/busybox"
    environment = [
        f"PATH={path}",
        f"PYTHONPATH={_REPOSITORY}",
        "HOME=/tmp",
        "LANG=C.UTF-8",
        "PYTHONDONTWRITEBYTECODE=1",
    ]
    setup.append(f"cd {shlex.quote(str(_REPOSITORY))}")
    setup.append(shlex.join(["env", *environment, sys.executable, "-P", "tests/vmlab/guest.py"]))

    with tempfile.TemporaryDirectory(prefix="vmlab-") as folder:
        work = Path(folder)
        (work / "root/lab").mkdir(parents=True)
        (work / "root/lab/setup").write_text("\n".join(setup) + "\n")
        if reserved:
            (work / "root/kernel/firmware/acpi").mkdir(parents=True)
            (work / "root/kernel/firmware/acpi/dmar.aml").write_bytes(firmware.dmar(reserved))
        image.pack(work / "root", work / "extra")
        (work / "initramfs").write_bytes((work / "extra").read_bytes() + initramfs.read_bytes())
        with subprocess.Popen(qemu, cwd=work, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
            try:
                guest = Guest(process, work / "console")
                for port in ports:
                    guest.forward(port, "127.0.0.1", port)
                yield guest
            finally:
                process.kill()


def run(command, topology="mixed", *, timeout=300, **options):
    """Boot, run one bash command and return its CompletedProcess. Takes the options of `boot`."""
    with boot(topology, **options) as guest:
        return guest.run(command, timeout=timeout)


def _add_cards(qemu, setup, topology, acs):
    cards = []
    for item in _TOPOLOGIES.get(topology, topology).split(","):
        kind, _, count = item.partition("*")
        if kind not in _CARDS:
            raise LabError(f"{kind!r} is not a card. Choose from {', '.join(_CARDS)}.")
        cards += [kind] * int(count or 1)
    if not 1 <= len(cards) <= 16:
        raise LabError(f"{topology!r} has {len(cards)} cards. There is room for 1 to 16.")
    labels = []
    for bus, kind in enumerate(cards, 1):
        card = _CARDS[kind]
        port = f"pcie-root-port,id=port{bus},chassis={bus},addr={bus:x},hotplug=off"
        qemu += ["-device", f"{port},disable-acs={'off' if acs and kind != 'bridged' else 'on'}"]
        for function, label in enumerate(card):
            multifunction = "on" if len(card) > 1 else "off"
            qemu += ["-device", f"virtio-rng-pci,aer=on,bus=port{bus},addr=0.{function},multifunction={multifunction}"]
            labels.append(f"{bus:02x}:00.{function}/{label}")
    # QEMU cannot set a device's PCI ID, so a guest module wraps the bus's configuration reads.
    setup.append(f"modprobe relabel ids={','.join(labels)}")


def _add_shares(qemu, setup, folders):
    folders = {Path(os.path.abspath(folder)) for folder in folders}
    outermost = sorted(folder for folder in folders if folders.isdisjoint(folder.parents))
    for number, folder in enumerate(outermost):
        outside, inside = str(folder).replace(",", ",,"), shlex.quote(str(folder))
        qemu += ["-virtfs", f"local,path={outside},mount_tag=s{number},security_model=none,readonly=on,multidevs=remap"]
        options = "ro,trans=virtio,version=9p2000.L,cache=loose,msize=262144"
        setup += [f"mkdir -p {inside}", f"mount -t 9p -o {options} s{number} {inside}"]


def _add_network(qemu, setup, ports, busybox):
    setup.append("ip link set lo up")
    if ports:
        forwards = (f"guestfwd=tcp:10.0.2.100:{port}-cmd:{busybox} nc 127.0.0.1 {port}" for port in ports)
        qemu += ["-netdev", ",".join(["user,id=net,restrict=on,ipv6=off", *forwards])]
        qemu += ["-device", "virtio-net-pci,netdev=net,addr=1d,romfile="]
        setup += ["modprobe virtio_net", f"ip addr add {ADDRESS}/24 dev eth0", "ip link set eth0 up"]
