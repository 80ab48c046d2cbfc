"""What a plan says, held to what the controller then does."""

import random

import click
import pytest

from gpu_fabric.insight.cluster import Cluster
from gpu_fabric.insight.impact import changed_pools, impact_of
from gpu_fabric.insight.impact_text import impact_text
from gpu_fabric.insight.presenting import as_data
from gpu_fabric.manifests.cluster import render, whole_pool
from gpu_fabric.manifests.common import revision_of
from gpu_fabric.manifests.pool import dra_driver_objects
from gpu_fabric.spec import ClusterSpec, SpecError
from gpu_fabric.spec.standalone import StandalonePool
from tests.controller.world import World, snapshot_of
from tests.spec.declarations import DRA, OWN_DRA, SHARED

VM = "team/virt-launcher-big-model-x7k2p"
PLACES = {"n1": "a", "n2": "a", "n3": "b", "n4": "c"}


def world_of(*pools, **keys):
    world = World()
    for node, label in PLACES.items():
        world.add_node(node, pool=label)
    return world.declare(*pools, **keys).settle()


def objects_of(*pools, image="image:1", **keys):
    pools = [{"name": "a", "nodeSelector": {"pool": "a"}} | pool for pool in pools]
    return render(ClusterSpec.parse({"image": image, "pools": pools, **keys}))


def live(world):
    return snapshot_of(world.objects, world.now, brief=True)


def planned(world, *pools, **keys):
    return impact_of(Cluster(live(world)), objects_of(*pools, **keys))


@pytest.fixture(scope="module")
def busy():
    world = world_of(SHARED)
    world.vms["n2"] = [VM, "team/job"]
    return world.settle()


def test_a_mistyped_selector_names_the_nodes_and_the_vm_that_it_waits_for(busy):
    impact = planned(busy, SHARED | {"nodeSelector": {"pool": "aa"}})
    assert impact_text(impact).splitlines() == [
        "Pool a is updated, 1 node(s) at a time.",
        "  2 released (drained, and then undone): n1 (leaves), n2 (leaves)",
        "  No node is left in it: check its nodeSelector.",
        "  n2 waits for team/job, VM team/big-model",
    ]
    assert as_data(impact)["pools"][0]["nodes"][1] == {
        "name": "n2",
        "effect": "released",
        "poolBefore": "a",
        "poolAfter": None,
        "waitsFor": [{"name": "team/job", "vm": None}, {"name": VM, "vm": "team/big-model"}],
    }


@pytest.mark.parametrize(
    ("pool", "keys", "effect"),
    [
        ({"fabricManager": {"mode": "shared-nvswitch", "logLevel": "info"}}, {}, "released"),
        (SHARED | {"devicePlugin": {"partitions": [4, 4]}}, {}, "drained"),
        (SHARED | {"containerGpus": 4}, {}, "resplit"),
        (SHARED, {"image": "image:2"}, "restarted"),
        (SHARED | {"maxFailed": 3}, {}, "untouched"),
    ],
)
def test_each_cost_has_its_effect_and_only_a_wait_names_a_vm(busy, pool, keys, effect):
    impact = planned(busy, pool, **keys)
    assert [node.effect for node in impact.pools[0].nodes] == [effect, effect]
    assert ("big-model" in impact_text(impact)) == impact.disruptive == (effect not in ("restarted", "untouched"))


def test_a_node_that_stays_in_its_pool_is_said_to_come_back(busy):
    impact = planned(busy, {"fabricManager": {"mode": "shared-nvswitch", "logLevel": "info"}})
    assert "  2 released (drained, undone, and then set up anew): n1, n2" in impact_text(impact).splitlines()


def test_the_same_declaration_changes_no_pool_and_needs_no_node_read(busy):
    assert changed_pools(live(busy), objects_of(SHARED)) == set()
    assert impact_text(planned(busy, SHARED)) == "No pool changes."


def test_a_dropped_pool_is_deleted_and_one_of_another_stack_is_left_alone():
    world = world_of({})
    theirs = StandalonePool.parse({"name": "b", "nodeSelector": {"pool": "b"}})
    world.put(whole_pool(theirs, theirs)[-1])
    assert [(pool.name, pool.change) for pool in planned(world.settle()).pools] == [("a", "deleted")]


def test_the_update_that_lets_a_waiting_change_go_on_has_its_plan():
    def declared(**keys):
        whole = StandalonePool.parse({"name": "b", "nodeSelector": {"pool": "b"}} | OWN_DRA | keys)
        bare = whole.model_copy(update={"dra": None})
        return whole_pool(bare, bare), list(dra_driver_objects(whole, whole, inline=False).values())

    world, (pool, dra_driver) = world_of(), declared(**SHARED)
    for objects in (*declared(), pool):
        for obj in (each for each in objects if each["kind"] in world.objects):
            known = world.objects[obj["kind"]].get(obj["metadata"]["name"], {"metadata": {}})
            world.put(known | obj | {"metadata": known["metadata"] | obj["metadata"]})
        world.settle()
    (impact,) = impact_of(Cluster(live(world)), dra_driver).pools
    assert [(node.name, node.effect) for node in impact.nodes] == [("n3", "released")]


