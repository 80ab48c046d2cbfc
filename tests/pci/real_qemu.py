"""Runs in the emulated host: a real QEMU that holds one function, with a mark in it that any reset wipes."""

import contextlib
import subprocess

_SLOT, _BAR = 5, 0xE0000000
# The emulated GPUs are virtio devices underneath. This is their status register, and "a driver has found me".
_STATUS, _MARK = _BAR + 0x14, 3


class Qemu:
    """Its guest is paused. QEMU's test protocol makes the accesses that the guest's driver would."""

    def __init__(self, process):
        self._process = process
        for register, value in ((0x20, _BAR), (0x24, 0), (0x04, 2)):  # BAR 4, and memory decoding on
            self._ask(f"outl 0xcf8 {0x80000000 | _SLOT << 11 | register:#x}")
            self._ask(f"outl 0xcfc {value:#x}")
        assert self.was_reset()
        self._ask(f"writeb {_STATUS:#x} {_MARK}")
        assert not self.was_reset()

    def was_reset(self):
        status = int(self._ask(f"readb {_STATUS:#x}"), 16)
        assert status in (0, _MARK), f"the device's status reads {status:#x}"
        return status == 0

    def _ask(self, request):
        print(request, file=self._process.stdin, flush=True)
        verdict, _, answer = self._process.stdout.readline().strip().partition(" ")
        assert verdict == "OK", f"QEMU answered {request!r} with {verdict!r} {answer}"
        return answer


@contextlib.contextmanager
def holding(address):
    argv = "qemu-system-x86_64 -machine q35 -accel tcg,tb-size=16 -m 32 -nodefaults -display none -S"
    argv += f" -qtest stdio -qtest-log none -device vfio-pci,host={address},addr={_SLOT}"
    with subprocess.Popen(argv.split(), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield Qemu(process)
        finally:
            process.kill()
