"""cloud-init user data for Ubuntu and RHEL."""

from typing import Any

from gpu_fabric.node_image import linux, mime, yaml_text
from gpu_fabric.node_image.merging import Merger
from gpu_fabric.node_image.plain_data import scalar_text, to_data, value_at
from gpu_fabric.node_image.result import Rendered
from gpu_fabric.spec import Problem, SpecError
from gpu_fabric.spec.node_image_needs import Needs

_HEADER = "#cloud-config\n"
_SCRIPT = "/usr/local/sbin/gpu-fabric-prepare-node"
# Without this, our lists would replace those of an earlier part.
_APPEND = [
    {"name": "list", "settings": ["append"]},
    {"name": "dict", "settings": ["no_replace", "recurse_list"]},
]


def render(needs: Needs, user_data: str, merger: Merger) -> Rendered:
    parts = mime.split(user_data)
    config = _config(needs)
    if len(parts) <= 1 and all(part.type in (mime.CLOUD_CONFIG, mime.UNKNOWN) for part in parts):
        config = _merge(config, _load(parts[0].text) if parts else {}, merger)
        return Rendered(_HEADER + yaml_text.dump(config), to_data(config))
    # The user's parts stay as they are, since how they merge with each other is the user's choice.
    for part in parts:
        if part.type == mime.CLOUD_CONFIG:
            _merge(config, _load(part.text), merger)
    config["merge_how"] = _APPEND
    ours = mime.Part(mime.CLOUD_CONFIG, _HEADER + yaml_text.dump(config))
    return Rendered(mime.join([*parts, ours]), to_data(config))


def _load(text: str) -> dict[str, Any]:
    documents = yaml_text.load(text, "write a cloud-config of `key: value` lines, or start a script with #!")
    if len(documents) > 1:
        fix = f"it holds {len(documents)} YAML documents, and cloud-init reads one; remove the `---` lines"
        raise SpecError([Problem((), fix)])
    return documents[0] if documents else {}


def _merge(config: dict[str, Any], theirs: dict[str, Any], merger: Merger) -> dict[str, Any]:
    """Also drops our conditional reboot from `config` where the user reboots anyway."""
    condition = scalar_text(value_at(theirs, "power_state", "condition")).lower()
    if value_at(theirs, "power_state", "mode") == "reboot" and condition in ("", "true"):
        config.pop("power_state", None)
    merged: dict[str, Any] = merger.merge(config, theirs)
    return merged


def _config(needs: Needs) -> dict[str, Any]:
    files = linux.module_files(needs) | _kubelet_files(needs)
    if needs.image.os == "ubuntu":
        # Cloud images overwrite GRUB_CMDLINE_LINUX_DEFAULT.
        line = f'GRUB_CMDLINE_LINUX="${{GRUB_CMDLINE_LINUX:-}} {" ".join(needs.kernel_arguments)}"\n'
        files["/etc/default/grub.d/99-gpu-fabric.cfg"] = line
    files[_SCRIPT] = linux.script(needs, files={}, reboot=[f"put {linux.REBOOT_MARKER} </dev/null"])
    return {
        "write_files": [
            {"path": path, "content": text, "permissions": "0755" if path == _SCRIPT else "0644"}
            for path, text in sorted(files.items())
        ],
        "runcmd": [[_SCRIPT]],
        "power_state": {"mode": "reboot", "condition": f"test -e {linux.REBOOT_MARKER}"},
    }


def _kubelet_files(needs: Needs) -> dict[str, str]:
    taints = [str(taint) for taint in needs.taints]
    if not (needs.labels or taints):
        return {}
    if needs.image.distribution in ("k3s", "rke2"):
        lists = {"node-label+": [f"{key}={value}" for key, value in needs.labels.items()], "node-taint+": taints}
        path = f"/etc/rancher/{needs.image.distribution}/config.yaml.d/50-gpu-fabric.yaml"
        return {path: yaml_text.dump({key: items for key, items in lists.items() if items})}
    # KUBELET_EXTRA_ARGS is the user's, and lives in a file that the kubelet's package owns.
    flags = " ".join(["--config=/var/lib/kubelet/config.yaml", *linux.kubelet_flags(needs.labels, taints)])
    unit = f'[Service]\nEnvironment="KUBELET_CONFIG_ARGS={flags}"\n'
    return {"/etc/systemd/system/kubelet.service.d/20-gpu-fabric.conf": unit}
