"""PCI addresses and IDs, as people paste them."""

import re

__all__ = ["address_key", "normalize_address", "normalize_id"]

_BUS_DEVICE_FUNCTION = r"[0-9a-f]{2}:[01][0-9a-f]\.[0-7]"
FULL_ADDRESS = rf"[0-9a-f]{{4,8}}:{_BUS_DEVICE_FUNCTION}"  # a pattern for an address with its domain, as in sysfs
_ADDRESS = rf"(?:([0-9a-f]{{1,8}}):)?({_BUS_DEVICE_FUNCTION})"
_ID = r"(?:0x)?([0-9a-f]{4}):(?:0x)?([0-9a-f]{4})"


def _clean(text: str) -> str:
    return text.lstrip("\ufeff").strip().lower()


def normalize_address(text: str) -> str:
    """The sysfs spelling of an address from `lspci` (`3b:00.0`) or `nvidia-smi` (`00000000:3B:00.0`).

    Raises ValueError for anything else.
    """
    match = re.fullmatch(_ADDRESS, _clean(text))
    if not match:
        hint = " That is a vendor and device ID." if re.fullmatch(_ID, _clean(text)) else ""
        raise ValueError(
            f"{text[:60]!r} is not a PCI address.{hint} Give one as `lspci` prints it, such as 0000:3b:00.0 or 3b:00.0."
        )
    domain, rest = match.groups("0")
    return f"{int(domain, 16):04x}:{rest}"


def normalize_id(text: str) -> str:
    """A vendor and device ID in the form `10de:2330`. Raises ValueError for anything else."""
    match = re.fullmatch(_ID, _clean(text).removeprefix("[").removesuffix("]"))
    if not match:
        raise ValueError(f"{text[:60]!r} is not a PCI ID. Give one as `lspci -nn` prints it, such as 10de:2330.")
    return ":".join(match.groups())


def address_key(address: str) -> tuple[int, str]:
    """Sorts normalized addresses in bus order, five-digit domains included."""
    return len(address), address
