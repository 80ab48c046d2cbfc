"""The errors of this package."""

from collections.abc import Callable
from typing import TypeVar

CHECK_THE_API = "Check that the node reaches the API server; if that refuses, `pulumi up --refresh` restores our RBAC"

_Error = TypeVar("_Error", bound=Exception)


class RefusedError(Exception):
    """A request for devices cannot be met. The kubelet shows the text on the pod."""


class PartitionError(RefusedError):
    """A partition cannot be activated or deactivated. The text reads on from "The agent"."""


class InvalidClaimError(RefusedError):
    """A claim can never be prepared as it was allocated."""


class ClusterError(Exception):
    """A request to the API server failed. The text reads on from "The agent"."""


class RecordError(Exception):
    """The grant record cannot be read or written."""


class KubeletError(Exception):
    """The kubelet gave no answer that can be trusted."""


class NodeStatusError(Exception):
    """The Node's status cannot be patched. The text reads on from "The agent"."""


def caught(kind: type[_Error], action: Callable[[], object]) -> _Error | None:
    """The error of an action whose failure does not end the pass."""
    try:
        action()
    except kind as error:
        return error
    return None
