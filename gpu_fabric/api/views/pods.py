"""Our own pods and DaemonSets."""

from dataclasses import dataclass
from typing import NamedTuple, Self

from gpu_fabric.api.views.base import Data, View, at, condition_of, list_at, metadata_of
from gpu_fabric.spec import names

# The variables that carry a pool's settings: the first into the driver's pod, the rest into the DRA driver's.
# Pods of every release have them, so a name or the spelling of a value cannot change without draining nodes.
# Unlike the revision they outlast an edit of our scripts and templates. Unlike the image, no webhook rewrites them.
_SETTINGS = (
    "DRIVER_CONFIG_DIGEST",
    "FEATURE_GATES",
    "IMAGE_NAME",
    "KUBELET_PLUGINS_DIRECTORY_PATH",
    "NVIDIA_DRIVER_ROOT",
)

Settings = tuple[tuple[str, str], ...]


class WaitingContainer(NamedTuple):
    name: str
    image: str
    reason: str
    message: str
    last_termination: str  # the message that its last run ended with


@dataclass(frozen=True, slots=True, kw_only=True)
class PodView(View):
    """A pod of the agent, the controller, a driver or a publisher."""

    node: str
    component: str
    daemon_set: str
    owners: tuple[str, ...]  # by UID
    revision: str
    settings: Settings
    ready: bool
    waiting: tuple[WaitingContainer, ...]
    manages_kubevirt: bool  # a controller that was told to

    @classmethod
    def of(cls, obj: Data) -> Self:
        metadata, spec = metadata_of(obj), obj["spec"]
        words = (word for each in list_at(spec, "containers") for k in ("command", "args") for word in list_at(each, k))
        return cls(
            **metadata,
            node=_node_of(spec),
            component=metadata["labels"].get(names.COMPONENT_LABEL, ""),
            daemon_set=metadata["labels"].get("app.kubernetes.io/name", ""),
            owners=tuple(each["uid"] for each in list_at(obj, "metadata", "ownerReferences")),
            revision=metadata["annotations"].get(names.REVISION_ANNOTATION, ""),
            settings=_settings(spec),
            ready=not metadata["deleting"] and condition_of(obj, "Ready").status == "True",
            waiting=waiting_containers(obj),
            manages_kubevirt="--manage-kubevirt" in words,
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class DaemonSetView(View):
    """One of our DaemonSets. `revision` and `settings` are those of its pod template."""

    revision: str
    settings: Settings

    @classmethod
    def of(cls, obj: Data) -> Self:
        template = obj["spec"]["template"]
        revision = at(template, "metadata", "annotations", names.REVISION_ANNOTATION) or ""
        return cls(**metadata_of(obj), revision=revision, settings=_settings(template["spec"]))


def waiting_containers(pod: Data) -> tuple[WaitingContainer, ...]:
    return tuple(
        WaitingContainer(
            name=each.get("name", ""),
            image=each.get("image", ""),
            reason=waiting.get("reason", ""),
            message=waiting.get("message", ""),
            last_termination=at(each, "lastState", "terminated", "message") or "",
        )
        for key in ("initContainerStatuses", "containerStatuses")
        for each in list_at(pod, "status", key)
        if (waiting := at(each, "state", "waiting")) is not None
    )


def environment_of(pod_spec: Data) -> list[tuple[str, str]]:
    entries = (entry for each in list_at(pod_spec, "containers") for entry in list_at(each, "env"))
    return [(entry["name"], entry.get("value", "")) for entry in entries]


def required_node_terms(pod_spec: Data) -> list[Data] | None:
    """The terms of a pod's required node affinity, or None if it has none."""
    required = at(pod_spec, "affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution")
    return None if required is None else list_at(required, "nodeSelectorTerms")


def _settings(pod_spec: Data) -> Settings:
    return tuple(sorted(entry for entry in environment_of(pod_spec) if entry[0] in _SETTINGS))


def _node_of(pod_spec: Data) -> str:
    """A DaemonSet's pod names its node in its affinity before the scheduler has bound it."""
    if name := pod_spec.get("nodeName"):
        return str(name)
    matches = (match for term in required_node_terms(pod_spec) or () for match in list_at(term, "matchFields"))
    return next((str(value) for match in matches for value in list_at(match, "values")), "")
