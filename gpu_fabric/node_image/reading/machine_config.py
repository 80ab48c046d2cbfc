"""An OpenShift MachineConfig, with the Ignition configuration in it."""

import urllib.parse
from collections.abc import Collection
from typing import Any

from gpu_fabric.formats.plain_data import items_at, scalar_text, value_at
from gpu_fabric.node_image.reading import linux
from gpu_fabric.node_image.reading.notes import Notes
from gpu_fabric.spec.boot import facts
from gpu_fabric.spec.boot.facts import Form

_UNITS = "/etc/systemd/system"


def read(notes: Notes, document: Any, our_files: Collection[str]) -> None:
    """Files that we write ourselves are left to the merge."""
    notes.at("spec", "kernelArguments", form=Form.KEY).arguments(items_at(document, "spec", "kernelArguments"))
    notes, config = notes.at("spec", "config"), value_at(document, "spec", "config")
    notes.at("kernelArguments", "shouldExist").arguments(items_at(config, "kernelArguments", "shouldExist"))
    for text in map(scalar_text, items_at(config, "kernelArguments", "shouldNotExist")):
        name = facts.kernel_name(text.partition("=")[0])
        notes.at("kernelArguments", "shouldNotExist").add(facts.ArgumentRemoved(name), text)
    for file in items_at(config, "storage", "files"):
        if (path := scalar_text(value_at(file, "path"))) not in our_files:
            for resource in (value_at(file, "contents"), *items_at(file, "append")):
                _read_resource(notes.at("storage", "files", path), path, resource)
    for unit in items_at(config, "systemd", "units"):
        _read_unit(notes, unit)


def _read_resource(notes: Notes, path: str, resource: Any) -> None:
    source = scalar_text(value_at(resource, "source"))
    head, _, data = source.partition(",")
    if head.startswith("data:"):
        encodings = ["base64"] if head.endswith(";base64") else []
        encodings += ["gzip"] if value_at(resource, "compression") == "gzip" else []
        if (content := notes.decode(urllib.parse.unquote_to_bytes(data), encodings)) is not None:
            linux.read_file(notes, path, content)
    elif source and linux.decides_boot(path):
        notes.unread("is fetched by the node")


def _read_unit(notes: Notes, unit: Any) -> None:
    name = scalar_text(value_at(unit, "name"))
    notes = notes.at("systemd", "units", name)
    if value_at(unit, "mask") is True:
        notes.add(facts.ServiceMasked(name))
    linux.read_file(notes, f"{_UNITS}/{name}", scalar_text(value_at(unit, "contents")).encode())
    for drop_in in items_at(unit, "dropins"):
        path = f"{_UNITS}/{name}.d/{value_at(drop_in, 'name')}"
        linux.read_file(notes, path, scalar_text(value_at(drop_in, "contents")).encode())
