"""The errors of this package."""


class RefusedError(Exception):
    """A request for devices cannot be met. The kubelet shows the text on the pod."""


class PartitionError(RefusedError):
    """A partition cannot be activated or deactivated. The text reads on from "The agent"."""


class RecordError(Exception):
    """The grant record cannot be read or written."""


class KubeletError(Exception):
    """The kubelet gave no answer that can be trusted."""


class NodeStatusError(Exception):
    """The Node's status cannot be patched. The text reads on from "The agent"."""
