"""The writes that a pass asks for."""

from dataclasses import dataclass, replace
from typing import Literal

from gpu_fabric.api.reasons import Reason
from gpu_fabric.api.views.base import View
from gpu_fabric.kube import events, kinds
from gpu_fabric.kube.api import Object
from gpu_fabric.spec import names

Verb = Literal["create", "replace", "status", "patch", "delete"]


@dataclass(frozen=True)
class Write:
    """One request. `body` is the whole object, the merge patch of a `patch`, or the DeleteOptions of a `delete`."""

    verb: Verb
    kind: kinds.Kind
    name: str
    body: Object
    namespace: str = ""
    uid: str = ""


def write(verb: Verb, target: View, body: Object) -> Write:
    return Write(verb, kinds.kind_of(target.reference()), target.name, body, target.namespace, target.uid)


def patch(target: View, changes: Object) -> Write:
    return write("patch", target, changes)


def delete(target: View, *, unchanged: bool = False) -> Write:
    """A delete of this very object and no successor; with `unchanged`, only if nobody has written to it since."""
    preconditions = {"uid": target.uid} | ({"resourceVersion": target.resource_version} if unchanged else {})
    return write("delete", target, {"preconditions": preconditions})


def force_delete(pod: View) -> Write:
    ordinary = delete(pod)
    return replace(ordinary, body=ordinary.body | {"gracePeriodSeconds": 0})


def orphan(owner: View) -> Write:
    """A delete that leaves the owner's pods running. It also changes a deletion that is under way."""
    ordinary = delete(owner)
    return replace(ordinary, body=ordinary.body | {"propagationPolicy": "Orphan"})


def event(about: View, reason: Reason, message: str, now: float) -> Write:
    body = events.event(about.reference(), reason, message, names.CONTROLLER, now=now)
    return Write("create", kinds.EVENT, "", body)
