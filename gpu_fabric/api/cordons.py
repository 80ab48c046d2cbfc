"""Cordoned and retired GPUs, as annotations of their Node. An agent cannot write those."""

from collections.abc import Mapping
from typing import NamedTuple

from gpu_fabric.api.gpu_node import LONGEST_NOTE, MOST_LISTED
from gpu_fabric.api.status import clip
from gpu_fabric.pci.address import address_key, normalize_address
from gpu_fabric.spec import names

# By the key of a GpuNode's spec that they are copied to.
PREFIXES = {"cordons": names.CORDON_ANNOTATION_PREFIX, "retired": names.RETIRED_ANNOTATION_PREFIX}


class Notes(NamedTuple):
    """What the annotations with one prefix say."""

    reasons: dict[str, str]  # by address, in bus order
    ignored: list[str]  # the keys that name no address, or are past the limit


def key_for(prefix: str, address: str) -> str:
    """The annotation's key for one GPU. A key may hold no colon. Raises ValueError if `address` is none."""
    return prefix + normalize_address(address).replace(":", "-")


def address_in(prefix: str, key: str) -> str | None:
    """The address that a key names, in any spelling that `lspci` or `nvidia-smi` prints."""
    if not key.startswith(prefix):
        return None
    try:
        return normalize_address(key.removeprefix(prefix).replace("-", ":"))
    except ValueError:
        return None


def read(prefix: str, annotations: Mapping[str, str]) -> Notes:
    addresses = {key: address_in(prefix, key) for key in sorted(annotations) if key.startswith(prefix)}
    reasons = {address: annotations[key] for key, address in addresses.items() if address}
    kept = sorted(reasons, key=address_key)[:MOST_LISTED]
    return Notes(
        {address: clip(" ".join(reasons[address].split()), LONGEST_NOTE) for address in kept},
        [key for key, address in addresses.items() if address not in kept],
    )
