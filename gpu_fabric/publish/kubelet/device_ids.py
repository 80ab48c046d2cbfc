"""The IDs under which the kubelet knows our devices."""

import re

_DEVICE_ID = re.compile(r"pci-([0-9a-f]{4,8})-([0-9a-f]{2})-([0-9a-f]{2}\.[0-7])")


def device_id(address: str) -> str:
    """The ID of a PCI address. Kata looks it up as a CDI name, which may hold no colon."""
    return f"pci-{address.replace(':', '-')}"


def address_of(identifier: str) -> str | None:
    """The PCI address behind an ID, or None if the ID is not one of ours."""
    match = _DEVICE_ID.fullmatch(identifier)
    return ":".join(match.groups()) if match else None
