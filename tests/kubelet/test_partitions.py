"""The real agent and controller against a real kubelet and scheduler. The board and Fabric Manager are simulated."""

import itertools
import json
import random
import time

import pytest

from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import ApiError
from gpu_fabric.lab.processes import wait_for
from gpu_fabric.publish.device_plugin import tracker
from gpu_fabric.publish.errors import KubeletError
from gpu_fabric.publish.kubelet import pod_resources
from gpu_fabric.publish.kubelet.plugin_server import PluginServer
from gpu_fabric.publish.kubelet.sockets import KubeletPaths
from tests.kubelet.installation import POOL, Installation, make_board
from tests.kubelet.namespaces import running_node

pytestmark = [pytest.mark.kubelet, pytest.mark.xdist_group("kubelet")]

BASE = f"gpu-fabric.io/{POOL}"
SLOTS = f"{BASE}-slots"
SHARED = {"mode": "shared-nvswitch", "driver": {"source": "host"}}
LAYOUTS = {"flexible": "flexible", "fixed": [4, 2, 1, 1]}


class Board(Installation):
    def use(self, layout):
        self.layout = layout
        self.declare(fabricManager=SHARED, devicePlugin={"partitions": LAYOUTS[layout]})
        wait_for(lambda: self._admits({f"{BASE}-x1": 1}) == (layout == "fixed"), "the layout's admission policy")

    def _admits(self, limits):
        """The API server takes up to a second to start enforcing a changed policy."""
        spec = {"containers": [{"name": "main", "image": "any", "resources": {"limits": limits}}]}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "probe", "namespace": "default"}, "spec": spec}
        try:
            return bool(self.api.create(pod, dry_run=True))
        except ApiError as error:
            if "ValidatingAdmissionPolicy" not in str(error):
                raise
            return False

    def ask(self, name, size, **options):
        limits = {f"{BASE}-x{size}": size} | ({SLOTS: size} if self.layout == "flexible" else {})
        self.node.create_pod(name, limits, watch=self.host.path(".gpu-fabric-lab/nvidia.json"), **options)

    def partition_of(self, name, size):
        """Check what the container itself saw, once it has started, and return its partition's ID."""
        report = wait_for(lambda: self.node.report(name), f"pod {name} to start")
        addresses = tuple(report.env[f"PCI_RESOURCE_GPU-FABRIC_IO_HGX-X{size}"].split(","))
        (number,) = (number for number, members in self.nvidia.partitions().items() if members == addresses)
        groups = {f"/dev/vfio/{gpu.group}" for gpu in self.host.layout.gpus if gpu.address in addresses}
        assert len(addresses) == size
        cdevs = {f"/dev/vfio/devices/{self.host.names(f'sys/bus/pci/devices/{a}/vfio-dev')[0]}" for a in addresses}
        assert report.nodes == {"/dev/vfio/vfio", "/dev/vfio/devices", *groups, *cdevs}
        assert report.watched
        assert all(number in json.loads(state)["routed"] for state in report.watched)
        return number

    def phase(self, name):
        return self.node.pod(name)["status"]["phase"]

    def await_unschedulable(self, name):
        def refused():
            conditions = self.node.pod(name)["status"].get("conditions", ())
            return any(condition.get("reason") == "Unschedulable" for condition in conditions)

        wait_for(refused, f"the scheduler to find no room for {name}")

    def ours(self, part="allocatable"):
        return {name: int(count) for name, count in self.node.status()[part].items() if name.startswith(BASE)}


@pytest.fixture(scope="module")
def cluster():
    with running_node(make_board) as node:
        yield Board(node)


@pytest.fixture
def board(cluster):
    yield cluster
    for name in ("agent", "controller"):  # shown if the test has failed
        print(f"--- {name}\n{cluster.log(name)[-6000:]}")
    print(cluster.gpu_node().get("status"))
    cluster.node.delete_pods()
    wait_for(lambda: not cluster.nvidia.active(), "every partition to be freed")


def test_pods_get_whole_active_partitions_and_freed_gpus_change_size(board):
    board.use("flexible")
    sizes = {"four": 4, "two": 2, "one": 1, "another": 1}
    for name, size in sizes.items():
        board.ask(name, size)
    held = {name: board.partition_of(name, size) for name, size in sizes.items()}
    assert board.nvidia.active() == sorted(held.values())
    table = board.nvidia.partitions()
    assert sorted(a for number in held.values() for a in table[number]) == [g.address for g in board.host.layout.gpus]

    board.ask("further", 2)
    board.await_unschedulable("further")
    assert board.phase("further") == "Pending"

    board.node.delete_pods("four")
    reused = board.partition_of("further", 2)
    assert set(table[reused]) < set(table[held.pop("four")])
    assert board.nvidia.active() == sorted([reused, *held.values()])


def test_a_4_and_a_2_sent_together_to_a_fragmented_board_do_not_collide(board):
    board.use("flexible")
    for name in "abcd":
        board.ask(name, 1)
    place = {board.partition_of(name, 1): name for name in "abcd"}
    board.node.delete_pods(place[7], place[8])  # modules 1 and 2, which are no pair
    wait_for(lambda: board.ours()[SLOTS] == 7 and board.ours()[f"{BASE}-x1"] == 8, "the counter to hold a slot back")
    board.ask("two", 2)
    board.ask("four", 4)
    board.partition_of("two", 2)
    board.await_unschedulable("four")
    assert board.phase("four") == "Pending"


