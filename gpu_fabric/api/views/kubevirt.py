"""KubeVirt's own resource, its VMs, and the annotation that lists what we added to that resource."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from gpu_fabric.api.views.base import Data, View, at, conditions_of, list_at, metadata_of
from gpu_fabric.spec import names

ADDED_ANNOTATION = f"{names.GROUP}/added"
_FORMAT_VERSION = 1

FEATURE_GATES = ("spec", "configuration", "developerConfiguration", "featureGates")
PCI_HOST_DEVICES = ("spec", "configuration", "permittedHostDevices", "pciHostDevices")


class HostDevice(NamedTuple):
    """An entry of `permittedHostDevices`."""

    resource_name: str | None
    selector: str
    external: bool

    @classmethod
    def of(cls, entry: Data) -> "HostDevice":
        selector = str(entry.get("pciVendorSelector", "")).lower()
        return cls(entry.get("resourceName"), selector, bool(entry.get("externalResourceProvider")))


class Additions(NamedTuple):
    """What we added to the KubeVirt resource. `created` has the dotted paths of the fields that were absent before."""

    feature_gates: list[Any]
    pci_host_devices: list[Any]
    created: list[Any]

    def to_text(self) -> str:
        lists = {"featureGates": self.feature_gates, "pciHostDevices": self.pci_host_devices, "created": self.created}
        return json.dumps({"version": _FORMAT_VERSION, **lists}, separators=(",", ":"))


@dataclass(frozen=True, slots=True, kw_only=True)
class KubeVirtView(View):
    spec: Data  # what a patch is made against
    disabled_feature_gates: tuple[str, ...]
    pci_host_devices: tuple[HostDevice, ...]
    permitted_resources: frozenset[str | None] | None  # None without permittedHostDevices, which forbids nothing

    @classmethod
    def of(cls, obj: Data) -> Self:
        permitted = at(obj, *PCI_HOST_DEVICES[:-1])
        entries = (entry for each in (permitted or {}).values() for entry in each or ())
        return cls(
            **metadata_of(obj),
            spec=obj.get("spec") or {},
            disabled_feature_gates=tuple(list_at(obj, *FEATURE_GATES[:-1], "disabledFeatureGates")),
            pci_host_devices=tuple(map(HostDevice.of, list_at(obj, *PCI_HOST_DEVICES))),
            permitted_resources=None if permitted is None else frozenset(each.get("resourceName") for each in entries),
        )

    def additions(self) -> Additions | None:
        """What we added. A damaged annotation claims nothing, and one of a later format gives None."""
        try:
            stored = dict(json.loads(self.annotations.get(ADDED_ANNOTATION) or "{}"))
        except (TypeError, ValueError):
            stored = {}
        if isinstance(stored.get("version"), int) and stored["version"] > _FORMAT_VERSION:
            return None
        lists = (stored.get(key) for key in ("featureGates", "pciHostDevices", "created"))
        return Additions(*(each if isinstance(each, list) else [] for each in lists))


@dataclass(frozen=True, slots=True, kw_only=True)
class MachineView(View):
    """A VirtualMachine."""

    switched_off: bool
    device_names: tuple[str, ...]
    printable_status: str
    start_failing: bool
    failed_starts: int
    failure: str | None  # what a condition says has gone wrong

    @classmethod
    def of(cls, obj: Data) -> Self:
        spec = obj.get("spec") or {}
        return cls(
            **metadata_of(obj),
            switched_off=spec.get("running") is False or spec.get("runStrategy") in ("Halted", "Manual"),
            device_names=_device_names(at(spec, "template", "spec")),
            printable_status=at(obj, "status", "printableStatus") or "",
            start_failing=bool(at(obj, "status", "startFailure")),
            failed_starts=at(obj, "status", "startFailure", "consecutiveFailCount") or 0,
            failure=_failure(obj),
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class InstanceView(View):
    """A VirtualMachineInstance."""

    device_names: tuple[str, ...]
    node: str | None
    phase: str
    reason: str
    failure: str | None  # what a condition says has gone wrong

    @classmethod
    def of(cls, obj: Data) -> Self:
        return cls(
            **metadata_of(obj),
            device_names=_device_names(obj.get("spec")),
            node=at(obj, "status", "nodeName"),
            phase=at(obj, "status", "phase") or "",
            reason=at(obj, "status", "reason") or "",
            failure=_failure(obj),
        )


def _device_names(spec: Data | None) -> tuple[str, ...]:
    devices = (each for key in ("gpus", "hostDevices") for each in list_at(spec, "domain", "devices", key))
    return tuple(dict.fromkeys(name for each in devices if (name := each.get("deviceName"))))


def _failure(obj: Data) -> str | None:
    failing = (("Synchronized", "False"), ("Failure", "True"))
    return next((c.message or c.reason for c in conditions_of(obj) if (c.type, c.status) in failing), None)
