"""The kubelet's labels, taints and feature gates, in flags and in configuration."""

import re
from collections.abc import Iterable
from typing import Any

from gpu_fabric.formats.plain_data import items_at, pairs_at, scalar_text, value_at
from gpu_fabric.node_image.reading.notes import Notes
from gpu_fabric.spec.boot import facts
from gpu_fabric.spec.needs import Taint

# --node-label and --node-taint are k3s's and RKE2's. OpenShift's unit passes the variable to --node-labels.
_FLAG = re.compile(
    r"(?:--|kubelet-arg[= ][\"']?)(node-labels?|node-taint|register-with-taints|feature-gates)[= ][\"']?([^\s\"']*)"
    r"|CUSTOM_KUBELET_LABELS=[\"']?([^\s\"']*)"
)


def read_flags(notes: Notes, text: str) -> None:
    """The kubelet's flags in a command line, a unit or an environment file."""
    for line in text.splitlines():
        for name, value, labels in _FLAG.findall(line) if not line.lstrip().startswith(("#", ";")) else ():
            read_flag(notes, name or "node-labels", (value or labels).rstrip("\\"))


def read_flag(notes: Notes, name: str, value: str) -> None:
    if re.search(r"[$%{`]", value):
        return
    items = [item.strip() for item in value.split(",") if item.strip()]
    if name in ("node-taint", "register-with-taints"):
        notes.add(facts.Taints(tuple(items), replace_ours=True), value)
    for key, _, text in (item.partition("=") for item in items):
        if name in ("node-label", "node-labels"):
            notes.add(facts.Label(key.strip(), text.strip()), f"{key}={text}")
        elif name == "feature-gates":
            notes.add(facts.KubeletGate(key.strip(), text.strip().lower() in ("true", "t", "1")), f"{key}={text}")


def read_gates(notes: Notes, configuration: Any) -> None:
    for name, on in pairs_at(configuration, "featureGates"):
        notes.at("featureGates", name).add(facts.KubeletGate(name, scalar_text(on).lower() != "false"), on)


def read_document(notes: Notes, document: dict[str, Any]) -> None:
    """A configuration of the kubelet's, kubeadm's or nodeadm's."""
    if document.get("kind") == "KubeletConfiguration":
        read_gates(notes, document)
        _read_taints(notes, items_at(document, "registerWithTaints"))
    elif document.get("kind") == "JoinConfiguration":
        _read_taints(notes, items_at(document, "nodeRegistration", "taints"))
        # A mapping up to v1beta3, and a list from v1beta4.
        path = ("nodeRegistration", "kubeletExtraArgs")
        listed = [(value_at(item, "name"), value_at(item, "value")) for item in items_at(document, *path)]
        for name, value in (*pairs_at(document, *path), *listed):
            read_flag(notes, scalar_text(name), scalar_text(value))
    elif document.get("kind") == "NodeConfig":
        read_flags(notes, " ".join(map(scalar_text, items_at(document, "spec", "kubelet", "flags"))))
        read_gates(notes, value_at(document, "spec", "kubelet", "config"))


def read_rancher(notes: Notes, document: dict[str, Any], *, after_ours: bool) -> None:
    """k3s's or RKE2's configuration. A key without a + replaces what earlier files gave it."""
    for key, value in document.items():
        texts = [scalar_text(item) for item in (value if isinstance(value, list) else [value])]
        if key.rstrip("+") == "node-label":
            read_flag(notes, "node-label", ",".join(texts))
        elif key.rstrip("+") == "node-taint":
            kept = tuple(filter(None, ",".join(texts).split(",")))
            notes.add(facts.Taints(kept, replace_ours=after_ours and not key.endswith("+")), ",".join(kept))
        elif key.rstrip("+") == "kubelet-arg":
            read_flags(notes, " ".join(f"--{text.removeprefix('--')}" for text in texts))


def taint_texts(objects: Iterable[Any]) -> tuple[str, ...]:
    fields = ([scalar_text(value_at(item, key)) for key in ("key", "value", "effect")] for item in objects)
    return tuple(str(Taint(*each)) for each in fields)


def _read_taints(notes: Notes, objects: list[Any]) -> None:
    if texts := taint_texts(objects):
        notes.add(facts.Taints(texts, replace_ours=True), ",".join(texts))
