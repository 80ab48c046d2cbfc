"""Faulty and cordoned GPUs in `status` and `explain`."""

import dataclasses

import click
import pytest

from gpu_fabric.controller.evaluation import evaluate
from gpu_fabric.insight.overview import overview
from gpu_fabric.insight.presenting import as_data, explanation_text, status_text
from tests.insight.scenes import ADDRESSES, BY_DRA, GPU, SHARED, SINCE, Scene, cordoned, faulty, pod

RUNNING = pod(nodeName="n1", status={"phase": "Running"})


def partition(size):
    return {f"{GPU}-x{size}": size, f"{GPU}-slots": size}


def rows(text):
    return [" ".join(line.split()) for line in click.unstyle(text).splitlines()]


def report(scene):
    return scene.objects["GpuNode"]["n1"]["status"]


def annotate(scene, kind, index, words):
    key = f"{kind}.v1.gpu-fabric.io/{ADDRESSES[index].replace(':', '-')}"
    scene.objects["Node"]["n1"]["metadata"].setdefault("annotations", {})[key] = words


@pytest.fixture
def scene():
    return Scene("n1").declare({}).settle()


@pytest.fixture
def board():
    return Scene("n1").declare(SHARED).settle()


def test_status_names_each_gpu_with_its_state(scene):
    annotate(scene, "cordon", 0, "[red]ticket 7")
    annotate(scene, "cordon", 1, "")
    scene.settle().held = {"n1": {"vm": ({GPU: 2}, [1, 2])}}
    scene.out = {"n1": {1: faulty() | {"uuid": "GPU-1", "serial": "165"}}}
    seen = as_data(scene.overview())
    devices, (pool,) = seen["nodes"][0]["devices"], seen["pools"]
    assert [each["state"] for each in devices[:4]] == ["cordoned", "faulty", "held", "free"]
    assert [devices[1][key] for key in ("reason", "since", "uuid", "serial", "holder")] == [
        *("GpuUnreachable", SINCE, "GPU-1", "165", "team/vm")
    ]
    assert (pool["gpus"], pool["gpusHeld"], pool["gpusFaulty"], pool["gpusCordoned"]) == (8, 2, 1, 1)
    assert {
        "n1 a ready Ready 8 2 2 vfio-pci 1:5 2:2 4:1 8:0",
        f"n1 0000:10:00.0 cordoned GpuCordoned {SINCE} - cordon: [red]ticket 7",
        f"n1 0000:20:00.0 faulty GpuUnreachable {SINCE} team/vm cordon",
        "n1 0000:20:00.0 10de:2330 gpu vfio-pci - - yes team/vm faulty GPU-1 165",
    } <= set(rows(status_text(scene.overview(), devices=True)))


def test_a_retired_gpu_and_a_cordon_that_no_agent_has_heard_of_are_listed(scene):
    scene.silent.add("n1")
    annotate(scene, "cordon", 0, "now")
    scene.objects["Node"]["n1"]["metadata"]["annotations"]["retired.v1.gpu-fabric.io/90-00.0"] = "sent back"
    scene.set_ready("n1", False)
    scene.old.add("n1")
    assert rows(status_text(scene.overview()))[7:9] == [
        "n1 0000:10:00.0 free (stale) - - - cordon: now",
        "n1 0000:90:00.0 - - - - retired: sent back",
    ]


def test_an_agent_of_the_first_release_has_its_states_worked_out(scene):
    scene.old.add("n1")
    scene.held, scene.out = {"n1": {"vm": ({GPU: 1}, [0])}}, {"n1": {1: {"driver": "nvidia"}, 2: {"selected": False}}}
    (node,) = scene.overview().nodes
    assert [each.state for each in node.devices[:4]] == ["held", None, None, "free"]
    assert node.free_gpus == set(ADDRESSES[3:])


def test_a_gpu_that_a_claim_has_is_held_unless_it_is_faulty():
    scene = Scene("n1").declare(BY_DRA).settle()
    bus = "resource.kubernetes.io/pciBusID"
    devices = [{"name": f"gpu-{n}", "attributes": {bus: {"string": each}}} for n, each in enumerate(ADDRESSES)]
    scene.slices = {"n1": {"spec": {"nodeName": "n1", "pool": {"name": "n1"}, "devices": devices}}}
    results = [{"driver": "gpu.nvidia.com", "pool": "n1", "device": f"gpu-{n}"} for n in (0, 1)]
    status = {"allocation": {"devices": {"results": results}}, "reservedFor": [{"name": "vm", "resource": "pods"}]}
    scene.claims["team/c"] = {"metadata": {"name": "c", "namespace": "team"}, "spec": {}, "status": status}
    scene.out = {"n1": {1: faulty()}}
    found = [(each.state, each.holder) for each in scene.overview().nodes[0].devices[:3]]
    assert found == [("held", "team/vm"), ("faulty", "team/vm"), ("free", None)]
    assert scene.explain(RUNNING).reason == "GpuUnreachable"


