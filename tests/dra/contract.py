"""What our DRA driver must do under any kubelet. test_in_lab.py and tests/kubelet/test_claims.py give it one."""

import json
import time

import pytest

from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import ApiError
from gpu_fabric.lab.processes import wait_for
from gpu_fabric.manifests.claims import claim_spec, one_device
from gpu_fabric.spec import own_dra

CLASS = "hgx.gpu-fabric.io"
KEYS = {
    "fabricManager": {"mode": "shared-nvswitch", "driver": {"source": "host"}},
    "devicePlugin": {"enabled": False},
    "dra": {"enabled": True, "driver": "gpu-fabric"},
}
_FOLDER = "/var/run/kubernetes.io/dra-device-attributes/resourceclaimtemplates/gpus"


def template(name, spec):
    metadata = {"name": name, "namespace": "default"}
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaimTemplate",
        "metadata": metadata,
        "spec": {"spec": spec},
    }


def refusal(api, spec):
    try:
        api.create(template("probe", spec), dry_run=True)
    except ApiError as error:
        return str(error)
    return None


class Board:
    """An H100 board in a pool of our driver. A subclass gives `api`, `host`, `nvidia` and these:

    create_pod(name, template), seen(name), restart_kubelet(), kill_agent() and start_agent().
    `seen` is None until the container runs, and then its metadata files by path and its device nodes.
    """

    def add_templates(self):
        wait_for(lambda: refusal(self.api, claim_spec(CLASS, 2, partitioned=False)), "the policy for claims")
        for size in (1, 2, 4, 8):
            self.api.apply(template(f"x{size}", claim_spec(CLASS, size, partitioned=True)))

    def ask(self, name, size):
        self.create_pod(name, f"x{size}")

    def partition_of(self, name):
        """Check what the container itself saw, once it has started, and return its partition's ID."""
        files, nodes = wait_for(lambda: self.seen(name), f"pod {name} to start")
        addresses = []
        for index in range(len(files)):
            (request,) = json.loads(files[f"{_FOLDER}/gpu{index}/gpu-fabric.io-metadata.json"])["requests"]
            (device,) = request["devices"]
            addresses.append(device["attributes"][own_dra.PCI_BUS_ID]["string"])
        (number,) = (number for number, gpus in self.nvidia.partitions().items() if sorted(gpus) == sorted(addresses))
        groups = {f"/dev/vfio/{gpu.group}" for gpu in self.host.layout.gpus if gpu.address in addresses}
        assert {node for node in nodes if "devices" not in node} == {"/dev/vfio/vfio", *groups}
        return number

    def await_active(self, *names):
        """Until every one of these pods has its own active partition, and no other is active."""
        wanted = sorted(map(self.partition_of, names))
        wait_for(lambda: self.nvidia.active() == wanted, f"just the partitions {wanted} to be active")
        gpus = [address for number in wanted for address in self.nvidia.partitions()[number]]
        assert len(gpus) == len(set(gpus))
        assert all(self.pod(name)["status"]["phase"] != "Failed" for name in names)

    def pod(self, name):
        return self.api.get(kinds.POD, name, "default")

    def slices(self):
        return self.api.items(kinds.RESOURCE_SLICE, fieldSelector=f"spec.driver={own_dra.DRIVER}")

    def retry(self, name):
        """A real kubelet waits over a minute after a failed Prepare, unless the pod changes."""
        self.api.patch(kinds.POD, name, {"metadata": {"annotations": {"retry": str(time.time())}}}, "default")

    def await_start(self, name):
        wait_for(lambda: self.seen(name) or self.retry(name) or time.sleep(1), f"pod {name} to start")

    def clear(self):
        for each in self.api.items(kinds.POD, "default"):
            self.api.delete(kinds.POD, each["metadata"]["name"], "default")
        wait_for(lambda: not self.api.items(kinds.POD, "default"), "the pods to go")
        self.await_active()


