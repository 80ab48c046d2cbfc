"""MIME user data for EKS's Amazon Linux 2023: a NodeConfig for nodeadm, and a script for the kernel."""

import functools
import re
from typing import Any

import tomli_w

from gpu_fabric.formats import mime, toml_text, yaml_text
from gpu_fabric.formats.plain_data import to_data, value_at
from gpu_fabric.node_image.merge.checks import check_labels, check_taint_objects, check_taints
from gpu_fabric.node_image.merge.merger import Merger, respell_kind
from gpu_fabric.node_image.reading import cloud_init, kubelet
from gpu_fabric.node_image.result import Rendered
from gpu_fabric.node_image.systems import linux
from gpu_fabric.spec.needs import Needs

NODE_CONFIG = "application/node.eks.aws"
FLAGS = ("spec", "kubelet", "flags")

_CONTAINERD = ("spec", "containerd", "config")
_KUBELET_CONFIG = ("spec", "kubelet", "config")
_IDENTITY = {"apiVersion": "node.eks.aws/v1alpha1", "kind": "NodeConfig"}
# Ordered after cloud-init, so that scripts in later parts still run.
_REBOOT = "run systemd-run --no-block --property=After=cloud-final.service systemctl reboot"


def render(needs: Needs, user_data: str, merger: Merger) -> Rendered:
    documents, other_parts = [], []
    parts = mime.split(user_data)
    for part in parts:
        if part.type == NODE_CONFIG or (part.type == mime.UNKNOWN and len(parts) == 1):
            documents += yaml_text.load(part.text, "write a NodeConfig, or start a script with #!")
        else:
            other_parts.append(part)
    theirs = _join(documents)
    respell_kind(theirs, [_IDENTITY["kind"]])
    for key in sorted(theirs.keys() - {*_IDENTITY, "metadata", "spec"}):
        merger.refuse((key,), "is not part of a NodeConfig; start a script with #!, a cloud-config with #cloud-config")
    flags = _flags(needs, theirs, merger)
    cloud_init.read_parts(merger.notes, parts, reads_grub=False)
    kubelet.read_flags(merger.notes.at(*FLAGS), " ".join(map(str, merger.list_at(theirs, *FLAGS))))
    kubelet.read_gates(merger.notes.at(*_KUBELET_CONFIG), value_at(theirs, *_KUBELET_CONFIG))
    config = merger.merge(_IDENTITY | {"spec": {"kubelet": {"flags": flags}} if flags else {}}, theirs)
    script = linux.script(needs, files=linux.module_files(needs), reboot=[_REBOOT], packages=needs.image.packages or ())
    text = mime.join([mime.Part(NODE_CONFIG, yaml_text.dump(config)), *other_parts, mime.Part(mime.SCRIPT, script)])
    return Rendered(text, to_data(config))


def _join(documents: list[dict[str, Any]]) -> dict[str, Any]:
    """The user's NodeConfigs as one, joined as nodeadm does it.

    Later values win, kubelet flags add up, and containerd's TOML is merged.
    """
    texts = [text for document in documents if (text := value_at(document, *_CONTAINERD))]
    joined: dict[str, Any] = functools.reduce(_overlay, documents, {})
    section = value_at(joined, *_CONTAINERD[:-1])
    if len(texts) == 1 and isinstance(section, dict):
        section["config"] = texts[0]
    elif texts and isinstance(section, dict):
        tables = (toml_text.load(str(text), "containerd takes TOML, as text", _CONTAINERD) for text in texts)
        section["config"] = tomli_w.dumps(to_data(functools.reduce(_overlay, tables)))
    return joined


def _overlay(earlier: Any, later: Any, path: tuple[str, ...] = ()) -> Any:
    """Changes `earlier`, since a copy for each of many documents would take quadratic time."""
    if isinstance(earlier, dict) and isinstance(later, dict):
        earlier.update({key: _overlay(earlier.get(key), value, (*path, key)) for key, value in later.items()})
        return earlier
    if path == FLAGS and isinstance(earlier, list) and isinstance(later, list):
        earlier.extend(later)
        return earlier
    return earlier if later is None else later


def _flags(needs: Needs, theirs: dict[str, Any], merger: Merger) -> list[str]:
    """The kubelet's flags for labels and taints, ours and theirs together.

    Takes the labels and taints out of `theirs`: of two --register-with-taints, the kubelet keeps only the last.
    """
    labels: dict[str, str] = {}
    texts: set[str] = set()
    given = merger.list_at(theirs, *FLAGS)
    rest = []
    words = iter(given)
    for flag in words:
        name, *value = re.split(r"=|\s+", str(flag).strip(), maxsplit=1)
        if name not in ("--node-labels", "--register-with-taints"):
            rest.append(flag)
            continue
        items = [item for item in _unquoted(value[0] if value else str(next(words, ""))).split(",") if item]
        if name == "--node-labels":
            labels |= {key.strip(): text.strip() for key, _, text in (item.partition("=") for item in items)}
        else:
            texts.update(item.strip() for item in items)
    given[:] = rest
    check_labels(merger, labels, FLAGS)
    ours = {taint.key: taint for taint in needs.taints}
    taints = {*needs.taints, *check_taints(merger, sorted(texts), FLAGS)}
    for taint in sorted(taints):
        if taint.key in ours and taint not in needs.taints:
            merger.conflict(FLAGS, str(ours[taint.key]), str(taint))
    path = (*_KUBELET_CONFIG, "registerWithTaints")
    if needs.taints and (in_config := value_at(theirs, *path)):
        fix = f"would be replaced by the flag that sets {needs.taints[0]}; list yours in --register-with-taints"
        merger.refuse(path, fix, in_config)
    check_taint_objects(merger, theirs, *path)
    return linux.kubelet_flags(merger.merge(needs.labels, labels, FLAGS), sorted(map(str, taints)))


def _unquoted(value: str) -> str:
    return value[1:-1] if len(value) > 1 and value[0] == value[-1] and value[0] in "\"'" else value
