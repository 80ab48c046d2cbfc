"""Our DRA objects and KubeVirt edits, with a real API server and scheduler."""

import pytest
from gpu_fabric.controller.kubevirt import kubevirt_patch

from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import Api, ApiError
from gpu_fabric.lab.hardware import SimulatedHost
from gpu_fabric.lab.processes import wait_for
from gpu_fabric.lab.publishers.slices import resource_slice
from gpu_fabric.manifests.guest.vm import virtual_machine_objects
from gpu_fabric.manifests.publishers import device_plugin_objects, dra_objects
from gpu_fabric.spec.cluster import DeploymentOptions
from tests.manifests.schemas import kubevirt_crd, launcher_pod
from tests.spec.declarations import SHARED, dra_pool, pool, vm

pytestmark = pytest.mark.lab

CLAIM = kinds.Kind("resource.k8s.io/v1", "ResourceClaim", "resourceclaims")
# An HGX H100's table. Its pairs are no neighbours, and modules are not in PCI order.
PARTITIONS = {0: range(1, 9), 1: range(1, 5), 2: range(5, 9), 3: (1, 3), 4: (2, 4), 5: (5, 7), 6: (6, 8)}
PARTITIONS |= {6 + module: (module,) for module in range(1, 9)}
MODULES = (2, 3, 8, 1, 6, 4, 7, 5)


