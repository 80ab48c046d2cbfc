"""A pool that an earlier release took and this one refuses, in the controller."""

import pytest

from gpu_fabric.controller import resolved
from gpu_fabric.spec.support import table
from tests.controller.world import World, rendered_anew
from tests.spec.declarations import DRA


def talos(version):
    return DRA | {"workload": "container", "nodeImage": {"os": "talos", "version": version}}


@pytest.fixture
def world(monkeypatch):
    with rendered_anew(), monkeypatch.context() as earlier_release:
        earlier_release.setattr(table, "SECTIONS", {})
        served = World("n1").declare(talos("1.12")).settle()
    resolved._check_rules.cache_clear()
    assert served.status()["phase"] == "Ready"
    return served


def test_it_says_why_and_keeps_its_nodes(world):
    before = (world.spec("n1"), world.labels("n1"), world.taints("n1"), world.pods("n1", "agent", "dra-driver"))
    (error,) = world.settle().status()["errors"]
    assert error.startswith('InvalidPool: nodeImage.version = "1.12": ')
    assert (world.spec("n1"), world.labels("n1"), world.taints("n1"), world.pods("n1", "agent", "dra-driver")) == before
    assert world.intents["n1"] == ["Serve"]


def test_it_can_be_changed_with_no_drain(world):
    assert world.settle().declare(talos("1.13")).settle().status()["phase"] == "Ready"
    assert world.intents["n1"] == ["Serve"]


def test_it_can_be_deleted_once_its_workload_has_gone(world):
    world.vms["n1"] = ["tenant/pod"]
    world.settle().delete("GpuPool", "a")
    assert world.settle().pods("n1", "dra-driver")
    del world.vms["n1"]
    assert (world.settle().objects["GpuPool"], world.objects["GpuNode"]) == ({}, {})
    assert world.intents["n1"][-1] == "Release"
