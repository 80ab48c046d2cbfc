"""cloud-init's user data, which Ubuntu, RHEL and AL2023 take."""

import shlex
from collections.abc import Collection
from typing import Any

from gpu_fabric.formats import mime, yaml_text
from gpu_fabric.formats.plain_data import items_at, scalar_text, value_at
from gpu_fabric.node_image.reading import linux, programs
from gpu_fabric.node_image.reading.notes import Notes
from gpu_fabric.problems import SpecError
from gpu_fabric.spec.boot import facts
from gpu_fabric.spec.boot.facts import Form

_BINARY = "tag:yaml.org,2002:binary"
_ENCODINGS = {
    **dict.fromkeys(("b64", "base64"), ("base64",)),
    **dict.fromkeys(("gz", "gzip"), ("gzip",)),
    **dict.fromkeys(("gz+b64", "gz+base64", "gzip+b64", "gzip+base64"), ("base64", "gzip")),
}
_UNREAD = {
    "text/cloud-config-archive": "is a cloud-config archive",
    "text/cloud-config-jsonp": "is a JSON patch",
    "text/jinja2": "is a template that the node fills in",
    "text/part-handler": "is a part handler",
    "text/x-include-once-url": "is fetched by the node",
    "text/x-include-url": "is fetched by the node",
}


def read_parts(notes: Notes, parts: list[mime.Part], *, reads_grub: bool, our_files: Collection[str] = ()) -> None:
    """Every part that cloud-init acts on. Files that we write ourselves are left to the merge."""
    configs = {index: _load(part) for index, part in enumerate(parts) if part.type == mime.CLOUD_CONFIG}
    for index, part in enumerate(parts):
        here = notes.at("parts", index) if len(parts) > 1 else notes
        if index in configs:
            # A later part's list replaces this one's, unless it asks to append.
            replaced = any(value_at(config, "write_files") for later, config in configs.items() if later > index)
            if configs[index] is None:
                here.unread("is not a cloud-config that can be read")
            _read_config(here.at(form=Form.MAYBE) if replaced else here, configs[index], reads_grub, our_files)
        elif part.type.startswith((mime.SCRIPT, "text/cloud-boothook")):
            here = here if here.path else here.at("script")
            if linux.is_shell_script(part.text) or not part.text.lstrip().startswith("#!"):
                linux.read_script(here, part.text)
            else:
                here.unread("is not a shell script")
        elif part.type in _UNREAD:
            (here if here.path else here.at("user_data")).unread(_UNREAD[part.type])


def _load(part: mime.Part) -> dict[str, Any] | None:
    try:
        return next(iter(yaml_text.load(part.text, "")), {})
    except SpecError:
        return None


def _read_config(notes: Notes, config: Any, reads_grub: bool, our_files: Collection[str]) -> None:
    entries = [entry for entry in items_at(config, "write_files") if isinstance(value_at(entry, "path"), str)]
    last = {entry["path"]: index for index, entry in enumerate(entries) if not _is_true(entry.get("append"))}
    for index, entry in enumerate(entries):
        path = entry["path"]
        if path in our_files or index < last.get(path, 0):
            continue
        here = notes.at("write_files", path)
        if value_at(entry, "source", "uri"):
            if linux.decides_boot(path):
                here.unread("is fetched by the node")
        elif (content := _content(here, entry)) is not None:
            linux.read_file(here, path, content, reads_grub=reads_grub)
    for key in ("bootcmd", "runcmd"):
        _read_commands(notes.at(key), items_at(config, key))
    for index, package in enumerate(items_at(config, "packages")):
        listed = items_at(package, "apt") if isinstance(package, dict) else [package]
        names = (item[0] if isinstance(item, list) and item else item for item in listed)
        programs.read_packages(notes.at("packages", index), map(scalar_text, names))
    if _is_true(value_at(config, "drivers", "nvidia", "license-accepted")):
        notes.at("drivers", "nvidia").add(facts.DriverInstalled())


def _read_commands(notes: Notes, commands: list[Any]) -> None:
    """cloud-init joins them into one script, so a variable or a here-document reaches from one to the next."""
    lines = (shlex.join(map(scalar_text, each)) if isinstance(each, list) else scalar_text(each) for each in commands)
    linux.read_script(notes, "\n".join(lines))


def _content(notes: Notes, entry: dict[str, Any]) -> bytes | None:
    content = entry.get("content")
    encodings = _ENCODINGS.get(scalar_text(entry.get("encoding")).strip().lower(), ())
    as_yaml = ("base64",) if getattr(content, "tag", None) == _BINARY else ()
    return notes.decode(scalar_text(content).encode(), (*as_yaml, *encodings))


def _is_true(value: object) -> bool:
    return scalar_text(value).lower() in ("true", "yes", "on", "1")
