"""A DRA pod that the agent has found on the root of a driver container that has ended."""

from gpu_fabric.spec import names
from tests.controller.test_upgrades import BOTH_DRIVERS, uids
from tests.controller.world import World


def report(world, node, phase, reason, message=""):
    world.silent.add(node)
    world.objects["GpuNode"][node]["status"] |= {"phase": phase, "reason": reason, "message": message}
    return world.settle()


def test_it_is_replaced_once_when_the_agent_names_it_and_new_pods_stay_away_until_then():
    world = World("n1").declare(BOTH_DRIVERS).settle()
    (stale,), driver = uids(world, "dra-driver"), uids(world, "driver")
    report(world, "n1", "Blocked", "DriverRootStale")
    assert (uids(world, "dra-driver"), world.taints("n1")) == ({stale}, [names.DRAINING_TAINT])
    assert world.status()["nodes"]["waiting"] == 1

    world.declare(BOTH_DRIVERS | {"paused": True})
    assert uids(report(world, "n1", "Converging", "DraRestarting", f"UID {stale}, is"), "dra-driver") == {stale}
    world.declare(BOTH_DRIVERS).settle()  # the report outlasts the pod
    world.silent.clear()
    assert (world.settle().status()["phase"], world.taints("n1"), uids(world, "driver")) == ("Ready", [], driver)
    assert [each.uid for each in world.writes if each.verb == "delete"] == [stale]


def test_it_does_not_queue_behind_a_node_that_waits_for_its_vms():
    world = World("n1", "n2").declare(BOTH_DRIVERS).settle()
    world.silent.add("n1")
    world.objects["GpuNode"]["n1"]["metadata"]["annotations"][names.CHANGING_ANNOTATION] = "paced"
    report(world, "n1", "Blocked", "DriverRootStale")
    stale = world.pods("n2", "dra-driver")[0]["metadata"]["uid"]
    assert stale not in uids(report(world, "n2", "Converging", "DraRestarting", f"UID {stale}, is"), "dra-driver")
