"""One bad GPU costs one GPU, through the real commands and Pulumi. The tests share one lab, and run in order.

Node hgx-1 loses three GPUs beside a running VM. While one of those faults is in doubt, hgx-2 loses what we read back.
"""

import json
import signal
import time

import httpx2
import pytest
from click.testing import CliRunner

from gpu_fabric.cli.commands import root
from gpu_fabric.kube import kinds
from gpu_fabric.lab.kubevirt import running_kubevirt
from gpu_fabric.lab.nvidia import SimulatedNvidia
from gpu_fabric.lab.processes import wait_for
from gpu_fabric.manifests.guest import vm as vm_manifests
from gpu_fabric.spec.guest.vm import VirtualMachineSpec
from tests.e2e.stacks import diagnostics, node_status, on_vfio, our_marks, pool

pytestmark = pytest.mark.lab

POOLS = [
    pool("hgx", fabricManager={"mode": "shared-nvswitch", "driver": {"version": "595.91.07", "os": "ubuntu24.04"}})
]
NEW_IMAGE = "registry.example.com/gpu-fabric:0.2.0"
SLOTS = "gpu-fabric.io/hgx-slots"
SIZES = (1, 2, 4, 8)


class Board:
    """A node with a running VM of two GPUs."""

    def __init__(self, lab, name):
        self.lab, self.name = lab, name
        self.host = lab.add_node(name, "hgx-h100", {"example.com/pool": "hgx"}, nvidia_driver=False).host
        self.nvidia = SimulatedNvidia(self.host)
        self.faulted_at = None

    def start(self, output):
        self.output, self.vm = output, f"vm-on-{self.name}"
        self.start_vm(self.vm, 2)
        wait_for(lambda: self.explain("vm", self.vm)["reason"] == "Running" and self.in_vms(), f"{self.vm} to run")
        (self.partition,) = self.nvidia.active()
        self.held = set(self.nvidia.partitions()[self.partition])
        self.writes = self.host.writes()
        # One GPU of each other pair. The first is in the other half, so that its cordon costs a partition of each size.
        pairs = [each for each in self.nvidia.partitions().values() if len(each) == 2 and self.held.isdisjoint(each)]
        (half,) = (each for each in self.nvidia.partitions().values() if len(each) == 4 and self.held <= set(each))
        pairs.sort(key=lambda pair: pair[0] in half)
        self.cordoned, self.dead, self.gone = (first for first, _ in pairs)
        self.spare = {second for _, second in pairs}

    def start_vm(self, name, gpus):
        selector = {"kubernetes.io/hostname": self.name}
        spec = {"pool": self.output, "image": "vm", "gpus": gpus, "namespace": "default", "nodeSelector": selector}
        for obj in vm_manifests.virtual_machine_objects(VirtualMachineSpec.parse(spec), name).values():
            self.lab.api.create(obj)

    def in_vms(self):
        return {a for command, addresses in self.host.processes().values() if command == "qemu-kvm" for a in addresses}

    def run(self, *arguments):
        environment = {"KUBECONFIG": str(self.lab.plane.kubeconfig)}
        result = CliRunner().invoke(root, arguments, env=environment, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    def fault(self, *arguments):
        self.run("lab", "fault", self.name, *arguments, "--host-root", str(self.host.root))
        return time.monotonic()

    def explain(self, *subject):
        time.sleep(0.4)  # each answer costs the API server fifteen lists
        result = CliRunner().invoke(root, ["explain", *subject, "--json", f"--kubeconfig={self.lab.plane.kubeconfig}"])
        return json.loads(result.stdout) if result.exit_code == 0 else {"reason": result.output}

    def seen(self):
        (node,) = (each for each in json.loads(self.run("status", "--json"))["nodes"] if each["name"] == self.name)
        return node

    def states(self):
        gpus = (each for each in self.seen()["devices"] if each["kind"] == "gpu")
        return {each["address"]: (each["state"], each["reason"]) for each in gpus}

    def reported(self, address):
        return next(
            (d.get("state") for d in node_status(self.lab, self.name).get("devices", ()) if d["address"] == address),
            None,
        )

    def allocatable(self):
        return self.lab.api.get(kinds.NODE, self.name)["status"]["allocatable"]

    def await_offer_without(self, *out):
        """The scheduler sees the VM's partition, and every other that has neither its GPUs nor one of `out`."""
        whole = [each for each in self.nvidia.partitions().values() if {*out, *self.held}.isdisjoint(each)]
        expected = {size: sum(len(each) for each in (*whole, self.held) if len(each) == size) for size in SIZES}

        def offered():
            allocatable = self.allocatable()
            return {size: int(allocatable[f"gpu-fabric.io/hgx-x{size}"]) for size in SIZES}

        wait_for(lambda: offered() == expected, f"the offer {expected}, from {offered()}", 30)
        return expected

    def assert_vm_untouched(self):
        assert self.partition in self.nvidia.active()
        assert self.held <= self.in_vms()
        assert (self.nvidia.disturbed(), self.host.unplug_requests()) == ([], [])
        assert [each for each in self.host.writes()[len(self.writes) :] if any(a in str(each) for a in self.held)] == []
        assert self.explain("vm", self.vm)["reason"] == "Running"

    def all_three_out(self):
        return (
            dict.fromkeys(self.held, ("held", None))
            | dict.fromkeys(self.spare, ("free", None))
            | {
                self.cordoned: ("cordoned", "GpuCordoned"),
                self.dead: ("faulty", "GpuUnreachable"),
                self.gone: ("faulty", "GpuMissing"),
            }
        )


@pytest.fixture(scope="module")
def boards(lab):
    return [Board(lab, name) for name in ("hgx-1", "hgx-2")]


@pytest.fixture(scope="module")
def stack(lab, stacks, boards):
    with running_kubevirt(lab.api):
        created = stacks.new("health").declare(POOLS)
        output = created.up().outputs["pools"].value["hgx"]
        for each in boards:
            each.start(output)
        yield created


@pytest.fixture
def board(stack, boards):
    return boards[0]


@pytest.fixture
def other(stack, boards):
    return boards[1]


def test_a_cordon_takes_one_gpu_and_its_partitions_off_offer_and_outlives_the_agent(lab, board):
    assert board.await_offer_without() == {1: 6, 2: 8, 4: 4, 8: 0}
    said = board.run("cordon", "hgx-1", "--device-id", board.cordoned[5:].upper(), "--reason", "Xid 94 [ticket 7]")
    assert said == f"hgx-1 {board.cordoned}: cordoned; no pod holds it\n"
    assert lab.nodes["hgx-1"].devices.allocatable()["gpu-fabric.io/hgx-x1"] == 5
    assert board.await_offer_without(board.cordoned) == {1: 5, 2: 6, 4: 0, 8: 0}
    (before,) = (each for each in board.seen()["devices"] if each["address"] == board.cordoned)
    assert (before["state"], before["message"], before["uuid"][:4]) == ("cordoned", "Xid 94 [ticket 7]", "GPU-")
    assert None not in (before["since"], before["serial"])

    (agent,) = lab.pods("agent", "hgx-1")
    process = agent.process
    agent.signal(signal.SIGKILL)
    wait_for(lambda: agent.process not in (None, process), "the agent to restart")
    kubelet = lab.nodes["hgx-1"].devices
    assert wait_for(lambda: kubelet.allocatable().get("gpu-fabric.io/hgx-x1"), "the new agent's first offer") == 5
    board.await_offer_without(board.cordoned)
    assert before in board.seen()["devices"]


def test_a_gpu_that_leaves_the_bus_is_named_and_costs_its_partitions(board, record_property):
    began = board.fault("off-bus", "--device-id", board.gone)
    board.faulted_at = board.fault("unreachable", "--device-id", board.dead)
    wait_for(lambda: board.reported(board.gone) == "faulty", "the missing GPU to be named", 90)
    assert board.await_offer_without(board.cordoned, board.gone) == {1: 4, 2: 4, 4: 0, 8: 0}
    record_property("seconds", round(time.monotonic() - began, 1))
    assert board.states()[board.dead] == ("free", None)  # so far it might only be resetting


def test_a_lost_partition_is_reported_and_a_zeroed_counter_mended(lab, other, record_property):
    slots = other.allocatable()[SLOTS]
    began, took = other.fault("partition-lost"), {}
    zeroed = {"capacity": {SLOTS: "0"}, "allocatable": {SLOTS: "0"}}
    assert lab.api.patch(kinds.NODE, "hgx-2", {"status": zeroed}, "", "status")["status"]["allocatable"][SLOTS] != slots
    awaited = {
        "counter": lambda: other.allocatable()[SLOTS] == slots,
        "partition": lambda: "NvLinkLost" in str(node_status(lab, "hgx-2").get("warnings")),
    }

    def both():
        took.update({key: time.monotonic() - began for key, done in awaited.items() if key not in took and done()})
        return took.keys() == awaited.keys()

    wait_for(both, "the counter and the partition", 60)
    record_property("seconds", {key: round(seconds, 1) for key, seconds in took.items()})
    found = other.explain("vm", other.vm)
    assert (found["state"], found["reason"]) == ("failed", "NvLinkLost")
    assert other.held == other.in_vms()
    assert f'holder="default/virt-launcher-{other.vm}' in scrape(lab, "hgx-2", "gpu_fabric_node_nvlink_lost")


def test_a_cordon_is_no_drift(stack):
    stack.preview(refresh=True, expect_no_changes=True)


def test_a_gpu_that_reads_all_ones_is_named_and_costs_its_partitions(board, record_property):
    left = board.faulted_at + 90 - time.monotonic()
    wait_for(lambda: board.reported(board.dead) == "faulty", "the dead GPU to be named", left)
    assert board.await_offer_without(board.cordoned, board.gone, board.dead) == {1: 3, 2: 2, 4: 0, 8: 0}
    record_property("seconds", round(time.monotonic() - board.faulted_at, 1))
    assert board.states() == board.all_three_out()
    found = board.explain("node", "hgx-1")
    assert found["state"] == "ready"
    assert {each["address"] for each in found["devices"]} == {board.cordoned, board.dead, board.gone}
    assert all(each["uuid"] and each["serial"] for each in found["devices"])
    events = board.lab.api.items(kinds.EVENT, "default", fieldSelector="involvedObject.name=hgx-1")
    for address in (board.cordoned, board.dead, board.gone):
        state, reason = board.all_three_out()[address]
        assert any(each["reason"] == reason and address in each["message"] for each in events)
        assert f'state="{state}"' in scrape(board.lab, "hgx-1", f'gpu_fabric_node_gpu_state{{address="{address}"')
    board.assert_vm_untouched()


def test_an_update_of_the_image_passes_with_a_warning_that_gives_the_addresses(lab, stack, board):
    said = diagnostics(stack.declare(POOLS, image=NEW_IMAGE).up().stdout)
    assert {pod.obj["spec"]["containers"][0]["image"] for pod in lab.pods("agent")} == {NEW_IMAGE}
    for address in (board.cordoned, board.dead, board.gone):
        _, reason = board.all_three_out()[address]
        assert any(all(word in line for word in ("warning", reason, address)) for line in said.splitlines()), said
    assert board.states() == board.all_three_out()
    board.await_offer_without(board.cordoned, board.gone, board.dead)
    board.assert_vm_untouched()


def test_the_other_gpus_serve_on_and_a_vm_that_needs_more_is_told_why(board):
    for number in range(3):
        board.start_vm(f"single-{number}", 1)
    wait_for(lambda: board.in_vms() == board.held | board.spare, "three VMs on the sound GPUs")
    board.start_vm("one-more", 1)
    wait_for(lambda: board.explain("vm", "one-more")["reason"] == "GpusOutOfService", "its reason", 30)
    assert all(each in board.run("explain", "one-more") for each in (board.cordoned, board.dead, board.gone))

    assert board.run("uncordon", "hgx-1", "-d", board.cordoned).startswith(f"hgx-1 {board.cordoned}: not cordoned, and")
    wait_for(lambda: board.cordoned in board.in_vms(), "the waiting VM to get the GPU")
    assert "virt-launcher-one-more" in board.run("cordon", "hgx-1", "-d", board.cordoned)
    assert board.cordoned in board.in_vms()
    board.assert_vm_untouched()


def test_a_retired_gpu_is_no_longer_missed(board):
    assert board.run("retire", "hgx-1", "-d", board.gone) == f"hgx-1 {board.gone}: retired; the node need not have it\n"
    assert board.gone not in str(board.seen()["warnings"]) + str(board.states())
    assert "still faulty (GpuMissing)" in board.run("uncordon", "hgx-1", "-d", board.gone)


def test_a_destroy_passes_with_the_gpus_still_bad(lab, stack, board, other):
    for each in lab.api.items(kinds.VIRTUAL_MACHINE, "default"):
        lab.api.delete(kinds.VIRTUAL_MACHINE, each["metadata"]["name"], "default")
    assert board.run("cordon", "hgx-1", "-d", board.cordoned, "--wait").endswith("no pod holds it\n")
    assert board.cordoned not in board.in_vms()
    stack.destroy()
    assert (set(on_vfio(lab, "hgx-1")) - {board.dead}, on_vfio(lab, "hgx-2")) == (set(), [])
    assert (board.nvidia.disturbed(), board.host.unplug_requests()) == ([], [])
    assert our_marks(lab, "hgx-1") == our_marks(lab, "hgx-2") == []


def scrape(lab, node, beginning):
    """The one line of an agent's metrics that begins so."""
    selectors = {"fieldSelector": f"spec.nodeName={node}", "labelSelector": "app.kubernetes.io/component=agent"}
    (pod,) = lab.api.items(kinds.POD, "gpu-fabric", **selectors)
    text = httpx2.get(f"http://{pod['status']['podIP']}:9465/metrics", trust_env=False).text
    (line,) = (each for each in text.splitlines() if each.startswith(beginning))
    return line
