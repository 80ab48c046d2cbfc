"""A DMAR table such as poor firmware gives: no interrupt remapping, and regions reserved for some functions."""

import struct

_IOMMU_REGISTERS, _REGION = 0xFED90000, (0xE0000, 0xEFFFF)
_UNIT, _RESERVED_REGION, _ALL_DEVICES, _ENDPOINT = 0, 1, 1, 1


def dmar(addresses):
    """The kernel takes it in place of QEMU's own, whose names it has, for its higher revision."""
    body = struct.pack("<BB10x", 38, 0)  # 39 address bits, and no flag for interrupt remapping
    body += struct.pack("<HHBxHQ", _UNIT, 16, _ALL_DEVICES, 0, _IOMMU_REGISTERS)
    for address in addresses:
        # The path to the function: the root port, whose slot is the number of its bus, and then the function.
        scope = struct.pack("<BB4x4B", _ENDPOINT, 10, int(address[5:7], 16), 0, 0, int(address[-1]))
        body += struct.pack("<HH4xQQ", _RESERVED_REGION, 24 + len(scope), *_REGION) + scope
    names = struct.pack("<6s8sI4sI", b"BOCHS ", b"BXPC    ", 2, b"BXPC", 1)
    start = struct.pack("<4sIB", b"DMAR", 36 + len(body), 1)
    return start + bytes([-sum(start + names + body) % 256]) + names + body
