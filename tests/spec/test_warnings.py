import pytest

from gpu_fabric.spec import ClusterSpec, SpecError
from gpu_fabric.spec.warnings import status_line, warning_lines
from tests.spec.declarations import DRA, SHARED, pool, vm

H100 = {"devices": {"ids": ["10de:2330"]}}


def lines(*pools, **keys):
    named = [{"name": f"p{n}", "nodeSelector": {"pool": str(n)}} | each for n, each in enumerate(pools)]
    cluster = ClusterSpec.parse({"image": "i", "pools": named, **keys})
    return warning_lines(cluster.warnings(), cluster.accept_warnings)


def test_a_warning_that_several_pools_earn_is_said_once_with_its_name():
    (line,) = lines(H100, SHARED, H100)
    assert line.startswith("pools[0].fabricManager.mode")
    assert line.endswith("; likewise in pools[2] [part-of-a-board]")


@pytest.mark.parametrize("keys", [H100, {"fabricManager": {}}])
def test_those_who_mean_passthrough_on_a_board_can_silence_it_either_way(keys):
    assert len(lines(keys)) == 1
    assert lines(keys, acceptWarnings=["Part-of-a-Board"]) == lines(keys | {"wholeBoard": True}) == []


def test_a_warning_without_a_name_of_its_own_goes_by_its_key():
    talos = {"nodeImage": {"os": "talos"}}
    assert any(line.endswith("[node-image-version]") for line in lines(talos))
    assert len(lines(talos, acceptWarnings=["node-image-version"])) == len(lines(talos)) - 1


def test_a_warning_of_a_status_goes_by_its_reason():
    warning = "node a, b and 3 more: PartOfABoard: in mode full-passthrough: so"
    assert status_line(warning, []) == f"{warning} [part-of-a-board]"
    assert status_line(warning, ["part-of-a-board"]) is None
    assert status_line("node a: Some cards differ.", ["some"]) == "node a: Some cards differ."


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"workload": "container"}, "offers none of this pool's GPUs to VMs"),
        (SHARED | {"containerGpus": 4}, "containerGpus keeps part"),
        ({"devices": {"count": 4}}, "does not take the 8 GPUs"),
        ({"devices": {"ids": ["10de:1eb8"]}}, "the T4 is on no board"),
        (DRA, "passes no NVSwitch through"),
        (SHARED | {"devicePlugin": {"partitions": [4, 4]}}, "has no partition of 8"),
    ],
)
def test_whole_board_is_refused_where_it_could_admit_no_vm(keys, cause):
    with pytest.raises(SpecError, match=f"wholeBoard = true: could admit no VM, since .*{cause}"):
        pool(wholeBoard=True, **keys)


def test_whole_board_is_refused_beside_classes_that_it_cannot_guard():
    with pytest.raises(SpecError, match="wholeBoard = true: cannot be enforced"):
        pool(wholeBoard=True, **SHARED | DRA | {"dra": {"enabled": True, "standardDeviceClasses": True}})


def test_a_vm_on_part_of_a_whole_board_fails_at_preview():
    with pytest.raises(SpecError, match="write gpus: 8 and nvswitches: 6"):
        vm(pool(wholeBoard=True, devices={"ids": ["10de:20b2"]}), gpus=8, nvswitches=4)
    assert vm(pool(wholeBoard=True, **SHARED), gpus=8).gpus == 8


@pytest.mark.parametrize(
    ("quotas", "message"),
    [
        ([{"namespace": "a", "gpus": {"p1": 1}}], "gpus.p1: is no pool; the pools are p0"),
        ([{"namespace": "a", "gpus": {}}] * 2, r"also has quotas\[0\]"),
        ([{"namespace": "a", "gpus": {"p0": -1}}], "greater than or equal to 0"),
        ([{"namespace": "a", "gpus": {}, "sizes": []}], "is empty; list at least one"),
    ],
)
def test_a_wrong_quota_is_refused(quotas, message):
    with pytest.raises(SpecError, match=message):
        lines({}, quotas=quotas)