class Board:
    """A node with the slice that NVIDIA's driver publishes for an H100 board in shared mode."""

    def __init__(self, scope, spec, folder):
        self.scope, self.spec = scope, spec
        self.objects = dra_objects(spec, DeploymentOptions(namespace=scope.name))
        for obj in self.objects.values():
            scope.create(obj)
        room = {"cpu": "64", "memory": "1Ti", "pods": "100"}
        status = {"capacity": room, "allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]}
        labels = spec.node_selector | {"gpu-fabric.io/publisher": f"gpu-fabric-dra-{spec.name}"}
        metadata = {"name": scope.name, "labels": labels}
        node = scope.create({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": status})
        scope.api.patch(
            kinds.NODE, scope.name, {"spec": {"taints": [{"key": "nvidia.com/gpu", "effect": "NoSchedule"}]}}
        )
        host = SimulatedHost.create(folder, "hgx-h100")
        modules = {gpu.address: module for gpu, module in zip(host.layout.gpus, MODULES, strict=True)}
        self.slice = resource_slice(node, host, ["PassthroughSupport"], modules, PARTITIONS)
        self.devices = {device["name"]: device["attributes"] for device in self.slice["spec"]["devices"]}

    def start(self, name, gpus):
        objects = virtual_machine_objects(vm(self.spec, gpus=gpus, namespace=self.scope.name), name)
        self.scope.create(objects["claim-template"])
        return self.scope.create(launcher_pod(objects["virtual-machine"], self.scope.name))["metadata"]["name"]

    def allocation(self, name):
        """What the scheduler gave the pod, or None once it has found nothing."""

        def decided():
            pod = self.scope.api.get(kinds.POD, name, self.scope.name)
            refused = "cannot allocate all claims" in str(pod["status"].get("conditions"))
            return pod if pod["spec"].get("nodeName") or refused else None

        (claim,) = wait_for(decided, f"a decision on {name}")["status"]["resourceClaimStatuses"]
        status = self.scope.api.get(CLAIM, claim["resourceClaimName"], self.scope.name)["status"]
        return status.get("allocation", {}).get("devices")

    def granted(self, name, attribute):
        def placed():
            return self.scope.api.get(kinds.POD, name, self.scope.name)["spec"].get("nodeName")

        wait_for(placed, f"a node for {name}")
        results = self.allocation(name)["results"]
        return sorted(value for result in results for value in self.devices[result["device"]][attribute].values())


def test_each_generated_claim_is_allocated_exactly_one_partition(scope, tmp_path):
    board = Board(scope, dra_pool(scope.name, **SHARED), tmp_path)
    scope.create(board.slice)
    taken = []
    for name, gpus in (("pair", 2), ("four", 4), ("one", 1)):
        pod = board.start(name, gpus)
        modules = board.granted(pod, "gpuModuleID")
        assert modules in [list(members) for members in PARTITIONS.values() if len(members) == gpus]
        assert board.granted(pod, "type") == ["vfio"] * gpus
        taken += modules
    assert len(set(taken)) == 7
    assert board.allocation(board.start("late", 2)) is None


def test_two_free_gpus_that_are_no_partition_are_not_allocated(scope, tmp_path):
    board = Board(scope, dra_pool(scope.name, **SHARED), tmp_path)
    devices = board.slice["spec"]["devices"]
    devices[:] = [device for device in devices if device["attributes"]["gpuModuleID"]["int"] in (1, 2)]
    scope.create(board.slice)
    assert board.granted(board.start("warm", 1), "type") == ["vfio"]  # the scheduler has seen the slice
    scope.api.delete(kinds.POD, "virt-launcher-warm", scope.name, gracePeriodSeconds=0)
    wait_for(lambda: not scope.api.items(CLAIM, scope.name), "the claim to go")

    assert board.allocation(board.start("pair", 2)) is None
    board.spec = dra_pool(scope.name)
    assert board.granted(board.start("unconstrained", 2), "gpuModuleID") == [1, 2]


@pytest.mark.parametrize(
    ("devices", "expected"),
    [
        ({"addresses": ["61:00.0", "DF:00.0"]}, ["0000:61:00.0", "0000:df:00.0"]),
        ({"ids": ["10DE:2335"]}, ["0000:9d:00.0", "0000:c3:00.0"]),
    ],
)
def test_the_device_class_honours_the_pools_selection(scope, tmp_path, devices, expected):
    board = Board(scope, dra_pool(scope.name, devices=devices), tmp_path)
    for name in ("gpu-vfio-4", "gpu-vfio-5"):
        board.devices[name]["deviceID"] = {"string": "0x2335"}
    del board.devices["gpu-vfio-0"]["deviceID"], board.devices["gpu-vfio-0"]["resource.kubernetes.io/pciBusID"]
    scope.create(board.slice)

    assert board.granted(board.start("pair", 2), "resource.kubernetes.io/pciBusID") == expected
    assert board.allocation(board.start("late", 1)) is None


def test_the_drivers_account_is_confined_to_its_own_nodes_slices(scope, tmp_path):
    board = Board(scope, dra_pool(scope.name, {"standardDeviceClasses": True}, **SHARED), tmp_path / "host")
    (pod,) = wait_for(lambda: scope.api.items(kinds.POD, scope.name), "the driver's pod")
    driver = Api(scope.plane.write_kubeconfig(tmp_path / "kubeconfig", scope.plane.pod_token(pod)))
    own = board.slice["spec"]
    elsewhere = board.slice | {"spec": own | {"nodeName": "other", "pool": own["pool"] | {"name": "other"}}}

    def refusal(obj):
        try:
            driver.create(obj, dry_run=True)
        except ApiError as error:
            return str(error)
        return ""

    wait_for(lambda: "may change only" in refusal(elsewhere), "the policy")
    assert refusal(board.slice) == ""
    everywhere = {key: value for key, value in own.items() if key != "nodeName"} | {"allNodes": True}
    for spec in (everywhere, own | {"driver": "nic.example.com"}, own | {"pool": elsewhere["spec"]["pool"]}):
        assert "may change only" in refusal(board.slice | {"spec": spec})
    theirs = scope.create(elsewhere)
    with pytest.raises(ApiError, match="may change only"):
        driver.delete(kinds.RESOURCE_SLICE, theirs["metadata"]["name"])
    with pytest.raises(ApiError, match="cannot patch"):
        driver.patch(kinds.NODE, scope.name, {"metadata": {"labels": {"a": "b"}}})
    driver.close()


def test_the_api_server_accepts_nvidias_device_plugin(scope):
    spec = pool("z" * 40, workload="container", devicePlugin={"runtimeClassName": "nvidia"})
    assert scope.refusal(device_plugin_objects(spec, DeploymentOptions())["device-plugin"]) is None


def test_our_edits_pass_kubevirts_own_definition_and_lose_nobodys_entry(scope, upstream):
    scope.define(kubevirt_crd(upstream))
    nic = {"pciVendorSelector": "15B3:1021", "resourceName": "example.com/nic"}
    theirs = {"configuration": {"permittedHostDevices": {"pciHostDevices": [nic]}}}
    pools = [pool("a"), pool("b", **SHARED), dra_pool("c")]
    metadata = {"name": "kubevirt", "namespace": scope.name}
    first = scope.create({"apiVersion": "kubevirt.io/v1", "kind": "KubeVirt", "metadata": metadata, "spec": {}})

    def write(patch):
        return scope.api.patch(kinds.KUBEVIRT, "kubevirt", patch, scope.name)

    second = write({"spec": theirs})
    with pytest.raises(ApiError, match="has been modified"):
        write(kubevirt_patch(first, pools))
    ours = write(kubevirt_patch(second, pools))

    assert kubevirt_patch(ours, pools) is None
    assert len(ours["spec"]["configuration"]["permittedHostDevices"]["pciHostDevices"]) == 1 + 3 + 4
    undone = write(kubevirt_patch(ours, []))
    assert (undone["spec"], undone["metadata"].get("annotations")) == (theirs, None)
