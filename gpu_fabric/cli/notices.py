"""The binder's refusals and warnings as lines of text."""

from collections.abc import Iterable

from gpu_fabric.pci import Notice


def notice_lines(label: str, notices: Iterable[Notice]) -> list[str]:
    """One line for each message, with all the addresses that it is about."""
    addresses: dict[tuple[str, str], list[str]] = {}
    for notice in notices:
        addresses.setdefault((notice.reason, notice.message), []).extend(filter(None, [notice.address]))
    return [
        f"{label} {', '.join(about) or 'host'}: {reason}: {message}" for (reason, message), about in addresses.items()
    ]
