"""cloud-init user data for Ubuntu and RHEL."""

import itertools
import shlex
from typing import Any

from gpu_fabric.formats import mime, yaml_text
from gpu_fabric.formats.plain_data import scalar_text, to_data, value_at
from gpu_fabric.node_image.merge.merger import Merger
from gpu_fabric.node_image.reading.cloud_init import read_parts
from gpu_fabric.node_image.reading.linux import GRUB_DROP_IN, RANCHER_DROP_IN
from gpu_fabric.node_image.result import Rendered
from gpu_fabric.node_image.systems import linux
from gpu_fabric.spec import Problem, SpecError
from gpu_fabric.spec.needs import Needs

_REBOOT_NEEDED = f"test -e {linux.REBOOT_MARKER}"
_OTHER_FORMATS = {"ignition": "Ignition", "apiVersion": "a Kubernetes-style object", "machine": "a Talos patch"}
_SCRIPT = "/usr/local/sbin/gpu-fabric-prepare-node"
# Without this, our lists would replace those of an earlier part.
_APPEND = [
    {"name": "list", "settings": ["append"]},
    {"name": "dict", "settings": ["no_replace", "recurse_list"]},
]


def render(needs: Needs, user_data: str, merger: Merger) -> Rendered:
    parts = mime.split(user_data)
    config = _config(needs)
    is_one_config = len(parts) <= 1 and all(part.type in (mime.CLOUD_CONFIG, mime.UNKNOWN) for part in parts)
    as_run = [part._replace(type=mime.CLOUD_CONFIG) for part in parts] if is_one_config else parts
    our_files = [entry["path"] for entry in config["write_files"]]
    read_parts(merger.notes, as_run, reads_grub=needs.image.os == "ubuntu", our_files=our_files)
    if is_one_config:
        config = _merge(config, _load(parts[0], merger) if parts else {}, merger)
        return Rendered(_text(config), to_data(config))
    # The user's parts stay as they are, since how they merge with each other is the user's choice.
    last = {}
    for part in parts:
        if part.type == mime.CLOUD_CONFIG:
            theirs = _load(part, merger)
            merged = _merge(config, theirs, merger)
            if theirs.get("power_state"):
                last = {"power_state": merged["power_state"]}
        elif part.type == "text/jinja2" and "power_state" in part.text:
            merger.warn(("power_state",), f"in a template replaces ours; have it reboot if `{_REBOOT_NEEDED}` holds")
    # A part that appends cannot also replace the user's condition, so that takes a part of its own.
    config = {key: value for key, value in config.items() if key not in last} | {"merge_how": _APPEND}
    ours = [mime.Part(mime.CLOUD_CONFIG, _text(each)) for each in (config, last) if each]
    return Rendered(mime.join([*parts, *ours]), to_data(config | last))


def _text(config: dict[str, Any]) -> str:
    return mime.CLOUD_CONFIG_HEADER + yaml_text.dump(config)


def _load(part: mime.Part, merger: Merger) -> dict[str, Any]:
    if part.type == mime.UNKNOWN:
        comments = itertools.takewhile(lambda line: line[:1] in ("", "#"), map(str.strip, part.text.splitlines()))
        if any(line.startswith("#!") for line in comments):
            raise SpecError([Problem((), "a comment stands before its #! line; make #! the script's first line")])
        merger.warn((), "the user data has no first line #cloud-config, and was merged as one; add that line")
    documents = yaml_text.load(part.text, "write a cloud-config of `key: value` lines, or start a script with #!")
    if len(documents) > 1:
        fix = f"it holds {len(documents)} YAML documents, and cloud-init reads one; remove the `---` lines"
        raise SpecError([Problem((), fix)])
    config = documents[0] if documents else {}
    for key, owner in _OTHER_FORMATS.items():
        if key in config:
            merger.refuse((key,), f"belongs to {owner}, which cloud-init ignores; give a cloud-config or a script")
    return config


def _merge(config: dict[str, Any], theirs: dict[str, Any], merger: Merger) -> dict[str, Any]:
    """Our cloud-config and the user's as one.

    Where the user reboots too, the node does so if either side asks for it.
    """
    mode, condition = (to_data(value_at(theirs, "power_state", key)) for key in ("mode", "condition"))
    if mode == "reboot" and scalar_text(condition).lower() in ("", "true"):
        config = {key: value for key, value in config.items() if key != "power_state"}
    elif mode in (None, "reboot") and condition and isinstance(condition, str | list):
        either = {"condition": _or_reboot_needed(condition)}
        config, theirs = (each | {"power_state": each["power_state"] | either} for each in (config, theirs))
    merged: dict[str, Any] = merger.merge(config, theirs)
    return merged


def _or_reboot_needed(condition: str | list[Any]) -> str:
    """The user's reboot condition, widened by ours. cloud-init gives text to a shell, and runs a list as it is."""
    if isinstance(condition, str) and condition.partition(" || ")[0] == _REBOOT_NEEDED:
        return condition
    words = ["sh", "-c", condition] if isinstance(condition, str) else map(scalar_text, condition)
    return f"{_REBOOT_NEEDED} || {shlex.join(words)}"


def _config(needs: Needs) -> dict[str, Any]:
    files = linux.module_files(needs) | _kubelet_files(needs)
    if needs.image.os == "ubuntu":
        # Cloud images overwrite GRUB_CMDLINE_LINUX_DEFAULT.
        line = f'GRUB_CMDLINE_LINUX="${{GRUB_CMDLINE_LINUX:-}} {" ".join(needs.kernel_arguments)}"\n'
        files[GRUB_DROP_IN] = line
    files[_SCRIPT] = linux.script(needs, files={}, reboot=[f"put {linux.REBOOT_MARKER} </dev/null"])
    return {
        "write_files": [
            {"path": path, "content": text, "permissions": "0755" if path == _SCRIPT else "0644"}
            for path, text in sorted(files.items())
        ],
        **({"packages": list(needs.image.packages)} if needs.image.packages else {}),
        "runcmd": [[_SCRIPT]],
        "power_state": {"mode": "reboot", "condition": _REBOOT_NEEDED},
    }


def _kubelet_files(needs: Needs) -> dict[str, str]:
    taints = [str(taint) for taint in needs.taints]
    if not (needs.labels or taints):
        return {}
    if needs.image.distribution in ("k3s", "rke2"):
        lists = {"node-label+": [f"{key}={value}" for key, value in needs.labels.items()], "node-taint+": taints}
        path = f"/etc/rancher/{needs.image.distribution}/config.yaml.d/{RANCHER_DROP_IN}"
        return {path: yaml_text.dump({key: items for key, items in lists.items() if items})}
    # KUBELET_EXTRA_ARGS is the user's, and lives in a file that the kubelet's package owns.
    flags = " ".join(["--config=/var/lib/kubelet/config.yaml", *linux.kubelet_flags(needs.labels, taints)])
    unit = f'[Service]\nEnvironment="KUBELET_CONFIG_ARGS={flags}"\n'
    return {"/etc/systemd/system/kubelet.service.d/20-gpu-fabric.conf": unit}