def test_a_node_and_its_pool_tell_of_gpus_out_of_service(scene):
    scene.allocatable = {GPU: 6}
    scene.out = {"n1": {0: cordoned(), 7: faulty("GpuMissing") | {"uuid": "GPU-8", "serial": "165"}}}
    report(scene)["warnings"] = ["GpuMissing: 0000:80:00.0: Power-cycle the node."]
    assert rows(explanation_text("node n1", scene.node("n1"))) == [
        "node n1: ready: Ready",
        "it offers gpu-fabric.io/a: 6; 0000:10:00.0 is cordoned, 0000:80:00.0 is faulty (GpuMissing)",
        "",
        "ADDRESS STATE REASON SINCE HOLDER UUID SERIAL",
        f"0000:10:00.0 cordoned GpuCordoned {SINCE} - - -",
        f"0000:80:00.0 faulty GpuMissing {SINCE} - GPU-8 165",
        "",
        "note: 0000:10:00.0: ticket 7",
        "note: GpuMissing: 0000:80:00.0: Power-cycle the node.",
    ]
    assert scene.pool().message == "1 of 1 nodes are ready, with 8 GPUs, 2 of them faulty or cordoned"


@pytest.mark.parametrize(
    ("out", "told", "named"),
    [
        ({1: faulty()}, ("failed", "GpuUnreachable"), [ADDRESSES[1]]),
        ({1: cordoned()}, ("ready", "Running"), [ADDRESSES[1]]),
        ({2: faulty()}, ("ready", "Running"), []),
    ],
)
def test_a_vm_is_told_of_its_own_gpus_only(scene, out, told, named):
    scene.held, scene.out = {"n1": {"vm": ({GPU: 2}, [0, 1])}}, {"n1": out}
    found = scene.explain(RUNNING)
    assert ((found.state, found.reason), [each.address for each in found.devices]) == (told, named)


@pytest.mark.parametrize(
    ("named", "reason"),
    [
        *((text, "NvLinkLost") for text in ("team/vm", "team/vm.", "(team/vm),", "team/vm's")),
        *((text, "Running") for text in ("team/vm-2", "team/vm.2", "my-team/vm", "team/vm2")),
    ],
)
def test_the_vm_that_lost_nvlink_is_told_so_and_no_other(board, named, reason):
    board.held = {"n1": {"vm": (partition(2), [0, 1])}}
    report(board)["warnings"] = [f"NvLinkLost: {named} lost it"]
    found = board.explain(RUNNING)
    assert (found.reason, found.warnings) == (reason, [])
    assert found.message.endswith(f", but {named} lost it") == (reason == "NvLinkLost")


@pytest.mark.parametrize(
    ("held", "asked", "reason", "saying"),
    [
        (0, 6, "Unschedulable", "not the GPUs"),
        (0, 7, "GpusOutOfService", "as 0000:70:00.0 is cordoned, 0000:80:00.0 is faulty (GpuUnreachable); mend or"),
        (2, 5, "GpusOutOfService", "what it needs, ask for less"),
        (2, 8, "GpusOutOfService", "what it needs and stop team/vm,"),
        (4, 5, "GpusTaken", "beside team/vm; stop it,"),
    ],
)
def test_a_pending_vm_is_told_when_it_lacks_gpus_that_are_out_of_service(scene, held, asked, reason, saying):
    scene.allocatable, scene.out = {GPU: 6}, {"n1": {6: cordoned(), 7: faulty()}}
    scene.held = {"n1": {"vm": ({GPU: held}, range(held))} if held else {}}
    found = scene.explain(pod({GPU: asked}))
    assert found.reason == reason
    assert saying in found.message


@pytest.mark.parametrize(
    ("out", "saying"), [({}, "team/a, team/b; stop enough of them,"), ({7: faulty()}, "stop enough of team/a, team/b,")]
)
def test_a_vm_that_needs_the_gpus_of_several_is_not_told_to_stop_one(scene, out, saying):
    scene.allocatable, scene.out = {GPU: 8 - len(out)}, {"n1": out}
    scene.held = {"n1": {"a": ({GPU: 1}, [0]), "b": ({GPU: 1}, [1])}}
    assert saying in scene.explain(pod({GPU: 8})).message


