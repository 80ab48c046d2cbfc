"""The UUID and serial number of the GPUs that are on NVIDIA's driver. Nothing tells them once a GPU is on vfio."""

import re
from collections.abc import Collection
from typing import NamedTuple

from gpu_fabric.fabric import module_map
from gpu_fabric.fabric.driver import Driver
from gpu_fabric.fabric.errors import FabricError
from gpu_fabric.host import Host

_GPUS = "proc/driver/nvidia/gpus"
_ASK_SECONDS = 25
# The driver shows question marks until it has started the GPU once.
_UUID = re.compile(r"^\s*GPU UUID\s*:\s*(GPU-[0-9a-f-]{36})\s*$", re.MULTILINE)
_SERIAL = re.compile(r"^\s+Serial Number\s*:\s*([\w-]{4,64})\s*$", re.MULTILINE | re.ASCII)


class Identity(NamedTuple):
    uuid: str | None
    serial: str | None  # of the board, which a GeForce does not give


def uuids(host: Host) -> dict[str, str | None]:
    """By the address of every GPU on the driver. It starts no process, and opens no GPU."""
    return {address: _find(_UUID, host.read(f"{_GPUS}/{address}/information") or "") for address in host.names(_GPUS)}


def ask(host: Host, only: Collection[str] = ()) -> dict[str, Identity]:
    """What `nvidia-smi` says of all GPUs or `only` those, by address. Nothing, if it fails."""
    try:
        output = Driver.find(host).run(*module_map.query(only), timeout=_ASK_SECONDS).stdout
    except FabricError:
        return {}
    sections = module_map.query_sections(output)
    return {address: Identity(_find(_UUID, text), _find(_SERIAL, text)) for address, text in sections.items()}


def _find(field: re.Pattern[str], text: str) -> str | None:
    return found[1] if (found := field.search(text)) else None
