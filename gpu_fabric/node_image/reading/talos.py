"""The documents of a Talos patch, and an Image Factory schematic."""

import re
from typing import Any

from gpu_fabric.formats.plain_data import items_at, pairs_at, scalar_text, value_at
from gpu_fabric.node_image.reading import kubelet, linux, programs
from gpu_fabric.node_image.reading.notes import Notes
from gpu_fabric.spec.boot import facts
from gpu_fabric.spec.boot.facts import Form

EXTENSION_BY_MODULE_TYPE = {"open": "nvidia-open-gpu-kernel-modules", "proprietary": "nonfree-kmod-nvidia"}

_MODULE_TYPES = {name: module_type for module_type, name in EXTENSION_BY_MODULE_TYPE.items()}
_EXTENSION = re.compile(
    rf"({'|'.join(_MODULE_TYPES)}|nvidia-container-toolkit|nvidia-fabricmanager)(?:-(lts|production))?(?:[:@].*)?"
)
_RULES = "/etc/udev/rules.d/99-talos.rules"


def read_schematic(notes: Notes, schematic: Any) -> None:
    path: tuple[str, ...] = ("customization", "extraKernelArgs")
    _read_arguments(notes.at(*path, form=Form.KEY), items_at(schematic, *path))
    path = ("customization", "systemExtensions", "officialExtensions")
    _read_extensions(notes.at(*path), items_at(schematic, *path))


def read_document(notes: Notes, document: dict[str, Any]) -> None:
    kind, name = scalar_text(document.get("kind")), scalar_text(document.get("name"))
    here = notes.at(kind)
    if document.get("$patch") == "delete":
        return
    if not kind:
        _read_machine(notes, document.get("machine"))
    elif kind == "KernelModuleConfig":
        _read_module(notes, document)
    elif kind == "KubeletConfig":
        _read_kubelet(here, document, "config")
    elif kind == "PCIDriverRebindConfig":
        programs.read_binding(here, "Talos", scalar_text(document.get("targetDriver")), name)
    elif kind == "SecurityProfileConfig" and (on := document.get("workloadIsolation")) is not None:
        here.at("workloadIsolation").add(facts.WorkloadIsolation(scalar_text(on).lower() in ("true", "yes", "on")), on)
    elif kind == "EtcFileConfig":
        _read_file(here.at(name), f"/etc/{name}", document.get("contents"))
    elif kind == "UdevRulesConfig":
        _read_file(here.at("rules"), _RULES, "\n".join(map(scalar_text, items_at(document, "rules"))))
    elif kind == "SysfsConfig":
        _read_sysfs(here.at("params"), pairs_at(document, "params"))


def _read_machine(notes: Notes, machine: Any) -> None:
    for module in items_at(machine, "kernel", "modules"):
        _read_module(notes, module)
    notes, install = notes.at("machine"), value_at(machine, "install")
    _read_arguments(notes.at("install", "extraKernelArgs", form=Form.KEY), items_at(install, "extraKernelArgs"))
    images = [value_at(extension, "image") for extension in items_at(install, "extensions")]
    _read_extensions(notes.at("install", "extensions", form=Form.MAYBE), images)
    _read_kubelet(notes.at("kubelet"), value_at(machine, "kubelet"), "extraConfig")
    for file in items_at(machine, "files"):
        path = scalar_text(value_at(file, "path"))
        _read_file(notes.at("files", path), path, value_at(file, "content"))
    _read_file(notes.at("udev", "rules"), _RULES, "\n".join(map(scalar_text, items_at(machine, "udev", "rules"))))
    _read_sysfs(notes.at("sysfs"), pairs_at(machine, "sysfs"))


def _read_arguments(notes: Notes, arguments: list[Any]) -> None:
    for text in map(scalar_text, arguments):
        if text.startswith("-"):  # Talos's way to take one out
            notes.add(facts.ArgumentRemoved(facts.kernel_name(text[1:].partition("=")[0])), text)
        else:
            notes.arguments([text])


def _read_extensions(notes: Notes, names: list[Any]) -> None:
    for name in map(scalar_text, names):
        if found := _EXTENSION.fullmatch(name.rpartition("/")[2]):
            notes.add(facts.DriverInstalled(found[2], _MODULE_TYPES.get(found[1])), name)


def _read_module(notes: Notes, module: Any) -> None:
    name = scalar_text(value_at(module, "name"))
    if value_at(module, "$patch") != "delete":
        notes.at(name).add(facts.ModuleLoaded(facts.kernel_name(name)))
        for text in map(scalar_text, items_at(module, "parameters")):
            first, _, more = text.strip().partition(" ")
            notes.at(name, "parameters", form=Form.KEY).options(name, [first])
            notes.at(name, "parameters").options(name, [more])


def _read_kubelet(notes: Notes, section: Any, configuration: str) -> None:
    for name, value in pairs_at(section, "extraArgs"):
        # The taints are checked with the merge.
        if name != "register-with-taints" and not isinstance(value, dict):
            text = ",".join(map(scalar_text, value if isinstance(value, list) else [value]))
            kubelet.read_flag(notes.at("extraArgs", name), name, text)
    kubelet.read_gates(notes.at(configuration), value_at(section, configuration))


def _read_file(notes: Notes, path: str, content: object) -> None:
    # Talos loads the modules that it is told to without modprobe. Only its udev reads such files.
    linux.read_file(notes.at(form=Form.MAYBE), path, scalar_text(content).encode())


def _read_sysfs(notes: Notes, settings: list[tuple[str, Any]]) -> None:
    for key, value in settings:
        # As with sysctl, a key whose first separator is a dot has dots and slashes swapped.
        path = key.translate(str.maketrans("./", "/.")) if re.match(r"[^./]*\.", key) else key
        _read_file(notes.at(key), f"/sys/{path}", value)