def test_a_note_has_its_address_once(scene):
    scene.out = {"n1": {0: faulty(message="0000:10:00.0 is gone")}}
    assert "note: 0000:10:00.0 is gone" in click.unstyle(explanation_text("node n1", scene.node("n1")))


@pytest.mark.parametrize(
    ("out", "held", "reason"),
    [([0, 4], [], "GpusOutOfService"), ([4], [0], "GpusOutOfService"), ([4], [0, 5], "NoFreePartition")],
)
def test_a_partition_with_one_bad_gpu_is_not_free(board, out, held, reason):
    board.allocatable = {f"{GPU}-x1": 8 - len(out), f"{GPU}-x4": 0, f"{GPU}-slots": 8 - len(out)}
    board.out = {"n1": {index: faulty() for index in out}}
    board.held = {"n1": {f"vm-{index}": (partition(1), [index]) for index in held}}
    found = board.explain(pod(partition(4)))
    assert found.reason == reason
    assert reason != "NoFreePartition" or "has 5 free GPUs" in found.message


def test_a_switch_that_is_out_of_service_is_named_and_a_gpu_is_not_blamed_for_it(scene):
    scene.allocatable = {GPU: 7, f"{GPU}-nvswitch": 0}
    for kind, reason in (("nvswitch", "GpusOutOfService"), ("gpu", "NotEnoughOffered")):
        scene.out = {"n1": {7: faulty() | {"kind": kind}}}
        assert scene.explain(pod({GPU: 1, f"{GPU}-nvswitch": 1})).reason == reason


def test_a_node_with_no_gpu_in_service_gives_its_gpus_and_one_that_has_failed_gives_its_failure(scene):
    scene.out = {"n1": dict.fromkeys(range(8), faulty())}
    report(scene).update(phase="Blocked", reason="NoGpuInService")
    assert scene.explain(pod({GPU: 1})).reason == "GpusOutOfService"
    report(scene).update(phase="Failed", reason="NoIommu")
    assert scene.explain(pod({GPU: 1})).reason == "NoIommu"


@pytest.mark.parametrize("old", [False, True], ids=["new agent", "first release"])
def test_a_node_that_serves_in_part_is_not_said_to_serve_nothing(board, old):
    board.partly.add("n1")
    board.old |= {"n1"} if old else set()
    board.out = {"n1": {7: {"driver": "nvidia"} | ({} if old else faulty("ForeignDevice"))}}
    board.held = {"n1": {"left": (partition(1), [0]), "right": (partition(1), [4])}}
    board.allocatable = {f"{GPU}-x1": 7, f"{GPU}-slots": 7}
    report(board).update(phase="Failed", reason="ForeignDevice")
    assert board.node("n1").warnings == ["it still offers gpu-fabric.io/a-x1: 7 (in GPUs, not VMs)"]
    assert board.explain(pod(partition(1))).reason == "Unschedulable"
    assert "has 5 free GPUs, but no partition of 4" in board.explain(pod(partition(4))).message
    assert board.explain(pod(nodeName="n1", status={"phase": "Pending"})).reason == "PodStarting"
    board.held = {}
    assert "takes no new work" not in board.explain(pod(partition(8))).message


def test_a_dead_agents_offer_is_not_quoted(scene):
    scene.silent.add("n1")
    scene.held = {"n1": {"vm": ({GPU: 1}, [0])}}
    report(scene)["offered"], scene.allocatable = {GPU: 8}, {GPU: 0}
    scene.pods("n1", "agent")[0]["status"]["conditions"] = [{"type": "Ready", "status": "False"}]
    (node,) = scene.overview().nodes
    assert (node.stale, node.offered) == (True, {GPU: 0})
    assert "offers" not in explanation_text("n1", scene.node("n1"))
    assert scene.explain(pod({GPU: 1})).reason == scene.node("n1").reason != "Ready"
    assert "not current" in scene.explain(RUNNING).warnings[0]


@pytest.mark.parametrize("skew", [-1e8, 1e8])
def test_no_verdict_depends_on_the_readers_clock(skew):
    scene = Scene("n1", "n2", "n3").declare({}).settle()
    scene.vms = {"n1": ["team/vm"], "n2": ["team/other"]}
    scene.settle().set_ready("n2", False)
    scene.pods("n3", "agent")[0]["status"]["conditions"] = [{"type": "Ready", "status": "False"}]
    scene.silent.add("n3")
    scene.delete("GpuPool", "a")
    for elapsed in (0, 400):
        scene.now += elapsed
        cluster = scene.settle().cluster()
        skewed = dataclasses.replace(cluster.snapshot, now=scene.now + skew)
        assert overview(cluster, evaluate(skewed)) == scene.overview()
