"""A node that has failed for one GPU, and offers the other seven."""

import pytest

from gpu_fabric.spec import names
from tests.controller.world import World

SHARED = {"mode": "shared-nvswitch"}


class Failing(World):
    def __init__(self, offered, *nodes):
        super().__init__(*nodes)
        self._offered = offered
        self.fails = lambda *_: True

    def _run_agent(self, node):
        super()._run_agent(node)
        gpu_node = self.objects["GpuNode"].get(node, {})
        if "status" in gpu_node and gpu_node["spec"]["intent"] == "Serve":
            gpu_node["status"]["offered"] = {"gpu-fabric.io/a-x1": self._offered}


@pytest.mark.parametrize(("offered", "taints"), [(7, []), (0, [names.STARTUP_TAINT])])
def test_its_start_up_taint_is_lifted_if_it_offers_anything(offered, taints):
    world = Failing(offered, "n1")
    world.objects["Node"]["n1"]["spec"]["taints"] = [{"key": names.STARTUP_TAINT, "effect": "NoSchedule"}]
    world.declare({"fabricManager": SHARED}).settle()
    assert list(world.taints("n1")) == taints


@pytest.mark.parametrize(("offered", "draining"), [(7, 1), (0, 3)])
def test_it_keeps_to_max_unavailable_if_it_offers_anything(offered, draining):
    nodes = ("n1", "n2", "n3")
    world = Failing(offered, *nodes)
    world.vms |= {node: ["tenant/vm"] for node in nodes}
    world.declare({"fabricManager": SHARED}).settle()
    world.declare({"fabricManager": SHARED | {"logLevel": "info"}}).settle()
    assert [world.spec(node)["intent"] for node in nodes].count("Drain") == draining
