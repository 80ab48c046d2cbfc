"""A prepared claim's files: one for the container runtime, and for each request one that tells KubeVirt its address."""

import json
import shutil
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

from gpu_fabric.api.views.dra import AllocatedDevice, ClaimView
from gpu_fabric.publish.claims import cdi
from gpu_fabric.publish.dra.claim_ids import CDI_KIND, cdi_name
from gpu_fabric.publish.kubelet.sockets import KubeletPaths
from gpu_fabric.spec import own_dra
from gpu_fabric.store import replace_file

_CDI_PREFIX = "gpu-fabric-claim-"
_IN_CONTAINER = "/var/run/kubernetes.io/dra-device-attributes"


class ClaimFiles:
    """The files of a node's claims. Every change may raise OSError."""

    def __init__(self, paths: KubeletPaths) -> None:
        self._paths = paths
        self._folder, self._cdi_folder = paths.of_driver(own_dra.DRIVER), paths.host_root / cdi.FOLDER

    def exist(self) -> bool:
        """Whether the driver has served here, and has not been withdrawn since."""
        return self._folder.exists()

    def make_folders(self) -> None:
        for folder in (self._folder, self._cdi_folder):
            folder.mkdir(parents=True, exist_ok=True)

    def write(
        self, claim: ClaimView, devices: Mapping[str, AllocatedDevice], nodes: Mapping[str, Sequence[str]]
    ) -> None:
        """`devices` and their `nodes` are by PCI address."""
        folder = self._folder / claim.uid
        folder.mkdir(parents=True, exist_ok=True)
        mounts = {}
        for request in {device.request for device in devices.values()}:
            own = {address: device for address, device in devices.items() if device.request == request}
            # Written in place, since a container may have it mounted. After a power cut the claim is prepared again.
            path, content = folder / f"{request}.json", _metadata(claim, request, own)
            if not path.is_file() or path.read_bytes() != content:
                path.write_bytes(content)
            path.chmod(0o644)
            mounts[request] = {_path_in_container(claim, request): self._paths.on_host(path)}
        edits = {
            cdi_name(claim.uid, address): cdi.device_nodes(nodes[address]) | cdi.file_mounts(mounts[device.request])
            for address, device in devices.items()
        }
        replace_file(self._cdi_file(claim.uid), cdi.encode(cdi.Spec(CDI_KIND, edits)))

    def keep_only(self, granted: Callable[[], Collection[str]]) -> None:
        """`granted` gives UIDs. It is asked last, since a claim has its grant before its files."""
        found = {path.name for path in self._folder.glob("*")}
        found |= {path.stem.removeprefix(_CDI_PREFIX) for path in self._cdi_folder.glob(f"{_CDI_PREFIX}*.json")}
        for uid in found.difference(granted()):
            self._cdi_file(uid).unlink(missing_ok=True)
            shutil.rmtree(self._folder / uid, ignore_errors=True)

    def remove_all(self) -> None:
        self.keep_only(set)
        if self.exist():
            shutil.rmtree(self._folder)

    def _cdi_file(self, uid: str) -> Path:
        return self._cdi_folder / f"{_CDI_PREFIX}{uid}.json"


def _path_in_container(claim: ClaimView, request: str) -> str:
    named = f"resourceclaimtemplates/{claim.name_in_pod}" if claim.name_in_pod else f"resourceclaims/{claim.name}"
    return f"{_IN_CONTAINER}/{named}/{request}/{own_dra.DRIVER}-metadata.json"


def _metadata(claim: ClaimView, request: str, devices: Mapping[str, AllocatedDevice]) -> bytes:
    listed = [
        {
            "driver": device.driver,
            "pool": device.pool,
            "name": device.device,
            "attributes": {own_dra.PCI_BUS_ID: {"string": address}},
        }
        for address, device in devices.items()
    ]
    document = {
        "apiVersion": "metadata.resource.k8s.io/v1alpha1",  # the only one that KubeVirt 1.9 knows
        "kind": "DeviceMetadata",
        "metadata": {"name": claim.name, "namespace": claim.namespace, "uid": claim.uid},
        **({"podClaimName": claim.name_in_pod} if claim.name_in_pod else {}),
        "requests": [{"name": request, "devices": listed}],
    }
    return f"{json.dumps(document)}\n".encode()