def test_restarts_of_the_kubelet_and_the_agent_release_nothing(board):
    board.use("flexible")
    board.ask("vm", 4)
    number = board.partition_of("vm", 4)
    started, log_before = board.node.report("vm").started, len(board.log("agent"))
    observer = pod_resources.PodResourcesClient(KubeletPaths.of(board.host), "default/vm", board.host.clock)

    def registered():
        assert number in board.nvidia.active()
        try:
            return len(observer.allocatable().get(f"{BASE}-x4", ())) == 8
        except KubeletError:
            return False

    def outlast_the_grace():
        wait_for(registered, "the plugin to register again")
        time.sleep(pod_resources.SETTLE_SECONDS + tracker.GRACE_SECONDS + 1)

    board.node.stop_kubelet()
    board.node.start_kubelet()
    outlast_the_grace()

    board.kill("agent")
    board.node.stop_kubelet()
    board.start("agent")
    board.await_phase("Converging", "WaitingForKubelet")
    board.node.start_kubelet()
    outlast_the_grace()
    observer.close()

    assert "released" not in board.log("agent")[log_before:]
    assert board.nvidia.active() == [number]
    assert (board.phase("vm"), board.node.report("vm").started) == ("Running", started)
    board.ask("next", 4)
    assert board.partition_of("next", 4) != number


def test_a_rival_pauses_the_node_and_its_vm_survives_a_kubelet_restart(board):
    board.use("flexible")
    board.ask("vm", 2)
    number = board.partition_of("vm", 2)
    rival = PluginServer(KubeletPaths.of(board.host), "anonymous.sock", "example.com/h100", None, board.host.clock)
    rival.offer({gpu.address: True for gpu in board.host.layout.gpus})
    rival.maintain()
    try:
        assert "it offers example.com/h100" in board.await_phase("Blocked", "ForeignPublisher")["message"]
        wait_for(lambda: board.ours() == dict.fromkeys(board.ours(), 0) | {SLOTS: 2}, "nothing to be offered")
        board.ask("new", 1)
        board.await_unschedulable("new")
        board.node.stop_kubelet()
    finally:
        rival.stop()
    board.node.start_kubelet()
    board.partition_of("new", 1)
    assert board.phase("vm") == "Running"
    assert number in board.nvidia.active()


def test_a_wrong_count_is_refused_before_it_reaches_the_node(board):
    board.use("flexible")
    with pytest.raises(ApiError, match=f"{BASE}-x2"):
        board.node.create_pod("wrong", {f"{BASE}-x2": 3, SLOTS: 3})


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_queue_of_24_mixed_pods_runs_only_on_active_partitions(board, layout, capsys):
    board.use(layout)
    chance = random.Random(24)
    mix = [8] * 2 + [4] * 5 + [2] * 7 + [1] * 10 if layout == "flexible" else [4] * 6 + [2] * 6 + [1] * 12
    sizes = {f"queued-{n}": size for n, size in enumerate(chance.sample(mix, len(mix)))}
    for name, size in sizes.items():
        board.ask(name, size, seconds=chance.uniform(0.2, 1.0))

    def statuses():
        found = {pod["metadata"]["name"]: pod["status"] for pod in board.api.items(kinds.POD, "default")}
        return all(status["phase"] in ("Succeeded", "Failed") for status in found.values()) and found

    ended = wait_for(statuses, "the queue to empty", 400)
    failed = {name: f"{s.get('reason')}: {s.get('message')}" for name, s in ended.items() if s["phase"] == "Failed"}
    with capsys.disabled():
        print(f"\n{layout} layout: {len(failed)} of 24 pods failed admission", *failed.values(), sep="\n")
    assert len(failed) <= (0 if layout == "fixed" else 3)

    table = board.nvidia.partitions()
    runs = [(table[board.partition_of(n, sizes[n])], board.node.report(n)) for n in sizes if n not in failed]
    assert all(len(report.watched) == 2 for _, report in runs)
    for (gpus, report), (other_gpus, other) in itertools.combinations(runs, 2):
        assert set(gpus).isdisjoint(other_gpus) or report.ended < other.started or other.ended < report.started


def test_deleting_the_pool_waits_for_its_vm_and_then_leaves_nothing(board):
    board.use("fixed")
    board.ask("vm", 4)
    number = board.partition_of("vm", 4)
    board.api.delete(kinds.GPU_POOL, POOL)
    assert board.await_phase("Blocked")["workloads"] == ["default/vm"]
    assert board.nvidia.active() == [number]

    board.node.delete_pods("vm")
    wait_for(lambda: not board.api.get(kinds.GPU_POOL, POOL), "the pool to go")
    board.forget_pool()
    assert not board.nvidia.active()
    assert not any(board.ours("capacity").values())
    assert SLOTS not in board.ours("capacity")
    assert not list(KubeletPaths.of(board.host).device_plugins.glob("gpu-fabric-*"))
