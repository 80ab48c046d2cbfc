"""Reading and editing fabricmanager.cfg, keeping every line that is not ours."""

import re
from collections.abc import Mapping

from gpu_fabric.fabric import paths

MODE = "FABRIC_MODE"
RESTART = "FABRIC_MODE_RESTART"
SOCKET = "FM_CMD_UNIX_SOCKET_PATH"

_ASSIGNMENT = re.compile(r"(?P<bom>\ufeff?)[ \t]*(?P<key>\w+)[ \t]*=(?P<value>.*?)(?P<end>\r?\n?)")


def with_partition_keys(declared: Mapping[str, str]) -> dict[str, str]:
    """The declared keys, and in a mode with partitions those that put the API and the state file where we look."""
    located = {} if declared[MODE] == "0" else {SOCKET: paths.SOCKET, "STATE_FILE_NAME": paths.STATE_FILE}
    return dict(sorted({**declared, **located}.items()))


def as_environment(declared: Mapping[str, str]) -> list[dict[str, str]]:
    """The `env` entries that make NVIDIA's driver container write these keys. Kubernetes reads `$$` as `$`."""
    keys = with_partition_keys(declared)
    return [{"name": f"NVFM_CONFIG_{key}", "value": value.replace("$", "$$")} for key, value in keys.items()]


def parse(text: str) -> dict[str, str]:
    """The value of each key. Of a repeated key, the last one counts."""
    matches = (_ASSIGNMENT.fullmatch(line) for line in _lines(text))
    return {match["key"].upper(): match["value"].strip() for match in matches if match}


def edit(text: str, changes: Mapping[str, str | None]) -> str:
    """Set each key wherever it stands, or at the end. A value of None removes the key."""
    newline = "\r\n" if "\r\n" in text else "\n"
    edited, seen = "", set()
    for line in _lines(text):
        match = _ASSIGNMENT.fullmatch(line)
        if not match or (key := match["key"].upper()) not in changes:
            edited += line
            continue
        seen.add(key)
        edited += match["bom"] + ("" if changes[key] is None else f"{key}={changes[key]}{match['end']}")
    added = "".join(
        f"{key}={value}{newline}" for key, value in changes.items() if key not in seen and value is not None
    )
    if added and edited.removeprefix("\ufeff") and not edited.endswith("\n"):
        edited += newline
    return edited + added


def _lines(text: str) -> list[str]:
    return re.findall(r"[^\n]*\n|[^\n]+", text)
