"""The few rules of the scheduler that tell our causes from others."""

import contextlib
from collections import Counter
from collections.abc import Iterable

from gpu_fabric.api.views.base import Labels, selects
from gpu_fabric.api.views.node import NodeView, Taint
from gpu_fabric.api.views.tenant_pod import Container, Requirement, TenantPodView, Toleration

CORDON_TAINT = "node.kubernetes.io/unschedulable"
# Kubernetes writes 1000 devices as 1k.
_FACTORS = {"k": 10**3, "M": 10**6, "Ki": 2**10, "Mi": 2**20}


def count(quantity: str) -> int:
    digits = quantity.rstrip("kKMi")
    with contextlib.suppress(ValueError, KeyError):
        return int(digits) * (_FACTORS[quantity[len(digits) :]] if digits != quantity else 1)
    return 0


def extended_requests(pod: TenantPodView) -> Counter[str]:
    """The extended resources that a pod needs. Init containers run in turn, each beside the sidecars before it."""
    lasting, peak = Counter[str](), Counter[str]()
    for container in pod.init_containers:
        if container.always_restarted:
            lasting += _limits(container)
        else:
            peak |= lasting + _limits(container)
    return sum(map(_limits, pod.containers), lasting) | peak


def _limits(container: Container) -> Counter[str]:
    return Counter({name: count(quantity) for name, quantity in container.limits.items() if "/" in name})


def allocatable(node: NodeView, resource: str) -> int:
    return count(node.allocatable.get(resource, "0"))


def untolerated(node: NodeView, pod: TenantPodView) -> list[Taint]:
    # The scheduler heeds a cordon before Kubernetes has turned it into a taint.
    taints = (*node.taints, *([Taint(CORDON_TAINT, "NoSchedule")] if node.unschedulable else ()))
    repelling = (taint for taint in taints if taint.effect != "PreferNoSchedule")
    return [taint for taint in repelling if not any(_tolerates(each, taint) for each in pod.tolerations)]


def _tolerates(toleration: Toleration, taint: Taint) -> bool:
    return (
        toleration.key in ("", taint.key)
        and toleration.effect in ("", taint.effect)
        and (toleration.operator == "Exists" or toleration.value == taint.value)
    )


def may_use(node: NodeView, pod: TenantPodView) -> bool:
    return selects(pod.node_selector, node.labels) and affinity_allows(node, pod)


def affinity_allows(node: NodeView, pod: TenantPodView) -> bool:
    return pod.node_affinity is None or any(
        (term.expressions or term.fields)
        and _all_match(term.expressions, node.labels)
        and _all_match(term.fields, {"metadata.name": node.name})
        for term in pod.node_affinity
    )


def _all_match(requirements: Iterable[Requirement], labels: Labels) -> bool:
    return all(_matches(each.operator, labels.get(each.key), each.values) for each in requirements)


def _matches(operator: str, value: str | None, values: tuple[str, ...]) -> bool:
    if operator in ("In", "NotIn"):
        return (value in values) == (operator == "In")
    if operator in ("Exists", "DoesNotExist"):
        return (value is not None) == (operator == "Exists")
    with contextlib.suppress(ValueError):
        difference = int(value or "") - int(values[0])
        return difference > 0 if operator == "Gt" else difference < 0
    return False
