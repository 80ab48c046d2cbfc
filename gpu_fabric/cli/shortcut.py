"""Reads a correct `bind`, `restore` or `unbind` command line without click, which takes a third of their start.

`binding` defines these commands. Help, mistakes, warnings and rare spellings are left to it, and a test holds the two
to the same reading of everything else.
"""

import os
from pathlib import Path

from gpu_fabric.cli.moving import DEFAULT_TIMEOUT, MAX_TIMEOUT, Request
from gpu_fabric.pci import Selection

__all__ = ["read"]

_LONG_NAMES = {"-a": "--all", "-d": "--device-id"}
_TRUTH = {"": False, "false": False, "true": True}


def read(verb: str, arguments: list[str]) -> Request | None:
    """None if the command line is for click to read."""
    nvswitches = f"--{verb}-nvswitches"
    switches = {"--all", "--dry-run", "--json", nvswitches}
    switches.add("--to-host" if verb == "restore" else "--allow-boot-display")
    values: dict[str, list[str]] = {"--device-id": [], "--timeout": [], "--host-root": [], "--state-dir": []}
    given, words = set(), iter(arguments)
    for word in words:
        name, equals, value = word.partition("=")
        name = _LONG_NAMES.get(name, name)
        if name in switches and not equals:
            given.add(name)
        elif name in values and _is_plain(value := value if equals else next(words, "")):
            values[name].append(value)
        else:
            return None

    addresses = values["--device-id"]
    inherited = _TRUTH.get(os.environ.get("BIND_NVSWITCHES", ""))
    if ("--all" in given) == bool(addresses) or (addresses and nvswitches in given) or inherited is None:
        return None
    with_nvswitches = not addresses and (inherited or nvswitches in given)
    try:
        selection = Selection((), addresses, with_nvswitches, "--allow-boot-display" in given)
        timeout = int(values["--timeout"][-1]) if values["--timeout"] else DEFAULT_TIMEOUT
    except ValueError:
        return None
    host_root = Path(values["--host-root"][-1] if values["--host-root"] else os.environ.get("HOST_ROOT") or "/")
    state_dir = Path(values["--state-dir"][-1]) if values["--state-dir"] else None
    if not 1 <= timeout <= MAX_TIMEOUT or not _is_open_folder(host_root):
        return None
    if state_dir and os.path.exists(state_dir) and not _is_open_folder(state_dir):
        return None
    dry_run, as_json, to_host = (name in given for name in ("--dry-run", "--json", "--to-host"))
    return Request(verb, selection, host_root, state_dir, timeout, dry_run, as_json, to_host)


def _is_plain(value: str) -> bool:
    return bool(value.strip()) and not value.startswith("-")


def _is_open_folder(path: Path) -> bool:
    return os.path.isdir(path) and os.access(path, os.R_OK)
