"""Cordoned and retired GPUs, from a Node's annotations to its GpuNode."""

import pytest

from gpu_fabric.api import cordons
from gpu_fabric.api.gpu_node import LONGEST_NOTE, MOST_LISTED, GpuNodeSpec
from gpu_fabric.spec import names
from tests.controller.world import World

CORDON, RETIRE = names.CORDON_ANNOTATION_PREFIX, names.RETIRED_ANNOTATION_PREFIX
GPU = "0000:3b:00.0"
KEY = f"{CORDON}0000-3b-00.0"
COPIED = [{"address": GPU, "reason": "Xid 79"}]


@pytest.fixture
def world():
    return World("n1").declare({}).settle()


@pytest.mark.parametrize("spelling", ["0000-3b-00.0", "3B-00.0", "00000000-3B-00.0"])
def test_any_spelling_names_the_same_gpu(spelling):
    assert cordons.read(CORDON, {CORDON + spelling: "why"}) == ({GPU: "why"}, [])
    assert cordons.key_for(CORDON, spelling.replace("-", ":")) == KEY


def test_they_are_copied_and_lifted_and_the_node_stays_ready_meanwhile(world):
    before, written = world.spec("n1"), len(world.writes)
    world.silent.add("n1")  # so that its report is about an earlier generation throughout
    world.annotate("n1", {KEY: "Xid 79"})
    world.step()
    world.annotate("n1", {f"{RETIRE}0000-5d-00.0": ""})
    assert world.settle().spec("n1") == before | {
        "cordons": COPIED,
        "retired": [{"address": "0000:5d:00.0", "reason": ""}],
    }
    world.annotate("n1", {KEY: None, f"{RETIRE}0000-5d-00.0": None})
    assert world.settle().spec("n1") == before
    assert [write.kind.name for write in world.writes[written:]] == ["GpuNode"] * 3


def test_a_report_from_before_a_change_of_intent_does_not_count_after_a_cordon(world):
    world.silent.add("n1")
    world.declare({"devices": {"ids": ["10de:2330"]}}).settle()
    world.objects["GpuNode"]["n1"]["status"]["phase"] = "Idle"
    world.annotate("n1", {KEY: "Xid 79"})
    assert (world.settle().spec("n1")["intent"], world.spec("n1")["cordons"]) == ("Drain", COPIED)


@pytest.mark.parametrize("held", ["paused", "frozen", "draining", "unreachable"])
def test_nothing_holds_a_cordon_back(world, held):
    world.vms["n1"] = ["tenant/vm"]
    world.set_ready("n1", held != "unreachable")
    keys = {"paused": held == "paused", "devices": {"ids": ["10de:2330"]}}
    world.declare(keys, image="image:2", only=["GpuPool"] if held == "frozen" else None).settle()
    world.annotate("n1", {KEY: "Xid 79"})
    world.step()
    assert (world.spec("n1")["intent"] == "Drain", world.spec("n1")["cordons"]) == (held == "draining", COPIED)
    world.vms.clear()
    world.set_ready("n1", True)
    world.declare(keys | {"paused": False}, image="image:2").settle(lambda: world.spec("n1")["cordons"])
    assert "ids" in world.spec("n1")["pool"]["devices"]


def test_bad_annotations_are_a_warning_and_the_good_ones_count(world):
    many = {f"{CORDON}0000-{bus:02x}-00.0": "" for bus in range(0x40, 0x40 + MOST_LISTED)}
    world.annotate("n1", many | {KEY: "line one\r\n" + "x" * 1000, f"{RETIRE}gpu3": ""})
    spec = GpuNodeSpec.parse(world.settle().spec("n1"))
    assert (len(spec.cordons), spec.retired) == (MOST_LISTED, ())
    assert spec.cordons[0].reason == "line one ".ljust(LONGEST_NOTE - 1, "x") + "…"
    (warning,) = world.status()["warnings"]
    assert warning.startswith(f"node n1: InvalidCordon: the annotation {CORDON}0000-7f-00.0")
    assert (f"{RETIRE}gpu3" in warning, world.status()["phase"]) == (True, "Ready")


def test_a_new_gpu_node_has_them_from_the_start(world):
    world.annotate("n1", {KEY: "Xid 79"})
    del world.settle().objects["GpuNode"]["n1"]
    world.step()
    assert world.spec("n1")["cordons"] == COPIED


def test_a_node_that_registers_again_gets_them_back_and_can_lift_them(world):
    world.annotate("n1", {KEY: "Xid 79"})
    del world.settle().objects["Node"]["n1"]
    world.settle().add_node("n1")
    world.settle(lambda: world.spec("n1")["cordons"])
    assert world.objects["Node"]["n1"]["metadata"]["annotations"][KEY] == "Xid 79"
    world.annotate("n1", {KEY: None})
    assert "cordons" not in world.settle().spec("n1")


def test_they_go_with_the_pods_of_a_node_that_stays_away(world):
    world.annotate("n1", {KEY: "Xid 79"})
    del world.settle().objects["Node"]["n1"]
    world.objects["Pod"].clear()
    assert world.settle().objects["GpuNode"] == {}


def test_an_agent_of_the_first_release_hears_of_none_until_it_is_replaced(world):
    del world.pods("n1", "agent")[0]["metadata"]["annotations"][names.KNOWS_CORDONS_ANNOTATION]
    world.annotate("n1", {KEY: "Xid 79"})
    assert world.declare({"paused": True}, image="image:2").settle().spec("n1").keys() == {"pool", "intent"}
    assert f"node n1: CordonPending: its agent is too old to cordon or retire {GPU}" in str(world.status()["warnings"])
    assert world.declare({}, image="image:2").settle().spec("n1")["cordons"] == COPIED
