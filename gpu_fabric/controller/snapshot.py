"""What one pass reads, and the writes that it asks for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from gpu_fabric.kube.api import Object
from gpu_fabric.kube.kinds import Kind, kind_of


@dataclass(frozen=True)
class Snapshot:
    """The watched objects by name, at one moment. Pods and DaemonSets are ours only."""

    now: float
    pools: Mapping[str, Object] = field(default_factory=dict)
    policies: Mapping[str, Object] = field(default_factory=dict)
    dra_drivers: Mapping[str, Object] = field(default_factory=dict)
    gpu_nodes: Mapping[str, Object] = field(default_factory=dict)
    nodes: Mapping[str, Object] = field(default_factory=dict)
    pods: Mapping[str, Object] = field(default_factory=dict)
    daemon_sets: Mapping[str, Object] = field(default_factory=dict)
    installations: Mapping[str, Object] = field(default_factory=dict)
    kubevirts: Mapping[str, Object] = field(default_factory=dict)
    cluster_policies: Mapping[str, Object] = field(default_factory=dict)
    gpu_clusters: Mapping[str, Object] = field(default_factory=dict)
    nvidia_drivers: Mapping[str, Object] = field(default_factory=dict)
    slices_of: Callable[[str], list[Object]] = lambda node: []
    # Asked of the API server, and only about a node that is being handed over: too many to be worth a watch.
    every_pod_on: Callable[[str], list[Object]] = lambda node: []


@dataclass(frozen=True)
class Write:
    """`body` is the whole object, except that it is a merge patch for `patch` and the DeleteOptions for `delete`."""

    verb: Literal["create", "replace", "status", "patch", "delete"]
    kind: Kind
    name: str
    body: Object
    namespace: str = ""


def write(verb: Literal["create", "replace", "status"], obj: Object) -> Write:
    return Write(verb, kind_of(obj), obj["metadata"].get("name", ""), obj, obj["metadata"].get("namespace", ""))


def patch(obj: Object, changes: Object) -> Write:
    return Write("patch", kind_of(obj), obj["metadata"]["name"], changes, obj["metadata"].get("namespace", ""))


def delete(obj: Object, *, unchanged: bool = False) -> Write:
    """Deletes this very object and no successor; with `unchanged`, only if nobody has written to it since."""
    metadata = obj["metadata"]
    preconditions = {key: metadata[key] for key in ("uid", *(("resourceVersion",) if unchanged else ()))}
    return Write(
        "delete", kind_of(obj), metadata["name"], {"preconditions": preconditions}, metadata.get("namespace", "")
    )


def force_delete(pod: Object) -> Write:
    ordinary = delete(pod)
    return replace(ordinary, body=ordinary.body | {"gracePeriodSeconds": 0})


def is_deleting(obj: Object) -> bool:
    return "deletionTimestamp" in obj["metadata"]


def annotations_of(obj: Object) -> Mapping[str, str]:
    annotations: Mapping[str, str] = obj["metadata"].get("annotations", {})
    return annotations
