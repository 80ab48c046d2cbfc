"""Bottlerocket's boot and module settings."""

from typing import Any

from gpu_fabric.formats.plain_data import pairs_at, value_at
from gpu_fabric.node_image.reading.notes import Notes
from gpu_fabric.spec.boot import facts
from gpu_fabric.spec.boot.facts import Form

_BOOT = ("settings", "boot")
_MODULES = ("settings", "kernel", "modules")


def read(notes: Notes, theirs: Any, merged: Any) -> None:
    """`merged` is their settings with ours, which decides whether the node reboots and whether a module is allowed."""
    reboots = value_at(merged, *_BOOT, "reboot-to-reconcile") is True
    # Each table has a second, shorter name.
    for table in ("kernel-parameters", "kernel", "init-parameters", "init"):
        for key, values in pairs_at(theirs, *_BOOT, table):
            here = notes.at(*_BOOT, table, key, form=Form.KEY if table == "kernel-parameters" else Form.FILE)
            if values == [] and reboots:
                here.add(facts.Argument(facts.kernel_name(key), None), values)
            elif isinstance(values, list) and table.startswith("kernel"):
                here.arguments(f"{key}={value}" for value in values)
    for name, _ in pairs_at(theirs, *_MODULES):
        module, allowed = facts.kernel_name(name), value_at(merged, *_MODULES, name, "allowed")
        if allowed is not True:
            here = notes.at(*_MODULES, name, "allowed", form=Form.FILE if allowed is None else Form.KEY)
            here.add(facts.ModuleBlocked(module, "modprobe"), allowed)
        elif value_at(merged, *_MODULES, name, "autoload") is True:
            notes.at(*_MODULES, name, "autoload").add(facts.ModuleLoaded(module), True)
    for table in ("bootstrap-commands", "bootstrap-containers"):
        for name, step in pairs_at(theirs, "settings", table):
            if value_at(step, "mode") != "off":
                notes.at("settings", table, name).unread("runs on the node and can change any setting")