def test_a_paused_pool_and_a_node_of_the_gpu_operators_are_said_to_be_so():
    world = world_of({})
    world.add_node("n5", pool="b", **{"nvidia.com/gpu.deploy.driver": "true"})
    impact = planned(world, SHARED | {"paused": True}, {"name": "b", "nodeSelector": {"pool": "b"}})
    assert "Pool a is updated, once it is no longer paused." in impact_text(impact)
    assert [(node.name, node.effect) for node in impact.pools[1].nodes] == [("n3", "set-up"), ("n5", "taken-over")]


def test_a_holders_name_cannot_steer_the_terminal():
    world = world_of({})
    world.vms["n1"] = ["\x1b[2Jevil\nPool z"]
    text = impact_text(planned(world.settle(), SHARED))
    assert (click.unstyle(text), text.count("\nPool")) == (text, 0)


CHOICES = [
    [{}, {}, {"workload": "kata"}, {"workload": "container"}],
    [{}, {}, DRA, OWN_DRA, {"devicePlugin": {"partitions": [4, 4]}}, {"devicePlugin": {"version": "v0.19.0"}}],
    [
        {},
        SHARED,
        {"fabricManager": {"mode": "shared-nvswitch", "logLevel": "info"}},
        {"fabricManager": {"mode": "shared-nvswitch", "driver": {"image": "driver:1"}}},
        {"fabricManager": {"mode": "shared-nvswitch", "driver": {"image": "driver:2"}}},
    ],
    [{}, {}, {"devices": {"count": 8}}, {"devices": {"ids": ["10de:2330"]}}, {"maxUnavailable": 2}],
]
CLUSTERS = [{}, {}, {"image": "image:2"}, {"registryMirror": "mirror.example.com"}, {"kubeletDir": "/k0s/kubelet"}]


def random_pair(rng):
    """Two valid declarations, of which the second has most keys of the first."""

    def declaration(picks):
        pools = [
            {"name": name, "nodeSelector": {"pool": label}} | {k: v for part in parts for k, v in part.items()}
            for name, (label, *parts) in zip("ab", picks[:2], strict=True)
            if label
        ]
        return pools, picks[2][0]

    options = [[["a", "a", "a", "b", "z"], *CHOICES], [["b", "b", "c", "a", None], *CHOICES], [CLUSTERS]]
    while True:
        first = [[rng.choice(each) for each in part] for part in options]
        second = [
            [rng.choice(each) if rng.random() < 0.3 else old for each, old in zip(part, picks, strict=True)]
            for part, picks in zip(options, first, strict=True)
        ]
        pair = declaration(first), declaration(second)
        try:
            return [objects_of(*pools, **keys) for pools, keys in pair] and pair
        except SpecError:
            continue


def what_happens(world, pools, keys):
    """Applies a declaration as Pulumi would, and tells from the agents' side what each node went through."""

    def pods():
        return {node: {pod["metadata"]["uid"] for pod in world.pods(node, "agent")} for node in PLACES}

    def rolled(node):  # Kubernetes replaces these pods itself, which this world leaves out
        plugins = [
            (pod, pod["metadata"]["labels"]["app.kubernetes.io/name"]) for pod in world.pods(node, "device-plugin")
        ]
        return any(revision_of(pod) != revision_of(world.objects["DaemonSet"][name]) for pod, name in plugins)

    before, members, world.intents = pods(), set(world.objects["GpuNode"]), {}
    world.declare(*pools, **keys)
    declared = {(obj["kind"], obj["metadata"]["name"]) for obj in objects_of(*pools, **keys)}
    for kind in ("GpuPool", "FabricManagerPolicy", "DraDriver", "DaemonSet"):
        for name in [name for name in world.objects[kind] if (kind, name) not in declared]:
            world.delete(kind, name)
    world.settle()
    effects = {}
    for node, intents in world.intents.items():
        if node not in members:
            effects[node] = "set-up"
        elif "Release" in intents or "Drain" in intents:
            effects[node] = "released" if "Release" in intents else "drained"
        elif pods()[node] != before[node] or rolled(node):
            effects[node] = "restarted"
    return effects


@pytest.mark.parametrize("seed", [0, *(pytest.param(each, marks=pytest.mark.slow) for each in range(1, 12))])
def test_the_plan_is_what_the_controller_then_does(seed):
    rng, seen = random.Random(seed), set()
    for _ in range(12):
        (pools, keys), (new_pools, new_keys) = random_pair(rng)
        world = world_of(*pools, **keys)
        impact = planned(world, *new_pools, **new_keys)
        said = {node.name: node.effect for pool in impact.pools for node in pool.nodes if node.effect != "untouched"}
        assert said == what_happens(world, new_pools, new_keys), (pools, keys, new_pools, new_keys)
        seen |= set(said.values())
    assert len(seen) > 1
