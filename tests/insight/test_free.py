"""`free`, and the metrics of capacity and use. tests/e2e/test_capacity.py holds it to the real scheduler."""

import contextlib
import random

import pytest

from gpu_fabric.controller import demand
from gpu_fabric.controller.metrics import ControllerMetrics
from gpu_fabric.controller.planning.deadlines import Deadlines
from gpu_fabric.controller.planning.reconciler import Reconciler
from gpu_fabric.lab.device_manager import AdmissionError
from tests.agent.rig import BASE
from tests.controller.world import merged, snapshot_of
from tests.insight.scenes import BY_DRA, GPU, SHARED, Scene, cordoned, faulty, pod
from tests.publish.rig import PoolRig


def two_boards(keys=SHARED):
    scene = Scene("n1", "n2").declare(keys).settle()
    scene.held = {"n1": {"vm": ({}, range(2))}}
    return scene


def free(scene):
    seen = scene.overview()
    return seen.pools[0].free, *(node.free for node in seen.nodes)


@pytest.mark.parametrize("keys", [SHARED, BY_DRA, {}], ids=["plugin", "nvidias-dra", "passthrough"])
def test_two_boards_with_one_small_vm(keys):
    assert free(two_boards(keys)) == (
        {"1": 14, "2": 7, "4": 3, "8": 1},
        {"1": 6, "2": 3, "4": 1, "8": 0},
        {"1": 8, "2": 4, "4": 2, "8": 1},
    )


def test_a_gpu_out_of_service_takes_its_partitions_with_it():
    scene = two_boards()
    scene.out = {"n2": {0: faulty(), 7: cordoned()}}
    assert free(scene)[2] == {"1": 6, "2": 2, "4": 0, "8": 0}


@pytest.mark.parametrize("keys", [SHARED, {}], ids=["shared", "passthrough"])
def test_the_full_size_is_still_counted_when_no_board_is_whole(keys):
    scene = two_boards(keys)
    for name in ("n1", "n2"):
        scene.out[name] = {7: faulty("GpuMissing")}
        scene.objects["GpuNode"][name]["status"]["gpus"] = 7
    assert free(scene)[0] == {"1": 12, "2": 5, "4": 2 - bool(keys), "8": 0}


@pytest.mark.parametrize(
    ("spec", "room"),
    [
        ({"unschedulable": True}, 0),
        ({"taints": [{"key": "node.kubernetes.io/disk-pressure", "effect": "NoSchedule"}]}, 0),
        ({"taints": [{"key": "example.com/dedicated", "effect": "NoSchedule"}]}, 1),
    ],
)
def test_a_closed_node_has_no_room(spec, room):
    scene = two_boards()
    scene.put(merged(scene.objects["Node"]["n2"], {"spec": spec}))
    assert (free(scene)[0]["8"], scene.overview().nodes[1].unschedulable) == (room, "unschedulable" in spec)


def test_a_pod_is_told_of_a_cordon_that_is_no_taint_yet():
    scene = Scene("n1").declare({}).settle()
    scene.put(merged(scene.objects["Node"]["n1"], {"spec": {"unschedulable": True}}))
    assert scene.explain(pod({GPU: 1})).reason == "Cordoned"


def test_only_the_sizes_that_a_pool_gives_are_counted():
    assert free(two_boards({"wholeBoard": True}))[0] == {"8": 1}
    assert free(two_boards({"workload": "container"}))[0] == {}


def test_a_board_that_is_partly_held_is_called_so():
    scene = two_boards({})
    scene.allocatable = {GPU: 8, f"{GPU}-nvswitch": 4}
    scene.held = {name: {f"small-{name}": ({GPU: 1}, [0])} for name in ("n1", "n2")}
    found = scene.explain(pod({GPU: 8, f"{GPU}-nvswitch": 4}))
    assert (found.reason, "team/small-n1" in found.message) == ("BoardPartlyHeld", True)


def test_the_metrics_give_room_use_and_demand():
    scene = two_boards(SHARED)
    result = Reconciler(Deadlines(60)).reconcile(snapshot_of(scene.all_objects(), scene.now, brief=True), {})
    waiting = [demand.PendingPod("team", {f"{GPU}-x4": 4, f"{GPU}-slots": 4}, ())] * 2
    waiting += [demand.PendingPod("other", {"example.com/nic": 1}, ())]
    pools = [result.pools["a"].resolved]
    metrics = ControllerMetrics(lambda: result, lambda _: demand.requests(waiting, {}, pools))

    def samples(name):
        (found,) = (each for each in metrics.collect() if each.name == f"gpu_fabric_pool_{name}")
        return {" ".join(each.labels.values()): each.value for each in found.samples}

    assert samples("free_vms") == {"a 1": 14, "a 2": 7, "a 4": 3, "a 8": 1}
    assert samples("free_full_size_vms") == {"a": 1}
    assert samples("gpus_held") == {"a team": 2}
    assert samples("held_since_seconds") == {"a team n1 vm": 1_800_000_000}
    assert samples("pending_vms") == {"a team 4": 2}


@pytest.mark.parametrize(
    ("machine", "keys"),
    [
        ("hgx-h100", SHARED),
        pytest.param("hgx-h100", SHARED | {"devicePlugin": {"partitions": [4, 2, 1, 1]}}, marks=pytest.mark.slow),
        pytest.param("hgx-h100-shared-groups", SHARED, marks=pytest.mark.slow),
        pytest.param("hgx-h100-shared-groups", {}, marks=pytest.mark.slow),
        pytest.param("hgx-h100", {}, marks=pytest.mark.slow),
    ],
)
def test_our_plugin_grants_as_many_as_its_agent_says(machine, keys):
    rng, names = random.Random(1), iter(range(10_000))

    def start(size):
        name, resource = f"vm{next(names)}", f"{BASE}-x{size}" if keys else BASE
        if resource not in node.seen.offered:  # a kubelet passes over such a resource; the scheduler does not
            return None
        with contextlib.suppress(AdmissionError):
            node.run(name, {resource: size})
            node.publish()
            return name

    with contextlib.closing(PoolRig(machine, keys)) as node:
        for size in (1, 2, 4, 8, 2):
            node.cordoned = rng.sample(node.gpus, rng.randrange(3))
            node.publish()
            running = list(filter(None, [start(rng.choice((1, 2))) for _ in range(rng.randrange(3))]))
            said = node.seen.free.get(size, 0)
            started = list(iter(lambda size=size: start(size), None))
            assert len(started) == said, (size, node.cordoned)
            for name in (*running, *started):
                node.end(name)
