"""Taints that the kubelet or the API server would refuse, wherever a user can write one."""

import pytest

from gpu_fabric.node_image import aws, render
from gpu_fabric.spec import SpecError
from tests.node_image.helpers import pool, refusal


def bottlerocket(taints):
    table = {}
    for key, value, effect in taints:
        table.setdefault(key, []).append(f"{value}:{effect}")
    return render(pool("bottlerocket"), {"settings": {"kubernetes": {"node-taints": table}}})


def texts(taints):
    return [f"{key}={value}:{effect}".removesuffix(":") for key, value, effect in taints]


def objects(taints):
    return {"registerWithTaints": [dict(zip(("key", "value", "effect"), taint, strict=True)) for taint in taints]}


def nodeadm_flag(taints):
    return render(
        pool("al2023"), {"spec": {"kubelet": {"flags": [f"--register-with-taints={','.join(texts(taints))}"]}}}
    )


def nodeadm_config(taints):
    return render(pool("al2023", {"startupTaint": False}), {"spec": {"kubelet": {"config": objects(taints)}}})


def talos_machine(taints):
    return render(pool("talos-1.13"), {"machine": {"kubelet": {"extraConfig": objects(taints)}}})


def talos_document(taints):
    return render(pool("talos-1.14"), {"kind": "KubeletConfig", "config": objects(taints)})


def talos_flag(taints):
    theirs = {"kind": "KubeletConfig", "extraArgs": {"register-with-taints": ",".join(texts(taints))}}
    return render(pool("talos-1.14", {"startupTaint": False}), theirs)


def node_group(taints):
    return aws.managed_node_group(pool("al2023"), "g4dn.metal", taints=texts(taints)).image


PLACES = [bottlerocket, nodeadm_flag, nodeadm_config, talos_machine, talos_document, talos_flag, node_group]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("taints", "expected"),
    [
        ([("a", "b", "")], "is not a taint"),
        ([("a", "b", "noschedule")], "with the effect NoSchedule, PreferNoSchedule or NoExecute"),
        ([("a", "b", "NO_SCHEDULE")], "is not a taint"),
        ([("a b", "c", "NoSchedule")], "is not a taint"),
        ([("a" * 254 + "/b", "c", "NoSchedule")], "is not a taint"),
        ([("a", "b" * 64, "NoSchedule")], "is not a taint"),
        ([("a", "1", "NoSchedule"), ("a", "2", "NoSchedule")], "same key and effect as a=1:NoSchedule"),
    ],
)
def test_a_bad_taint_is_refused(place, taints, expected):
    with pytest.raises(SpecError, match=expected):
        place(taints)


@pytest.mark.parametrize("place", PLACES)
def test_one_key_may_have_two_effects_and_no_value(place):
    text = place([("example.com/a", "", "NoExecute"), ("example.com/a", "b", "PreferNoSchedule")]).text
    assert (text.count("NoExecute"), text.count("PreferNoSchedule")) == (1, 1)


def test_bottlerockets_own_forms():
    table = "[settings.kubernetes.node-taints]\n"
    assert "whole key and its values in quotes" in refusal(
        pool("bottlerocket"), table + 'example.com = ["x:NoSchedule"]'
    )
    assert 'write it like "example.com/gpu" = [' in refusal(pool("bottlerocket"), table + 'b = ["x"]')
    settings = render(pool("bottlerocket"), table + 'b = "x:NoSchedule"').data["settings"]
    assert settings["kubernetes"]["node-taints"]["b"] == "x:NoSchedule"


def test_the_taints_argument_takes_none_one_or_a_repeat():
    def keys(taints):
        return [each["key"] for each in aws.managed_node_group(pool("al2023"), "g7.metal", taints=taints).image.taints]

    assert keys(None) == ["gpu-fabric.io/not-ready"]
    assert keys("a:NoExecute") == keys(["a:NoExecute", " a:NoExecute"]) == ["a", "gpu-fabric.io/not-ready"]
    for wrong in (5, [None], [{"key": "a"}]):
        with pytest.raises(SpecError, match="is not a taint"):
            keys(wrong)
