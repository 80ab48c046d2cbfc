"""Bottlerocket's TOML. An unknown key stops the boot, so only the keys of the variant and version are written."""

from typing import Any

import tomli_w

from gpu_fabric.formats import toml_text
from gpu_fabric.formats.plain_data import scalar_text, to_data, value_at, without_empty
from gpu_fabric.node_image.merge.checks import check_labels, check_taints
from gpu_fabric.node_image.merge.merger import Merger
from gpu_fabric.node_image.reading import bottlerocket as reading
from gpu_fabric.node_image.result import Rendered
from gpu_fabric.plan.publishers import Interface, RunBy
from gpu_fabric.plan.resolve import resolve
from gpu_fabric.spec import needs as releases
from gpu_fabric.spec.boot.judge import EARLY_ARGUMENTS
from gpu_fabric.spec.needs import Needs
from gpu_fabric.spec.rules.node_image import release

_PLUGIN = "kubelet-device-plugins"
_DRA = "kubelet-dra-drivers"
_BOOT = ("settings", "boot")
_PARAMETERS = (*_BOOT, "kernel-parameters")
REBOOT = (*_BOOT, "reboot-to-reconcile")
_LABELS = ("settings", "kubernetes", "node-labels")
_TAINTS = ("settings", "kubernetes", "node-taints")
_MODULES = ("settings", "kernel", "modules")


def render(needs: Needs, user_data: str, merger: Merger) -> Rendered:
    theirs = toml_text.load(user_data, "Bottlerocket takes [settings.*] tables")
    _check_keys(needs, theirs, merger)
    _tidy_registration(needs, theirs, merger)
    ours = {"settings": _settings(needs)}
    _check_boot(ours, theirs, merger)
    data = to_data(merger.merge(ours, theirs))
    reading.read(merger.notes, theirs, data)
    return Rendered(tomli_w.dumps(data), data)


def _settings(needs: Needs) -> dict[str, Any]:
    image, publisher = needs.image, resolve(needs.pool).primary.publisher
    on_host = publisher.interface if publisher.run_by is RunBy.HOST else None
    settings = without_empty(
        {
            "kernel": {"modules": {module: {"allowed": True, "autoload": True} for module in needs.modules}},
            "kubernetes": {
                "hostname-override": image.hostname_override,
                "node-labels": needs.labels,
                "node-taints": _taints(needs),
            },
        }
    )
    parameters: dict[str, list[str]] = {}
    for argument in needs.kernel_arguments:
        key, _, value = argument.partition("=")
        parameters.setdefault(key, []).append(value)
    if parameters:
        settings["boot"] = {"kernel-parameters": parameters, "reboot-to-reconcile": True}
    # Both are written even at their defaults: releases have differed on what unset means.
    if releases.has_plugin_switch(image):
        settings[_PLUGIN] = {"nvidia": {"enabled": on_host is Interface.DEVICE_PLUGIN}}
    if releases.has_dra_switch(image):
        settings[_DRA] = {"nvidia": {"enabled": on_host is Interface.DRA}}
    return settings


def _taints(needs: Needs) -> dict[str, list[str]]:
    taints: dict[str, list[str]] = {}
    for taint in needs.taints:
        taints.setdefault(taint.key, []).append(f"{taint.value}:{taint.effect}")
    return taints


def _check_keys(needs: Needs, theirs: dict[str, Any], merger: Merger) -> None:
    image, stops = needs.image, "and an unknown setting stops the boot"
    for key in sorted(theirs.keys() - {"settings"}):
        merger.refuse((key,), f"is outside [settings], {stops}; put it under [settings], in lower case")
    settings = merger.mapping_at(theirs, "settings")
    for key in settings:
        if key != key.lower().replace("_", "-"):
            merger.refuse(("settings", key), f"is misspelt, {stops}; write {key.lower().replace('_', '-')}")
    if not image.has_host_publishers:
        for table in (_PLUGIN, _DRA):
            if table in settings:
                merger.refuse(("settings", table), f"exists only on NVIDIA variants, {stops}; remove it")
        return
    if value_at(settings, _PLUGIN, "nvidia", "enabled") is not None and not releases.has_plugin_switch(image):
        first = release(releases.BOTTLEROCKET_PLUGIN_SWITCH)
        merger.refuse(("settings", _PLUGIN, "nvidia", "enabled"), f"exists from {first} on, {stops}; remove it")
    if _DRA in settings and not releases.has_dra_switch(image):
        first = f"{release(releases.BOTTLEROCKET_DRA_SWITCH)} and Kubernetes "
        first += release(releases.BOTTLEROCKET_DRA_KUBERNETES)
        merger.refuse(("settings", _DRA), f"exists from {first} on, {stops}; remove it")
    for key in sorted(merger.mapping_at(theirs, "settings", _DRA, "nvidia").keys() - {"enabled"}):
        merger.refuse(("settings", _DRA, "nvidia", key), f"is not a key of this table, {stops}; remove it")


def _check_boot(ours: dict[str, Any], theirs: dict[str, Any], merger: Merger) -> None:
    """Also leaves the reboot to the user, where none of our arguments would take effect after it."""
    for key in merger.mapping_at(theirs, *_PARAMETERS):
        merger.list_at(theirs, *_PARAMETERS, key)
    merger.mapping_at(theirs, *_MODULES)
    if not (parameters := value_at(ours, *_PARAMETERS)):
        return
    if value_at(theirs, *_BOOT, "kernel") is not None:
        fix = "is another name for kernel-parameters, and Bottlerocket refuses both at once; write kernel-parameters"
        merger.refuse((*_BOOT, "kernel"), fix)
    if all(key in EARLY_ARGUMENTS for key in parameters):
        if value_at(theirs, *REBOOT) is False:
            del value_at(ours, *_BOOT)[REBOOT[-1]]
        elif not value_at(theirs, *_BOOT):
            cause = f"reboots each node once for {', '.join(parameters)}, which has no effect on Bottlerocket"
            merger.warn(REBOOT, f"{cause}; set it to false in your user data")


def _tidy_registration(needs: Needs, theirs: dict[str, Any], merger: Merger) -> None:
    labels = merger.mapping_at(theirs, *_LABELS)
    for key, value in labels.items():
        if isinstance(value, dict | float):
            merger.refuse((*_LABELS, key), "is not text; put the label's whole key and its value in quotes", value)
    labels.update({key: scalar_text(value) for key, value in labels.items() if isinstance(value, int)})
    check_labels(merger, {key: value for key, value in labels.items() if not isinstance(value, dict)}, _LABELS)
    taints = merger.mapping_at(theirs, *_TAINTS)
    for key, ours in _taints(needs).items():
        if (given := taints.pop(key, ours)) not in (ours, *ours):
            merger.conflict((*_TAINTS, key), ours, given)
    for key, given in taints.items():
        values = given if isinstance(given, list) else [given]
        if all(isinstance(value, str) for value in values):
            like = '"example.com/gpu" = ["true:NoSchedule"]'
            check_taints(merger, (f"{key}={value}" for value in values), (*_TAINTS, key), like)
        else:
            merger.refuse((*_TAINTS, key), "is not text; put the taint's whole key and its values in quotes", given)
