"""Image references, and where a mirror keeps them."""

_HOST = r"([-A-Za-z0-9]+([.][-A-Za-z0-9]+)+(:[0-9]{1,5})?|[-A-Za-z0-9]+:[0-9]{1,5}|localhost)"
MIRROR_PATTERN = rf"{_HOST}(/[A-Za-z0-9]([-._A-Za-z0-9]*[A-Za-z0-9])?)*/?"


def mirrored(image: str, mirror: str | None, *, is_default: bool) -> str:
    """`image` in the mirror, under its path without the registry. One that a user named in full stays as it is."""
    first, slash, path = image.partition("/")
    has_registry = bool(slash) and ("." in first or ":" in first or first == "localhost")  # as container runtimes tell
    if mirror is None or (has_registry and not is_default):
        return image
    return f"{mirror}/{path if has_registry else image}"
