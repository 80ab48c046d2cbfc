"""A user's taints. One that the kubelet or the API server refuses keeps the node from registering."""

import re
from collections.abc import Iterable

from gpu_fabric.problems import KeyPath, Problem
from gpu_fabric.spec.base.values import LABEL_KEY_PATTERN
from gpu_fabric.spec.needs import Taint

FLAG_FORM = "example.com/gpu=true:NoSchedule"

_EFFECTS = "NoSchedule, PreferNoSchedule or NoExecute"
_TAINT = re.compile(
    rf"(?=(?:[^/]{{1,253}}/)?[^/]*$)(?P<key>{LABEL_KEY_PATTERN})"
    r"(=(?P<value>[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?)?)?:(?P<effect>NoSchedule|PreferNoSchedule|NoExecute)",
    re.ASCII,
)


def parse(texts: Iterable[object], path: KeyPath, like: str = FLAG_FORM) -> tuple[list[Taint], list[Problem]]:
    """The good ones of `key=value:Effect`, sorted, and what is wrong with the rest. `like` is the example to give."""
    found: dict[tuple[str, str], Taint] = {}
    problems = []
    for text in texts:
        if not (isinstance(text, str) and (match := _TAINT.fullmatch(text))):
            problems.append(Problem(path, f"is not a taint; write it like {like}, with the effect {_EFFECTS}", text))
        elif earlier := found.get((match["key"], match["effect"])):
            problems.append(Problem(path, f"has the same key and effect as {earlier}; keep one of them", text))
        else:
            found[match["key"], match["effect"]] = Taint(match["key"], match["value"] or "", match["effect"])
    return sorted(found.values()), problems
