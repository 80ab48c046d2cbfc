"""A pod that may ask for GPUs, and the events about it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

from gpu_fabric.api.views.base import Data, Labels, View, at, condition_of, list_at, metadata_of
from gpu_fabric.api.views.pods import WaitingContainer, required_node_terms, waiting_containers


class Container(NamedTuple):
    limits: Mapping[str, str]
    always_restarted: bool  # which makes an init container a sidecar


class Toleration(NamedTuple):
    key: str
    operator: str
    value: str
    effect: str


class Requirement(NamedTuple):
    key: str
    operator: str
    values: tuple[str, ...]


class NodeSelectorTerm(NamedTuple):
    expressions: tuple[Requirement, ...]
    fields: tuple[Requirement, ...]


class PodClaim(NamedTuple):
    """A claim that a pod needs."""

    declared: str  # the kind and name that the pod's spec gives
    name: str | None  # the ResourceClaim's, once there is one


@dataclass(frozen=True, slots=True, kw_only=True)
class TenantPodView(View):
    node: str | None
    containers: tuple[Container, ...]
    init_containers: tuple[Container, ...]
    claims: tuple[PodClaim, ...]
    node_selector: Labels
    node_affinity: tuple[NodeSelectorTerm, ...] | None
    tolerations: tuple[Toleration, ...]
    scheduling_gates: tuple[str, ...]
    phase: str
    reason: str
    message: str
    scheduler_message: str
    waiting: tuple[WaitingContainer, ...]

    @classmethod
    def of(cls, obj: Data) -> Self:
        spec, terms = obj["spec"], required_node_terms(obj["spec"])
        return cls(
            **metadata_of(obj),
            node=spec.get("nodeName"),
            containers=tuple(map(_container, list_at(spec, "containers"))),
            init_containers=tuple(map(_container, list_at(spec, "initContainers"))),
            claims=_claims(obj),
            node_selector=spec.get("nodeSelector") or {},
            node_affinity=None if terms is None else tuple(map(_term, terms)),
            tolerations=tuple(
                Toleration(*(each.get(key) or "" for key in Toleration._fields))
                for each in list_at(spec, "tolerations")
            ),
            scheduling_gates=tuple(each["name"] for each in list_at(spec, "schedulingGates")),
            phase=at(obj, "status", "phase") or "",
            reason=at(obj, "status", "reason") or "",
            message=at(obj, "status", "message") or "",
            scheduler_message=condition_of(obj, "PodScheduled").message,
            waiting=waiting_containers(obj),
        )


class EventView(NamedTuple):
    about_uid: str
    reason: str
    message: str
    time: str

    @classmethod
    def of(cls, obj: Data) -> "EventView":
        time = obj.get("lastTimestamp") or obj.get("eventTime") or ""
        return cls(at(obj, "involvedObject", "uid") or "", obj.get("reason", ""), obj.get("message", ""), time)


def _container(data: Data) -> Container:
    return Container(at(data, "resources", "limits") or {}, data.get("restartPolicy") == "Always")


def _term(data: Data) -> NodeSelectorTerm:
    def requirements(key: str) -> tuple[Requirement, ...]:
        return tuple(Requirement(r["key"], r["operator"], tuple(list_at(r, "values"))) for r in list_at(data, key))

    return NodeSelectorTerm(requirements("matchExpressions"), requirements("matchFields"))


def _claims(pod: Data) -> tuple[PodClaim, ...]:
    made = {each["name"]: each.get("resourceClaimName") for each in list_at(pod, "status", "resourceClaimStatuses")}
    claims = []
    for each in list_at(pod, "spec", "resourceClaims"):
        if own := each.get("resourceClaimName"):
            claims.append(PodClaim(f"ResourceClaim {own}", own))
        elif made.get(each["name"], "pending"):  # an entry with no name means that none is needed
            claims.append(
                PodClaim(f"ResourceClaimTemplate {each['resourceClaimTemplateName']}", made.get(each["name"]))
            )
    return tuple(claims)
