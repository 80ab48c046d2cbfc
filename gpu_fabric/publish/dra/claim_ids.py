"""The names under which the grant record, the kubelet and the container runtime know a claim."""

from typing import NamedTuple, Self

from gpu_fabric.publish.claims.record import Owner
from gpu_fabric.spec import own_dra

CDI_KIND = f"{own_dra.DRIVER}/claim"


class ClaimId(NamedTuple):
    namespace: str
    name: str
    uid: str

    @classmethod
    def of(cls, owner: Owner) -> Self:
        return cls(*owner.id.split("/"))

    @property
    def owner(self) -> Owner:
        return Owner(own_dra.DRIVER, "/".join(self), "claim")

    def __str__(self) -> str:
        return f"claim {self.namespace}/{self.name}"


def cdi_name(uid: str, address: str) -> str:
    """The name of one of a claim's functions within `CDI_KIND`."""
    return f"{uid}_{own_dra.device_name(address)}"


def read_cdi_name(qualified: str) -> tuple[str, str] | None:
    """The claim's UID and the PCI address in a whole CDI name, if that is one of ours."""
    kind, _, name = qualified.partition("=")
    uid, _, device = name.rpartition("_")
    address = own_dra.address_of(device)
    return (uid, address) if kind == CDI_KIND and address else None
