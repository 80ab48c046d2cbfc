"""Each node's GPUs, from the best source that there is."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from gpu_fabric import hardware
from gpu_fabric.api.views.base import Labels
from gpu_fabric.api.views.gpu_node import GpuNodeView
from gpu_fabric.api.views.node import NodeView
from gpu_fabric.formats.encoding import decode_text

_NVIDIA = "10de"
# Node Feature Discovery joins those of class, vendor and device that it is set to use.
_PCI_LABEL = re.compile(rf"feature\.node\.kubernetes\.io/pci-(?:([0-9a-f]{{4}})_)?{_NVIDIA}(?:_([0-9a-f]{{4}}))?[._]")
_BRIDGE_CLASS, _DISPLAY_CLASSES = "0680", ("0300", "0302")
_PCI_ID = re.compile("[0-9a-f]{4}:[0-9a-f]{4}")


class Hardware(NamedTuple):
    """What tells one kind of node from another. Whatever its source does not say is empty or None."""

    ids: tuple[str, ...] = ()
    product: str = ""
    gpus: int | None = None
    has_switches: bool | None = None

    @property
    def model(self) -> str:
        return " and ".join(dict.fromkeys(hardware.model_name(each) or each for each in self.ids)) or self.product


class Machine(NamedTuple):
    name: str
    hardware: Hardware
    source: str
    labels: Labels
    pool: Mapping[str, Any] | None = None  # as the node has it now


def of_cluster(nodes: Mapping[str, NodeView], gpu_nodes: Mapping[str, GpuNodeView]) -> list[Machine]:
    """The nodes that have NVIDIA GPUs, by their agent's report or else by their labels."""
    found = []
    for name, node in sorted(nodes.items()):
        gpu_node = gpu_nodes.get(name)
        devices = [(each.kind, each.id) for each in gpu_node.report.devices] if gpu_node else []
        if known := _of_devices(devices):
            found.append(Machine(name, known, "their agents", node.labels, gpu_node.pool if gpu_node else None))
        elif known := _of_labels(node.labels):
            found.append(Machine(name, known, "feature-discovery labels", node.labels))
    return found


def of_inventory(name: str, content: bytes) -> Machine | None:
    """The node that `gpu-fabric inventory --json` printed this on. None without GPUs. Raises ValueError."""
    try:
        document = json.loads(decode_text(content))
        functions = [each for card in document["cards"] for each in card["functions"]]
        devices = [(each["kind"].lower(), each["id"].lower()) for each in functions]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise ValueError("it is not what `gpu-fabric inventory --json` prints") from None
    known = _of_devices(devices)
    return known and Machine(name, known, "their inventories", {})


def _of_devices(devices: Iterable[tuple[str, str]]) -> Hardware | None:
    """`devices` are pairs of kind and PCI ID."""
    valid = [(kind, pci_id) for kind, pci_id in devices if _PCI_ID.fullmatch(pci_id)]
    gpus = [pci_id for kind, pci_id in valid if kind == "gpu" and pci_id.startswith(_NVIDIA)]
    switches = any(kind == "nvswitch" for kind, _ in valid)
    return Hardware(tuple(sorted(set(gpus))), "", len(gpus), switches) if gpus else None


def _of_labels(labels: Labels) -> Hardware | None:
    matches = (_PCI_LABEL.match(key) for key, value in labels.items() if value == "true")
    seen = [(each[1], each[2] and f"{_NVIDIA}:{each[2]}") for each in matches if each]
    displays = [pci_id for pci_class, pci_id in seen if pci_class in (None, *_DISPLAY_CLASSES)]
    product, count = labels.get("nvidia.com/gpu.product", ""), labels.get("nvidia.com/gpu.count", "")
    if not (displays or product or labels.get("nvidia.com/gpu.present") == "true"):
        return None
    ids = {each for each in displays if each and each not in (*hardware.SWITCH_IDS, *hardware.AUXILIARY_IDS)}
    # Bridges are not among the classes that it labels by default, so their absence proves nothing.
    switches = any(pci_class == _BRIDGE_CLASS or pci_id in hardware.SWITCH_IDS for pci_class, pci_id in seen)
    product = product.removeprefix("NVIDIA-").replace("-", " ")
    return Hardware(tuple(sorted(ids)), product, int(count) if count.isdecimal() else None, switches or None)