class Contract:
    def test_four_sizes_fill_the_board_and_freed_gpus_change_size(self, board):
        sizes = {"one": 1, "another": 1, "two": 2, "four": 4}
        writes = len(board.host.writes())
        for name, size in sizes.items():
            board.ask(name, size)
        board.await_active(*sizes)
        assert {name: len(board.nvidia.partitions()[board.partition_of(name)]) for name in sizes} == sizes
        board.ask("further", 2)
        board.api.delete(kinds.POD, "four", "default")
        board.await_active("one", "another", "two", "further")
        assert len(board.host.writes()) == writes

    def test_a_forced_delete_hands_the_gpus_on(self, board):
        board.ask("first", 8)
        board.await_active("first")
        board.ask("second", 8)
        board.api.delete(kinds.POD, "first", "default", gracePeriodSeconds=0)
        board.await_start("second")
        wait_for(lambda: len(list(board.host.path("run/cdi").glob("*.json"))) == 1, "the first claim's files to go")
        board.await_active("second")

    def test_the_slice_returns_after_a_kubelet_restart_and_no_partition_is_touched(self, board):
        board.ask("vm", 4)
        board.await_active("vm")
        (before,), events = board.slices(), board.nvidia.events()
        board.restart_kubelet()
        wait_for(
            lambda: [e for e in board.slices() if e["metadata"]["uid"] != before["metadata"]["uid"]], "a new slice"
        )
        assert board.nvidia.events() == events
        board.ask("next", 4)
        board.await_start("next")
        board.await_active("vm", "next")

    def test_an_agent_that_dies_in_prepare_finishes_it_when_it_is_back(self, board):
        board.ask("vm", 4)
        board.await_active("vm")
        board.nvidia.hang_fabric_manager()
        board.ask("caught", 2)
        wait_for(lambda: "default/caught" in board.host.read("var/lib/gpu-fabric/grants.json"), "Prepare to begin")
        board.kill_agent()
        assert not board.seen("caught")
        board.nvidia.hang_fabric_manager(False)
        board.start_agent()
        board.await_start("caught")
        board.await_active("vm", "caught")

    def test_partitions_outlive_a_crash_of_fabric_manager(self, board):
        board.ask("vm", 4)
        board.await_active("vm")
        board.nvidia.crash_fabric_manager()
        board.ask("next", 2)
        board.await_start("next")
        board.await_active("vm", "next")

    def test_a_claim_through_another_class_is_still_held_to_partitions(self, board):
        selectors = [{"cel": {"expression": f"device.driver == '{own_dra.DRIVER}'"}}]
        head = {"apiVersion": "resource.k8s.io/v1", "kind": "DeviceClass", "metadata": {"name": "anything"}}
        board.api.apply(head | {"spec": {"selectors": selectors}})
        board.api.apply(
            template("three", {"devices": {"requests": [one_device(f"gpu{n}", "anything") for n in range(3)]}})
        )
        board.create_pod("sly", "three")

        def said():
            events = board.api.items(kinds.EVENT, "default", fieldSelector="involvedObject.name=sly")
            return "is no NVLink partition" in json.dumps([board.pod("sly")["status"], events])

        wait_for(said, "the refusal to reach the pod")
        assert (board.seen("sly"), board.nvidia.active()) == (None, [])

    def test_deleting_the_pool_waits_for_its_pod_and_leaves_no_slice(self, board):
        board.ask("vm", 4)
        board.await_active("vm")
        board.api.delete(kinds.GPU_POOL, "hgx")
        wait_for(lambda: not board.slices(), "the slice to go")
        board.await_active("vm")
        board.clear()
        wait_for(lambda: not board.api.get(kinds.GPU_POOL, "hgx"), "the pool to go")
        assert not board.slices()
        assert not [
            *board.host.path("run/cdi").iterdir(),
            *board.host.path("var/lib/kubelet/plugins_registry").iterdir(),
        ]
        assert {board.host.drivers()[gpu.address] for gpu in board.host.layout.gpus} == {"nvidia"}


@pytest.fixture
def board(cluster):
    yield cluster
    cluster.clear()
