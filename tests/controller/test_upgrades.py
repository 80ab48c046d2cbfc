"""A new release beside the pods of the one before."""

import json

import pytest

from gpu_fabric.fabric import scripts
from gpu_fabric.manifests.common import revision_of
from gpu_fabric.manifests.installation import crds
from gpu_fabric.manifests.publishers import dra
from tests.controller.world import World, merged, rendered_anew

NODES = ("n1", "n2", "n3")
# It stands for a key that only the new release knows. Changing it needs no drain.
NEW_KEY = {"nodeImage": {"os": "ubuntu"}}
DRIVER = {"version": "595.91.07", "os": "ubuntu24.04"}
BOTH_DRIVERS = {
    "fabricManager": {"mode": "shared-nvswitch", "driver": DRIVER},
    "devicePlugin": {"enabled": False},
    "dra": {"enabled": True},
}


def uids(world, *components):
    return {pod["metadata"]["uid"] for node in world.objects["Node"] for pod in world.pods(node, *components)}


@pytest.fixture
def old_agents():
    world = World(*NODES).declare({}).settle()
    old = revision_of(world.pods("n1", "agent")[0])
    world.understands = lambda agent, pool: revision_of(agent) != old or "nodeImage" not in pool
    return world


def settle_without_refusals(world):
    def invariant():
        assert "SpecNotUnderstood" not in str(world.objects["GpuNode"])
        assert len(world.unavailable()) <= 1

    return world.settle(invariant)


def most_replaced_at_once(world):
    seen = [uids(world, "agent")]
    world.settle(lambda: seen.append(uids(world, "agent")))
    return max(len(seen[index] - after) for index, after in enumerate(seen[1:]))


def test_a_new_key_reaches_each_node_after_its_new_agent(old_agents):
    world = settle_without_refusals(old_agents.declare(NEW_KEY, image="image:2"))
    assert [world.spec(node)["pool"]["nodeImage"]["os"] for node in NODES] == ["ubuntu"] * 3
    assert world.status()["phase"] == "Ready"


def test_a_paused_pool_keeps_its_old_agents_and_the_spec_that_they_know(old_agents):
    before = uids(old_agents, "agent")
    world = settle_without_refusals(old_agents.declare(NEW_KEY | {"paused": True}, image="image:2"))
    assert (uids(world, "agent"), world.status()["nodes"]["waiting"]) == (before, 3)


def test_an_old_agent_that_was_unreachable_during_the_upgrade_hears_of_no_new_key(old_agents):
    old_agents.set_ready("n1", False)
    world = old_agents.declare(NEW_KEY, image="image:2").settle()
    assert "nodeImage" not in world.spec("n1")["pool"]
    world.set_ready("n1", True)
    assert settle_without_refusals(world).status()["nodes"]["ready"] == 3


def test_a_gpu_node_is_not_made_anew_for_an_old_agent(old_agents):
    world = settle_without_refusals(old_agents.declare(NEW_KEY | {"paused": True}, image="image:2"))
    del world.objects["GpuNode"]["n1"]
    assert settle_without_refusals(world).objects["GpuNode"]["n1"]["status"]["phase"] == "Ready"


def test_agents_that_already_refuse_their_spec_are_still_replaced_in_turn(old_agents):
    """As when a tag was moved, and only the controller has restarted since."""
    world = old_agents.declare(NEW_KEY).settle()
    assert world.status()["nodes"]["failed"] == 3
    assert most_replaced_at_once(world.declare(NEW_KEY | {"paused": True}, image="image:2")) == 0
    assert most_replaced_at_once(world.declare(NEW_KEY, image="image:2")) == 1
    assert world.status()["phase"] == "Ready"


def test_a_downgrade_that_meets_a_later_key_is_paced_and_waits_for_vms():
    world = World(*NODES).declare({}, image="image:2").settle()
    later = revision_of(world.pods("n1", "agent")[0])
    world.understands = lambda agent, pool: revision_of(agent) == later or "laterKey" not in pool
    for gpu_node in list(world.objects["GpuNode"].values()):
        world.put(merged(gpu_node, {"spec": {"pool": {"laterKey": 1}}}))
    world.vms["n1"] = ["tenant/vm"]
    assert most_replaced_at_once(world.declare({"paused": True})) == 0
    unavailable = []
    world.declare({}).settle(lambda: unavailable.append(len(world.unavailable())))
    assert (max(unavailable), world.status()["nodes"]["ready"], world.intents["n1"]) == (1, 2, ["Serve", "Drain"])


