"""The CDI files through which Kata finds a pod's devices before it boots the VM."""

from gpu_fabric.publish.claims import cdi
from gpu_fabric.publish.claims.devices import CONTAINER_NODE
from gpu_fabric.publish.device_plugin.offer import Offer, Usage
from gpu_fabric.publish.kubelet.device_ids import device_id

# An audio function comes with its card's GPU, but its name must resolve, and CDI refuses a device with no edit.
_AUDIO_EDITS = {"env": ["GPU_FABRIC_AUDIO=with-gpu"]}


def cdi_specs(offer: Offer, usage: Usage) -> list[cdi.Spec]:
    """A spec for each resource of a Kata pool. Kata looks up `<resource>=<device ID>`, so that is its kind."""
    if not offer.kata:
        return []
    resources = {*offer.names.served, *(grant.resource for grant in usage.grants)}
    return [cdi.Spec(resource, _devices(offer, resource, usage)) for resource in resources]


def _devices(offer: Offer, resource: str, usage: Usage) -> dict[str, cdi.ContainerEdits]:
    listed = offer.health(resource, usage)
    if resource == offer.names.audio:
        return {device_id(address): _AUDIO_EDITS for address in listed}
    devices = {**offer.kept, **offer.devices}
    return {device_id(a): cdi.device_nodes(_to_attach(devices[a].nodes)) for a in listed if a in devices}


def _to_attach(nodes: tuple[str, ...]) -> list[str]:
    """Kata's Rust runtime takes every node of a CDI device for one to attach, and fails on vfio's own."""
    return [node for node in nodes if node != CONTAINER_NODE]
