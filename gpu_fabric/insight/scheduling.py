"""The few rules of the scheduler that tell our causes from others."""

import contextlib
from collections import Counter
from collections.abc import Iterable

from gpu_fabric.insight.fields import listed
from gpu_fabric.kube.api import Object

# Kubernetes writes 1000 devices as 1k.
_FACTORS = {"k": 10**3, "M": 10**6, "Ki": 2**10, "Mi": 2**20}


def count(quantity: str) -> int:
    digits = quantity.rstrip("kKMi")
    with contextlib.suppress(ValueError, KeyError):
        return int(digits) * (_FACTORS[quantity[len(digits) :]] if digits != quantity else 1)
    return 0


def extended_requests(pod: Object) -> Counter[str]:
    """Init containers run one after another, each beside the sidecars that came before it."""
    lasting, peak = Counter[str](), Counter[str]()
    for container in listed(pod, "spec", "initContainers"):
        if container.get("restartPolicy") == "Always":
            lasting += _limits(container)
        else:
            peak |= lasting + _limits(container)
    return sum(map(_limits, pod["spec"]["containers"]), lasting) | peak


def _limits(container: Object) -> Counter[str]:
    limits = container.get("resources", {}).get("limits", {})
    return Counter({name: count(quantity) for name, quantity in limits.items() if "/" in name})


def untolerated(node: Object, pod: Object) -> list[Object]:
    tolerations = listed(pod, "spec", "tolerations")
    repelling = (taint for taint in listed(node, "spec", "taints") if taint["effect"] != "PreferNoSchedule")
    return [taint for taint in repelling if not any(_tolerates(each, taint) for each in tolerations)]


def _tolerates(toleration: Object, taint: Object) -> bool:
    return (
        toleration.get("key") in (None, "", taint["key"])
        and toleration.get("effect") in (None, "", taint["effect"])
        and (toleration.get("operator") == "Exists" or toleration.get("value", "") == taint.get("value", ""))
    )


def affinity_allows(node: Object, pod: Object) -> bool:
    affinity = pod["spec"].get("affinity", {}).get("nodeAffinity", {})
    required = affinity.get("requiredDuringSchedulingIgnoredDuringExecution")
    labels, fields = node["metadata"].get("labels", {}), {"metadata.name": node["metadata"]["name"]}
    return required is None or any(
        (term.get("matchExpressions") or term.get("matchFields"))
        and _all_match(listed(term, "matchExpressions"), labels)
        and _all_match(listed(term, "matchFields"), fields)
        for term in listed(required, "nodeSelectorTerms")
    )


def _all_match(requirements: Iterable[Object], labels: dict[str, str]) -> bool:
    return all(_matches(each["operator"], labels.get(each["key"]), listed(each, "values")) for each in requirements)


def _matches(operator: str, value: str | None, values: list[str]) -> bool:
    if operator in ("In", "NotIn"):
        return (value in values) == (operator == "In")
    if operator in ("Exists", "DoesNotExist"):
        return (value is not None) == (operator == "Exists")
    with contextlib.suppress(ValueError):
        difference = int(value or "") - int(values[0])
        return difference > 0 if operator == "Gt" else difference < 0
    return False
