"""Runs in the emulated host: holds one function the way QEMU or a CUDA program does, until its input ends.

Usage: vm_process.py COMMAND ADDRESS [mapping]. Prints "held" or an errno; at the end, whether it was asked to unplug.
"""

import fcntl
import mmap
import os
import select
import struct
import sys

SET_IOMMU, GET_STATUS, SET_CONTAINER, GET_DEVICE_FD, GET_INFO, SET_IRQS = 0x3B66, 0x3B67, 0x3B68, 0x3B6A, 0x3B6B, 0x3B6E
TYPE1V2_IOMMU, GROUP_VIABLE, DEVICE_IS_PCI, EVENTFD_TRIGGER, REQUEST_IRQ = 3, 1, 2, 0x24, 4
BAR_4 = 4 << 40


def open_as_qemu(address):
    """The container, group and device descriptors. Raises OSError if a VM could not start."""
    number = os.readlink(f"/sys/bus/pci/devices/{address}/iommu_group").rpartition("/")[2]
    opened = []
    try:
        opened.append(container := os.open("/dev/vfio/vfio", os.O_RDWR))
        opened.append(group := os.open(f"/dev/vfio/{number}", os.O_RDWR))
        viable = struct.unpack("II", fcntl.ioctl(group, GET_STATUS, struct.pack("II", 8, 0)))[1] & GROUP_VIABLE
        fcntl.ioctl(group, SET_CONTAINER, struct.pack("i", container))
        assert viable
        fcntl.ioctl(container, SET_IOMMU, TYPE1V2_IOMMU)
        opened.append(device := fcntl.ioctl(group, GET_DEVICE_FD, bytearray(address.encode() + b"\0")))
        assert struct.unpack("4I", fcntl.ioctl(device, GET_INFO, struct.pack("4I", 16, 0, 0, 0)))[1] & DEVICE_IS_PCI
    except OSError:
        for descriptor in opened:
            os.close(descriptor)
        raise
    return opened


def start_and_stop(address):
    """Open a function and map its memory, as a starting VM does. Raises OSError if the kernel refuses."""
    opened = open_as_qemu(address)
    try:
        mmap.mmap(opened[2], 4096, offset=BAR_4).close()
    finally:
        for descriptor in reversed(opened):
            os.close(descriptor)


def main(command, address, mapping=None):
    with open("/proc/self/comm", "w") as comm:
        comm.write(command)
    request, kept = os.eventfd(0), []
    if os.readlink(f"/sys/bus/pci/devices/{address}/driver").endswith("/nvidia"):
        # Under another name, as a container may have it.
        node = f"/tmp/renamed-{os.getpid()}"
        os.mknod(node, 0o20600, os.stat(f"/dev/nvidia{int(address[5:7], 16) - 1}").st_rdev)
        device, offset = os.open(node, os.O_RDWR), 0
    else:
        device, offset = open_as_qemu(address)[2], BAR_4
        fcntl.ioctl(device, SET_IRQS, struct.pack("5Ii", 24, EVENTFD_TRIGGER, REQUEST_IRQ, 0, 1, request))
    if mapping:
        kept.append(mmap.mmap(device, 4096, offset=offset))
        os.closerange(request + 1, 64)
    print("held", flush=True)
    sys.stdin.read()
    print("unplug" if select.select([request], [], [], 0)[0] else "undisturbed", flush=True)
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
