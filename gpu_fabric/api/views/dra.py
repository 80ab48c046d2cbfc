"""ResourceSlices and ResourceClaims."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

from gpu_fabric.api.views.base import Data, View, at, list_at, metadata_of

_BUS_ID = "resource.kubernetes.io/pciBusID"
_POD_CLAIM_NAME = "resource.kubernetes.io/pod-claim-name"


@dataclass(frozen=True, slots=True, kw_only=True)
class SliceView(View):
    node: str
    pool: str
    devices: Mapping[str, str]  # each device's PCI address by its name; empty where it states none

    @classmethod
    def of(cls, obj: Data) -> Self:
        return cls(
            **metadata_of(obj),
            node=at(obj, "spec", "nodeName") or "",
            pool=at(obj, "spec", "pool", "name") or "",
            devices={
                each["name"]: (at(each, "attributes", _BUS_ID, "string") or "").lower()
                for each in list_at(obj, "spec", "devices")
            },
        )


class DeviceRequest(NamedTuple):
    """One request of a claim. Of a list of alternatives, this is the last and so the least."""

    device_class: str
    devices: int
    takes_all: bool
    has_selectors: bool
    admin_access: bool


class AllocatedDevice(NamedTuple):
    driver: str
    pool: str
    device: str
    admin_access: bool
    request: str = ""  # without the name of the alternative that was chosen


@dataclass(frozen=True, slots=True, kw_only=True)
class ClaimView(View):
    requests: tuple[DeviceRequest, ...]
    matched_attributes: tuple[str, ...]
    allocated: bool
    devices: tuple[AllocatedDevice, ...]
    reserved_for: tuple[str, ...]

    @property
    def name_in_pod(self) -> str | None:
        """Its pod's name for it, if it was made from a template."""
        return self.annotations.get(_POD_CLAIM_NAME)

    @classmethod
    def of(cls, obj: Data) -> Self:
        constraints = list_at(obj, "spec", "devices", "constraints")
        return cls(
            **metadata_of(obj),
            requests=tuple(map(_request, list_at(obj, "spec", "devices", "requests"))),
            matched_attributes=tuple(each["matchAttribute"] for each in constraints if each.get("matchAttribute")),
            allocated=bool(at(obj, "status", "allocation")),
            devices=tuple(map(_allocated, list_at(obj, "status", "allocation", "devices", "results"))),
            reserved_for=tuple(each["name"] for each in list_at(obj, "status", "reservedFor")),
        )


def _allocated(data: Data) -> AllocatedDevice:
    request = data.get("request", "").partition("/")[0]
    return AllocatedDevice(data["driver"], data["pool"], data["device"], bool(data.get("adminAccess")), request)


def _request(data: Data) -> DeviceRequest:
    least: Data = data.get("exactly") or next(reversed(list_at(data, "firstAvailable")), {})
    return DeviceRequest(
        device_class=least.get("deviceClassName", ""),
        devices=least.get("count", 1),
        takes_all=least.get("allocationMode") == "All",
        has_selectors=bool(least.get("selectors")),
        admin_access=bool(least.get("adminAccess")),
    )
