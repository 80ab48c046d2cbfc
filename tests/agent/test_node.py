"""One host's convergence, on simulated hardware and the lab's kubelet."""

import pytest

from gpu_fabric.agent import loop
from gpu_fabric.spec import SpecError
from tests.agent.rig import BASE, pool

BAD_GPU = "0000:1b:00.0"


@pytest.mark.parametrize(
    ("machine", "gpus", "functions"), [("hgx-a100", 8, 14), ("hgx-h100", 8, 12), ("hgx-b200", 8, 12), ("gh200", 1, 1)]
)
def test_each_machine_converges_in_order(make_node, machine, gpus, functions):
    node = make_node(machine)
    seen = node.settle(pool(None))
    assert list(seen.steps) == [
        "HealthChecked",
        "HostReady",
        "SolePublisher",
        "FabricReady",
        "Bound",
        "Validated",
        "Published",
    ]
    assert (seen.phase, seen.offered[BASE]) == ("Ready", gpus)
    assert sum("vfio" in (driver or "") for driver in node.host.drivers().values()) == functions


def test_a_release_undoes_the_steps_backwards(node):
    before = node.host.drivers()
    node.serve(pool())
    node.release()
    assert list(node.seen.steps) == ["Drained", "Withdrawn", "Restored", "FabricReleased"]
    assert (node.host.drivers(), node.seen.offered) == (before, {})


def test_a_badly_grouped_card_fails_the_node_and_is_not_touched(make_node):
    node = make_node("desktop")
    before = node.host.drivers()
    seen = node.settle(pool(None, {"devices": {"addresses": ["06:00.0"], "allowBootDisplay": True}}))
    assert (seen.phase, seen.obstacle.reason) == ("Failed", "ForeignDevice")
    assert node.host.drivers() == before


def test_a_failing_card_leaves_the_others_offered_and_is_not_reset_in_a_tight_loop(node):
    node.host.fail_probe(BAD_GPU, "vfio-pci")
    seen = node.settle(pool(None))
    assert (seen.phase, seen.obstacle.reason, seen.offered[BASE]) == ("Failed", "MoveFailed", 7)
    for _ in range(5):  # by now the delay is over a minute
        writes = node.host.writes()
        node.clock.skip(300)
        node.run_pass(pool(None))
        assert node.host.writes() != writes
    writes = node.host.writes()
    node.clock.skip(30)
    assert (node.run_pass(pool(None)).reason, node.host.writes()) == ("MoveFailed", writes)


def test_in_shared_mode_a_gpu_that_cannot_bind_costs_only_itself_and_its_partitions(node):
    node.host.fail_probe(BAD_GPU, "vfio-pci")
    seen = node.settle(pool())
    assert (seen.obstacle.reason, seen.steps["Published"].reason) == ("MoveFailed", "Published")
    assert seen.offered == {f"{BASE}-x1": 7, f"{BASE}-x2": 6, f"{BASE}-x4": 4}
    granted = [node.grant(f"vm-{size}", size) for size in (4, 2, 1)]
    assert node.nvidia.active() == sorted(granted)
    others = [gpu.address for gpu in node.host.layout.gpus if gpu.address != BAD_GPU]
    assert sorted(address for number in granted for address in node.nvidia.partitions()[number]) == others


def test_a_wait_for_the_kubelet_ends_in_a_failure_that_says_where_to_look(make_node):
    node = make_node("gh200")
    node.kubelet.stop()
    assert node.run_pass(pool(None)).state == "working"
    node.clock.skip(120)
    outcome = node.run_pass(pool(None))
    assert (outcome.state, "/var/lib/kubelet" in outcome.message) == ("failed", True)


def test_a_pool_that_cannot_be_read_is_never_served_but_is_released(make_node):
    node = make_node("gh200")
    before = node.host.drivers()
    node.serve(pool(None))
    later = {"pool": pool(None).to_data() | {"keyOfALaterVersion": 1}}
    with pytest.raises(SpecError):
        loop._understood(later | {"intent": "Serve"})
    node.release(loop._understood(later | {"intent": "Release"}).pool)
    assert node.host.drivers() == before
