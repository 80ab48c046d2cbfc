"""The `spec.configuration` of the KubeVirt resource."""

from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import Api, Object

NAME = NAMESPACE = "kubevirt"

_BETA_GATES = ("GPUsWithDRA", "HostDevicesWithDRA")


def read(api: Api) -> Object:
    live = api.get(kinds.KUBEVIRT, NAME, NAMESPACE) or {"spec": {}}
    return dict(live["spec"].get("configuration", {}))


def has_gate(configuration: Object, gate: str) -> bool:
    settings = configuration.get("developerConfiguration", {})
    on_by_default = gate in _BETA_GATES and gate not in settings.get("disabledFeatureGates", ())
    return on_by_default or gate in settings.get("featureGates", ())


def permitted_devices(configuration: Object) -> dict[str, str] | None:
    """PCI selectors by resource name. None permits every device, and an empty mapping none."""
    if (lists := configuration.get("permittedHostDevices")) is None:
        return None
    entries = [entry for key in ("pciHostDevices", "mediatedDevices", "usb") for entry in lists.get(key, ())]
    return {entry["resourceName"]: entry.get("pciVendorSelector", "") for entry in entries}
