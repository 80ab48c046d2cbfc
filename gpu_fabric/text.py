"""Wording that many messages share."""

from collections.abc import Iterable


def listing(names: Iterable[str], most: int = 8) -> str:
    """`a, b and 3 more`."""
    every = list(names)
    return ", ".join(every[:most]) + (f" and {len(every) - most} more" if len(every) > most else "")


def sentences(messages: Iterable[str]) -> str:
    """The messages as one, each said once."""
    return " ".join(dict.fromkeys(messages))


def inert(text: str) -> str:
    """One line with no escape sequence, control character or change of writing direction."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in " ".join(text.split()))
