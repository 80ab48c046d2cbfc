"""Why one of our pods cannot start."""

import re
from collections.abc import Iterable

from gpu_fabric.api.views.pods import PodView, WaitingContainer

_FAILING = {
    "CrashLoopBackOff",
    "CreateContainerConfigError",
    "CreateContainerError",
    "ErrImageNeverPull",
    "ImagePullBackOff",
    "InvalidImageName",
    "RunContainerError",
}


def failing_container(pod: PodView) -> WaitingContainer | None:
    """A container that the kubelet has given up on for now."""
    return next((each for each in pod.waiting if each.reason in _FAILING), None)


def why_cannot_start(pods: Iterable[PodView]) -> str | None:
    for pod in pods:
        if pod.waiting and not pod.deleting and (container := failing_container(pod)):
            detail = _without_image(f"{container.message} {container.last_termination[-400:]}", container.image)
            return f"pod {pod.name} is in {container.reason} ({detail}); {advice_for(pod)}"
    return None


def advice_for(pod: PodView) -> str:
    return f"check its image and pull secrets with `kubectl -n {pod.namespace} describe pod {pod.name}`"


def _without_image(message: str, image: str) -> str:
    """An image may be a Pulumi secret, and a status ends up in Pulumi's state. Pull errors repeat it inside URLs."""
    repository = re.split(r"[:@][^/]*$", image)[0]
    parts = [repository] if "/" not in repository else repository.split("/", 1)
    return " ".join(
        "<image>" if repository and any(part in word for part in parts) else word for word in message.split()
    )
