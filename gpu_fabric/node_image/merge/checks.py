"""Checks of the labels and taints that a user's own user data adds to ours. Mistakes go to the `Merger`."""

from collections.abc import Iterable
from typing import Any

from gpu_fabric.formats.plain_data import scalar_text
from gpu_fabric.node_image.merge.merger import Merger, is_deletion
from gpu_fabric.node_image.reading.kubelet import taint_texts
from gpu_fabric.problems import KeyPath
from gpu_fabric.spec.boot import taints
from gpu_fabric.spec.boot.facts import Form, Label
from gpu_fabric.spec.needs import Taint


def check_labels(merger: Merger, labels: dict[str, Any], path: KeyPath) -> None:
    """Hands the labels to the judge, which refuses those that would keep a kubelet from registering."""
    for key, value in labels.items():
        merger.notes.at(*path, key, form=Form.KEY).add(Label(key, scalar_text(value)), value)


def check_taints(merger: Merger, texts: Iterable[object], path: KeyPath, like: str = taints.FLAG_FORM) -> list[Taint]:
    """Refuses bad taints, and returns the good ones."""
    good, problems = taints.parse(texts, path, like)
    merger.problems += problems
    return good


def check_taint_objects(merger: Merger, data: Any, *path: str) -> None:
    """Refuses bad taints in a kubelet configuration's `registerWithTaints`."""
    items = [item for item in merger.list_at(data, *path) if not is_deletion(item)]
    check_taints(merger, taint_texts(items), path, "{key: example.com/gpu, effect: NoSchedule}")
