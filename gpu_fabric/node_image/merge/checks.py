"""Checks of the kernel arguments, labels and taints in a user's own user data. Mistakes go to the `Merger`."""

import re
from collections.abc import Iterable
from typing import Any

from gpu_fabric.formats.plain_data import scalar_text, value_at
from gpu_fabric.node_image.merge import taints
from gpu_fabric.node_image.merge.merger import Merger, is_deletion
from gpu_fabric.problems import KeyPath
from gpu_fabric.spec.base.values import LABEL_KEY_PATTERN, LABEL_VALUE_PATTERN
from gpu_fabric.spec.needs import Needs, Taint
from gpu_fabric.spec.rules.node_image import label_problem


def check_kernel_arguments(merger: Merger, needs: Needs, arguments: Iterable[object], path: KeyPath) -> None:
    for argument in " ".join(map(scalar_text, arguments)).split():
        if ours := needs.clash(argument):
            merger.refuse(path, f"conflicts: the pool needs {ours}; remove it, or change the pool", argument)


def check_labels(merger: Merger, labels: dict[str, Any], path: KeyPath) -> None:
    """Refuses labels that would keep a kubelet from registering."""
    for key, value in labels.items():
        if len(key) > 317 or not re.fullmatch(LABEL_KEY_PATTERN, key):
            merger.refuse((*path, key), "is not a label key; write it like example.com/team")
        elif reason := label_problem(key):
            merger.refuse((*path, key), reason, value)
        elif not re.fullmatch(LABEL_VALUE_PATTERN, scalar_text(value)):
            fix = "is not a label value; use at most 63 letters, digits and inner dots, hyphens or underscores"
            merger.refuse((*path, key), fix, value)


def check_taints(merger: Merger, texts: Iterable[object], path: KeyPath, like: str = taints.FLAG_FORM) -> list[Taint]:
    """Refuses bad taints, and returns the good ones."""
    good, problems = taints.parse(texts, path, like)
    merger.problems += problems
    return good


def check_taint_objects(merger: Merger, data: Any, *path: str) -> None:
    """Refuses bad taints in a kubelet configuration's `registerWithTaints`."""
    items = [item for item in merger.list_at(data, *path) if not is_deletion(item)]
    fields = ([scalar_text(value_at(item, key)) for key in ("key", "value", "effect")] for item in items)
    check_taints(merger, (str(Taint(*each)) for each in fields), path, "{key: example.com/gpu, effect: NoSchedule}")