def test_no_crd_has_a_default():
    """The API server would add it to every stored object at once, for old agents to read."""
    assert '"default":' not in json.dumps(crds.definitions())


@pytest.fixture
def edited(monkeypatch):
    """Nodes with a driver and a DRA driver, and then a release that has edited the pods of both."""
    world = World("busy", "idle").declare(BOTH_DRIVERS).settle()
    world.vms["busy"] = ["tenant/vm"]
    monkeypatch.setattr(scripts, "CONTAINER_START", f"# A comment.\n{scripts.CONTAINER_START}")
    monkeypatch.setattr(dra, "_HEALTH_PORT", 51517)
    with rendered_anew():
        yield world.settle()


def test_an_edit_of_our_scripts_and_templates_drains_no_node_and_replaces_no_driver(edited):
    before = uids(edited, "driver", "dra-driver")
    world = edited.declare(BOTH_DRIVERS, image="image:2").settle()
    for pod in world.pods("idle", "driver", "dra-driver"):
        daemon_set = world.objects["DaemonSet"][pod["metadata"]["labels"]["app.kubernetes.io/name"]]
        assert revision_of(pod) != revision_of(daemon_set)
    assert (uids(world, "driver", "dra-driver"), len(before)) == (before, 4)
    assert (world.intents, world.status()["phase"]) == ({"busy": ["Serve"], "idle": ["Serve"]}, "Ready")


@pytest.mark.parametrize("component", ["driver", "dra-driver"])
def test_an_edit_reaches_a_pod_that_cannot_start_unless_the_pool_is_paused(edited, component):
    before = uids(edited, "driver", "dra-driver")
    (pod,) = edited.pods("idle", component)
    pod["status"] = {"containerStatuses": [{"state": {"waiting": {"reason": "CrashLoopBackOff"}}}]}
    assert uids(edited.declare(BOTH_DRIVERS | {"paused": True}).settle(), "driver", "dra-driver") == before
    world = edited.declare(BOTH_DRIVERS).settle()
    assert before - uids(world, "driver", "dra-driver") == {pod["metadata"]["uid"]}
    assert (world.intents["idle"], world.status()["phase"]) == (["Serve"], "Ready")


def test_pull_settings_drain_no_node():
    world = World("n1").declare(BOTH_DRIVERS).settle()
    before = uids(world, "driver", "dra-driver")
    world.declare(BOTH_DRIVERS, imagePullSecrets=["mirror"], imagePullPolicy="Always").settle()
    assert (uids(world, "driver", "dra-driver"), world.intents["n1"]) == (before, ["Serve"])


@pytest.mark.parametrize(
    ("component", "change"),
    [
        ("driver", {"fabricManager": {"driver": {"version": "610.57.04"}}}),
        ("driver", {"fabricManager": {"driver": {"kernelModuleType": "open"}}}),
        ("driver", {"fabricManager": {"logLevel": "error"}}),
        ("dra-driver", {"dra": {"image": "mirror.example.com/dra:v0.5.0"}}),
        ("dra-driver", {"dra": {"driverRoot": "/opt/nvidia"}}),
        ("dra-driver", {"dra": {"featureGates": {"TimeSlicingSettings": True}}}),
    ],
)
def test_a_changed_setting_replaces_the_pod_once_its_vms_have_ended(component, change):
    world = World("n1").declare(BOTH_DRIVERS).settle()
    before = uids(world, component)
    world.vms["n1"] = ["tenant/vm"]
    assert uids(world.declare(merged(BOTH_DRIVERS, change)).settle(), component) == before
    del world.objects["GpuNode"]["n1"]  # the pod itself must say what it was started with
    assert uids(world.settle(), component) == before
    world.vms.clear()
    assert uids(world.settle(), component).isdisjoint(before)
    assert world.status()["phase"] == "Ready"
