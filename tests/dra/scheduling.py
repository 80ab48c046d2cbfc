"""Boards that exist only for the scheduler: Nodes with no kubelet, and the slices that our driver would give them."""

from gpu_fabric.kube import kinds
from gpu_fabric.lab.hardware.machines import MACHINES
from gpu_fabric.lab.kubevirt.launcher import launcher_pod
from gpu_fabric.lab.processes import wait_for
from gpu_fabric.manifests.guest.pool import pool_output
from gpu_fabric.manifests.guest.vm import virtual_machine_objects
from gpu_fabric.manifests.publishers.own_dra import own_dra_objects
from gpu_fabric.pci import Kind
from gpu_fabric.publish.claims.devices import Device
from gpu_fabric.publish.dra.offer import Offer
from gpu_fabric.spec import own_dra
from gpu_fabric.spec.guest.vm import VirtualMachineSpec
from tests.spec.declarations import OWN_DRA, SHARED, pool

POOL = pool(**OWN_DRA, **SHARED)
GPUS = [gpu.address for gpu in MACHINES["hgx-h100"].gpus]
_BY_MODULE = [(1, 2, 3, 4, 5, 6, 7, 8), (1, 2, 3, 4), (5, 6, 7, 8), (1, 3), (2, 4), (5, 7), (6, 8), *zip(range(1, 9))]
TABLE = {number: frozenset(GPUS[module - 1] for module in modules) for number, modules in enumerate(_BY_MODULE)}
ROOTS = {address: f"pci0000:{index:02x}" for index, address in enumerate(GPUS)}

_OFFER = Offer(
    pool=POOL.name,
    devices={address: Device(address, Kind.GPU, frozenset([address]), (), ()) for address in GPUS},
    attributes={address: {own_dra.PCIE_ROOT: root} for address, root in ROOTS.items()},
    table=TABLE,
)


def add_classes(api):
    for obj in own_dra_objects(POOL).values():
        api.apply(obj)


def add_node(api, name, **resources):
    counts = {"cpu": "224", "memory": "2Ti", "pods": "110"} | resources
    status = {"capacity": counts, "allocatable": counts, "conditions": [{"type": "Ready", "status": "True"}]}
    metadata = {"name": name, "labels": {"kubernetes.io/hostname": name, **POOL.node_selector}}
    api.create({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": status})
    api.patch(kinds.NODE, name, {"spec": {"taints": None}})


def put_slice(api, node, driver, devices):
    spec = {"driver": driver, "nodeName": node, "pool": {"name": node, "generation": 1, "resourceSliceCount": 1}}
    metadata = {"name": f"{node}-{driver}"}
    api.apply(
        {
            "apiVersion": "resource.k8s.io/v1",
            "kind": "ResourceSlice",
            "metadata": metadata,
            "spec": spec | {"devices": devices},
        }
    )


def gpu_devices(held=()):
    return _OFFER.slice_devices(held)


def vm(declared, **keys):
    return VirtualMachineSpec.parse({"pool": pool_output(declared), "image": "disk", "namespace": "default", **keys})


def place(api, name, spec):
    """The VM's launcher pod, without what it needs of virt-handler, once it has a node."""
    objects = virtual_machine_objects(spec, name)
    if "claim-template" in objects:
        api.apply(objects["claim-template"])
    template = objects["virtual-machine"]["spec"]["template"]
    pod = launcher_pod(
        {
            "metadata": template["metadata"] | {"name": name, "namespace": "default", "uid": "1"},
            "spec": template["spec"],
        }
    )
    del pod["metadata"]["ownerReferences"], pod["spec"]["nodeSelector"], pod["spec"]["initContainers"]
    for part in ("limits", "requests"):
        counts = pod["spec"]["containers"][0]["resources"]
        counts[part] = {
            key: value for key, value in counts[part].items() if "kubevirt" not in key and "storage" not in key
        }
    name = api.create(pod)["metadata"]["name"]
    return wait_for(lambda: "nodeName" in (found := api.get(kinds.POD, name, "default"))["spec"] and found, "a node")


def results_of(api, pod):
    """The devices of a scheduled pod's claim, by request."""
    (status,) = pod["status"]["resourceClaimStatuses"]
    claim = api.get(kinds.RESOURCE_CLAIM, status["resourceClaimName"], pod["metadata"]["namespace"])
    return {each["request"]: each["device"] for each in claim["status"]["allocation"]["devices"]["results"]}
