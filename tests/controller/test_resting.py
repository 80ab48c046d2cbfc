"""A pass leaves out the nodes that have no news, and comes to what a pass over all of them would."""

import random

import pytest

from gpu_fabric.controller.planning.deadlines import Deadlines
from gpu_fabric.controller.planning.reconciler import Reconciler
from gpu_fabric.controller.planning.resting import RestingNodes
from tests.controller.world import World, merged, snapshot_of
from tests.spec.declarations import DRA, SHARED

DRIVER = {"fabricManager": {"mode": "shared-nvswitch", "driver": {"image": "driver:1"}}}
NODES = [f"n{index}" for index in range(4)]


class Twins:
    """The reconciler beside one that is made to look at every node each time."""

    def __init__(self):
        self.resting, self.thorough, self.left_out = Reconciler(Deadlines(60)), Reconciler(Deadlines(60)), 0

    def reconcile(self, snapshot, refused):
        self.thorough._resting = RestingNodes()
        ours, expected = (each.reconcile(snapshot, refused) for each in (self.resting, self.thorough))
        assert self._outcome(ours) == self._outcome(expected)
        self.left_out += len(ours.members) - len(ours.changes)
        return ours

    @staticmethod
    def _outcome(result):
        rounds = (result.shared, result.nodes, result.reports, result.progress_reports)
        statuses = {name: each.status for name, each in result.members.items()}
        return [list(filter(None, each)) for each in rounds], statuses, result.summaries, result.at_rest


def disturb(world, rng):
    node = rng.choice(NODES)

    def toggle(members):
        members.symmetric_difference_update({node})

    def relabel():
        world.put(merged(world.objects["Node"][node], {"metadata": {"labels": {"pool": rng.choice("aab")}}}))

    def let_time_pass():
        world.now += rng.choice((5, 70))

    rng.choice(
        [
            lambda: world.declare(rng.choice(({}, SHARED, DRA, DRIVER)), image=rng.choice(("image:1", "image:2"))),
            lambda: world.vms.update({node: rng.choice(([], ["team/vm"]))}),
            lambda: world.warnings.update({node: rng.sample(["Hot: hot", "Old: old"], rng.randrange(3))}),
            lambda: world.set_ready(node, rng.random() < 0.7),
            lambda: world.annotate(node, {"cordon.v1.gpu-fabric.io/10-00.0": rng.choice((None, "why"))}),
            lambda: [world.objects["Pod"].pop(pod["metadata"]["name"]) for pod in world.pods(node, "agent")],
            lambda: world.objects["GpuNode"].pop(node, None),
            lambda: toggle(world.silent),
            lambda: toggle(world.blocked),
            relabel,
            let_time_pass,
        ]
    )()


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(each, marks=pytest.mark.slow) for each in range(2, 14))])
def test_leaving_nodes_out_changes_no_write_and_no_status(seed):
    rng, world = random.Random(seed), World(*NODES).declare({})
    world.reconciler = twins = Twins()
    for _ in range(40):
        disturb(world, rng)
        for _ in range(rng.choice((1, 2, 5))):
            world.step()
    assert twins.left_out > 20


def test_one_nodes_change_plans_that_node_alone():
    world = World(*NODES).declare({}).settle()
    real, planned = world.reconciler.reconcile, set()
    world.reconciler.reconcile = lambda *given: (result := real(*given), planned.update(result.changes))[0]
    world.fails = lambda node, pool: node == "n2"
    world.settle()
    assert planned == {"n2"}
    assert world.status()["nodes"] == {"total": 4, "ready": 3, "progressing": 0, "waiting": 0, "failed": 1}
    assert world.status()["gpus"] == 24


def test_a_warning_about_some_resting_nodes_names_each_of_them():
    world, toolkit = World(), {"nvidia.com/gpu.deploy.container-toolkit": "true"}
    for name, labels in {"n1": {}, "n2": toolkit, "n3": toolkit}.items():
        world.add_node(name, **labels)
    spec = {"devicePlugin": {"enabled": False}, "cdi": {"enabled": True}, "toolkit": {"enabled": True}}
    world.put({"apiVersion": "nvidia.com/v1", "kind": "ClusterPolicy", "metadata": {"name": "policy"}, "spec": spec})
    world.declare({"workload": "container"}).settle()
    result = world.reconciler.reconcile(snapshot_of(world.objects, world.now), {})
    assert "on n2, n3" in str(result.summaries["a"].warnings)
