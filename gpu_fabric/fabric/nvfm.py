"""One call into libnvfm, run as a program so that a hang or crash of the library ends only this process.

Usage: nvfm.py LIBRARY ADDRESS OPERATION [ARGUMENT...]. The answer is one JSON object on standard output.
It uses the standard library alone, so that it starts quickly.
"""

import ctypes
import json
import os
import sys
from collections.abc import Callable, Sequence
from ctypes import Structure, byref, c_char, c_uint32, c_void_p
from typing import Any, TypeVar

_VERSION_MISMATCH = -6
_TCP_ADDRESS, _UNIX_ADDRESS = 1, 2
_CONNECT_TIMEOUT_MS = 2000
_MOST_GPUS = 16
_MOST_PARTITIONS = 64

_Struct = TypeVar("_Struct", bound=Structure)


class _ConnectV1(Structure):
    _fields_ = (("version", c_uint32), ("address", c_char * 256), ("timeout_ms", c_uint32), ("is_socket", c_uint32))


class _ConnectV2(Structure):
    _fields_ = (*_ConnectV1._fields_, ("address_type", c_uint32))


class _Gpu(Structure):
    _fields_ = (
        ("module", c_uint32),
        ("uuid", c_char * 80),
        ("bus_id", c_char * 32),
        ("links", c_uint32),
        ("most_links", c_uint32),
        ("line_rate", c_uint32),
    )


class _Partition(Structure):
    _fields_ = (("id", c_uint32), ("active", c_uint32), ("count", c_uint32), ("gpus", _Gpu * _MOST_GPUS))


class _PartitionList(Structure):
    _fields_ = (
        ("version", c_uint32),
        ("count", c_uint32),
        ("most", c_uint32),
        ("partitions", _Partition * _MOST_PARTITIONS),
    )


class _ActivatedList(Structure):
    _fields_ = (("version", c_uint32), ("count", c_uint32), ("ids", c_uint32 * _MOST_PARTITIONS))


class _PciDevice(Structure):
    _fields_ = (("domain", c_uint32), ("bus", c_uint32), ("device", c_uint32), ("function", c_uint32))


class _CallError(Exception):
    def __init__(self, function: str, code: int) -> None:
        self.function = function
        self.code = code


def answer(load: Callable[[str], Any], arguments: Sequence[str]) -> dict[str, Any]:
    """`partitions` is the table after the operation. `function` and `code` name the first call that failed."""
    path, address, operation, *operands = arguments
    result: dict[str, Any] = {}
    try:
        library = load(path)
        _call(library, "fmLibInit")
        handle = _connect(library, address)
        try:
            _change(library, handle, operation, operands)
        except _CallError as error:
            result = {"function": error.function, "code": error.code}
        result["partitions"] = _list(library, handle)
        library.fmDisconnect(handle)
        library.fmLibShutdown()
    except _CallError as error:
        return result or {"function": error.function, "code": error.code}
    except (OSError, AttributeError, ValueError) as error:
        return {"unusable": str(error)}
    return result


def _call(library: Any, function: str, *arguments: object) -> None:
    if code := getattr(library, function)(*arguments):
        raise _CallError(function, code)


def _versioned(kind: type[_Struct], revision: int, **fields: object) -> _Struct:
    return kind(version=ctypes.sizeof(kind) | revision << 24, **fields)


def _connect(library: Any, address: str) -> c_void_p:
    handle = c_void_p()
    is_socket = address.startswith("/")
    fields = {"address": os.fsencode(address), "timeout_ms": _CONNECT_TIMEOUT_MS, "is_socket": is_socket}
    kind = _UNIX_ADDRESS if is_socket else _TCP_ADDRESS
    code = library.fmConnect(byref(_versioned(_ConnectV2, 2, address_type=kind, **fields)), byref(handle))
    if code == _VERSION_MISMATCH:
        code = library.fmConnect(byref(_versioned(_ConnectV1, 1, **fields)), byref(handle))
    if code:
        raise _CallError("fmConnect", code)
    return handle


def _change(library: Any, handle: c_void_p, operation: str, operands: list[str]) -> None:
    if operation == "resume":
        ids = (c_uint32 * _MOST_PARTITIONS)(*map(int, operands))
        listed = _versioned(_ActivatedList, 1, count=len(operands), ids=ids)
        _call(library, "fmSetActivatedFabricPartitions", handle, byref(listed))
    elif operation == "deactivate":
        _call(library, "fmDeactivateFabricPartition", handle, c_uint32(int(operands[0])))
    elif operation == "activate" and (vfs := operands[1:]):
        devices = (_PciDevice * len(vfs))(*map(_pci_device, vfs))
        partition, count = c_uint32(int(operands[0])), c_uint32(len(vfs))
        _call(library, "fmActivateFabricPartitionWithVFs", handle, partition, byref(devices), count)
    elif operation == "activate":
        _call(library, "fmActivateFabricPartition", handle, c_uint32(int(operands[0])))


def _pci_device(address: str) -> _PciDevice:
    return _PciDevice(*(int(part, 16) for part in address.replace(".", ":").split(":")))


def _list(library: Any, handle: c_void_p) -> list[dict[str, Any]]:
    table = _versioned(_PartitionList, 1)  # NVIDIA names the struct _v2, yet its revision is 1
    _call(library, "fmGetSupportedFabricPartitions", handle, byref(table))
    return [
        {"id": each.id, "active": bool(each.active), "modules": [gpu.module for gpu in each.gpus[: each.count]]}
        for each in table.partitions[: table.count]
    ]


if __name__ == "__main__":
    # The library prints to standard output, which would spoil the answer.
    with os.fdopen(os.dup(1), "w") as _answers:
        os.dup2(2, 1)
        json.dump(answer(ctypes.CDLL, sys.argv[1:]), _answers)
