"""What a VM has besides its GPUs and its root disk."""

from collections.abc import Iterator
from typing import Annotated, Literal

from gpu_fabric.problems import Problem
from gpu_fabric.spec.base.marks import OUTPUT, PLAIN, UNREAD_TEXT_OUTPUT, MaybeOutput, OnChange
from gpu_fabric.spec.base.model import Model
from gpu_fabric.spec.base.values import DNS_NAME_PATTERN, ObjectName, Text

Bytes = Annotated[
    str,
    Text(
        "[1-9][0-9]{0,6}[MGTmgt][iI]",
        16,
        "is not a size; write a whole number of Mi, Gi or Ti, such as 64Gi",
        lambda text: text[:-2] + text[-2:].capitalize(),
    ),
]
SshKey = Annotated[
    str,
    Text(
        r"(ssh|ecdsa|sk)-[-a-z0-9@.]+ +[A-Za-z0-9+/]+=*( [^\r\n]*)?",
        16_384,
        "is not one public SSH key; give the line of a file such as ~/.ssh/id_ed25519.pub",
    ),
]
_Name = Annotated[
    str, Text("[a-z0-9]([-a-z0-9]*[a-z0-9])?", 20, "is not a short name; use lower-case letters, digits and hyphens")
]
_NetworkName = Annotated[
    str,
    Text(
        f"([a-z0-9]([-a-z0-9]*[a-z0-9])?/)?{DNS_NAME_PATTERN}",
        317,
        "is not a network's name; write it like storage, or like networks/storage from another namespace",
    ),
]


class Network(Model):
    """A secondary network, which Multus attaches."""

    name: Annotated[_Name, OnChange.NONE, PLAIN]
    """The interface's name in the VM's spec."""
    network_name: Annotated[_NetworkName, OnChange.NONE, UNREAD_TEXT_OUTPUT]
    """The NetworkAttachmentDefinition, as NAME or NAMESPACE/NAME."""
    binding: Annotated[Literal["bridge", "sriov"], OnChange.NONE, OUTPUT] = "bridge"
    """How the guest is connected."""


class Disk(Model):
    """A further disk: a new and empty one, or an existing volume claim."""

    name: Annotated[_Name, OnChange.NONE, PLAIN]
    """The disk's name. The guest sees it as /dev/disk/by-id/virtio-NAME."""
    size: Annotated[Bytes | None, OnChange.NONE, MaybeOutput("1Gi")] = None
    """Make an empty disk of this size, with KubeVirt's data importer. It is deleted with the VM."""
    storage_class: Annotated[ObjectName | None, OnChange.NONE, OUTPUT] = None
    """The StorageClass of a new disk. The default is the cluster's."""
    claim_name: Annotated[ObjectName | None, OnChange.NONE, UNREAD_TEXT_OUTPUT] = None
    """An existing PersistentVolumeClaim in the VM's namespace. It outlives the VM."""

    def problems(self) -> Iterator[Problem]:
        if (self.size is None) == (self.claim_name is None):
            yield Problem((), "give either size, for a new disk, or claimName, for an existing one")
        elif self.claim_name and self.storage_class:
            yield Problem(("storageClass",), "has no effect on an existing claim; remove it", self.storage_class)
