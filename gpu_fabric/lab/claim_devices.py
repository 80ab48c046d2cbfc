"""What a pod's containers get from their claims: the runtime resolves CDI names, and a VM reads metadata files."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gpu_fabric.lab.dra_manager import ClaimError, DraManager

Object = Mapping[str, Any]

_CDI_FOLDER = "run/cdi"
_METADATA = "/var/run/kubernetes.io/dra-device-attributes"


class ClaimDevices(NamedTuple):
    nodes: tuple[str, ...] = ()
    files: Mapping[str, str] = {}
    """The content of each mounted file, by its path in the container."""

    @property
    def addresses(self) -> tuple[str, ...]:
        """The PCI functions that the metadata files name."""
        documents = (json.loads(text) for path, text in self.files.items() if path.startswith(_METADATA))
        devices = (device for each in documents for request in each["requests"] for device in request["devices"])
        return tuple(sorted(device["attributes"]["resource.kubernetes.io/pciBusID"]["string"] for device in devices))


def claim_devices(host_root: Path, manager: DraManager, pod: Object, claims: Sequence[Object]) -> ClaimDevices:
    """For the pod's first container. Raises ClaimError where the runtime could not make it."""
    uid_by_name = {claim["metadata"]["name"]: claim["metadata"]["uid"] for claim in claims}
    named = [*pod["spec"].get("resourceClaims", ()), *pod.get("status", {}).get("resourceClaimStatuses", ())]
    uids = {
        each["name"]: uid_by_name.get(each["resourceClaimName"], "") for each in named if "resourceClaimName" in each
    }
    wanted = {
        name
        for entry in pod["spec"]["containers"][0].get("resources", {}).get("claims", ())
        for devices in manager.devices_of(uids.get(entry["name"], "")).values()
        for device in devices
        if entry.get("request") in (None, *device.request_names)
        for name in device.cdi_device_ids
    }
    try:
        known = {
            f"{spec['kind']}={device['name']}": device["containerEdits"]
            for path in ((host_root / _CDI_FOLDER).glob("*.json") if wanted else ())
            for spec in _read(path)
            for device in spec["devices"]
        }
        edits = [known[name] for name in sorted(wanted)]
        mounts = (mount for each in edits for mount in each.get("mounts", ()))
        files = {each["containerPath"]: (host_root / each["hostPath"].lstrip("/")).read_text() for each in mounts}
    except (KeyError, OSError) as error:
        raise ClaimError(f"unresolvable CDI devices: {error}") from None
    return ClaimDevices(tuple(sorted({node["path"] for each in edits for node in each.get("deviceNodes", ())})), files)


def _read(path: Path) -> list[Object]:
    try:
        return [json.loads(path.read_bytes())]
    except FileNotFoundError:  # another claim's, which has just been unprepared
        return []
