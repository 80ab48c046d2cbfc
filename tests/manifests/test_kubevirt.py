import copy

import pytest
from gpu_fabric.controller.kubevirt import ADDED_ANNOTATION, kubevirt_patch, kubevirt_warnings
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.spec.declarations import SHARED, dra_pool, pool

NIC = {"pciVendorSelector": "15B3:1021", "resourceName": "example.com/nic"}
POOLS = [
    pool("a"),
    pool("b", devices={"ids": ["10de:2330", "10de:2335"]}, **SHARED),
    dra_pool("c"),
    pool("d", workload="kata"),
]
STARTS = [
    {},
    {"configuration": {}},
    {"configuration": {"developerConfiguration": {"featureGates": []}}},
    {"configuration": {"developerConfiguration": {"featureGates": ["Snapshot", "HostDevices"], "useEmulation": True}}},
    {"configuration": {"permittedHostDevices": {}}},
    {"configuration": {"permittedHostDevices": {"pciHostDevices": [NIC], "usb": [{"resourceName": "a.io/key"}]}}},
]


def resource(spec):
    return {
        "metadata": {"name": "kubevirt", "namespace": "kubevirt", "resourceVersion": "7"},
        "spec": copy.deepcopy(spec),
    }


def merged(target, patch):
    """RFC 7386."""
    if not isinstance(patch, dict):
        return copy.deepcopy(patch)
    result = dict(target) if isinstance(target, dict) else {}
    for key, value in patch.items():
        if value is None:
            result.pop(key, None)
        else:
            result[key] = merged(result.get(key), value)
    return result


def converged(live, pools):
    before = copy.deepcopy(live)
    after = merged(live, kubevirt_patch(live, pools) or {})
    assert live == before
    assert kubevirt_patch(after, pools) is None
    return after


def gates(live):
    return live["spec"]["configuration"]["developerConfiguration"]["featureGates"]


def devices(live):
    return live["spec"]["configuration"]["permittedHostDevices"]["pciHostDevices"]


def test_our_entries_follow_the_administrators():
    live = resource(merged(STARTS[5], {"configuration": {"developerConfiguration": {"featureGates": ["Snapshot"]}}}))
    assert kubevirt_patch(live, POOLS)["metadata"]["resourceVersion"] == "7"

    live = converged(live, [pool(devices={"ids": ["10de:2330"]}), dra_pool("other")])

    assert gates(live) == ["Snapshot", "GPUsWithDRA", "HostDevices"]
    assert devices(live) == [
        NIC,
        {"pciVendorSelector": "10DE:2330", "resourceName": "gpu-fabric.io/hgx", "externalResourceProvider": True},
        {"pciVendorSelector": "10DE:FFFF", "resourceName": "gpu-fabric.io/hgx-audio", "externalResourceProvider": True},
        {
            "pciVendorSelector": "10DE:FFFF",
            "resourceName": "gpu-fabric.io/hgx-nvswitch",
            "externalResourceProvider": True,
        },
    ]


def test_a_shared_pool_permits_its_partitions_and_not_its_counter():
    live = converged(resource({}), [pool(**SHARED)])
    assert [entry["resourceName"] for entry in devices(live)] == [f"gpu-fabric.io/hgx-x{size}" for size in (1, 2, 4, 8)]
    assert "developerConfiguration" not in live["spec"]["configuration"]


def test_pools_that_kubevirt_does_not_serve_change_nothing():
    assert kubevirt_patch(resource({}), [pool("a", workload="kata"), dra_pool("b", workload="container")]) is None


@settings(max_examples=60)
@given(st.sampled_from(STARTS), st.lists(st.lists(st.sampled_from(POOLS), max_size=4), max_size=4))
def test_any_history_of_pools_is_undone_exactly(start, history):
    live = resource(start)
    for pools in [*history, []]:
        live = converged(live, pools)
    assert live["spec"] == start
    assert ADDED_ANNOTATION not in live["metadata"].get("annotations", {})


def test_what_an_administrator_adds_later_stays():
    live = converged(resource({}), [pool()])
    devices(live).insert(1, NIC)
    gates(live).extend(["HostDevices", "Snapshot"])

    live = converged(converged(live, [pool()]), [])

    assert (devices(live), gates(live)) == ([NIC], ["HostDevices", "Snapshot"])


def test_an_entry_that_an_administrator_edits_becomes_theirs():
    live = converged(resource({}), [pool()])
    devices(live)[0]["pciVendorSelector"] = "10DE:2330"
    edited = dict(devices(live)[0])

    live = converged(live, [pool()])
    assert len(devices(live)) == 3
    assert devices(converged(live, [])) == [edited]


def test_entries_that_someone_wipes_come_back():
    live = converged(resource({}), [pool()])
    devices(live)[:] = [NIC]
    assert len(devices(converged(live, [pool()]))) == 4


def test_a_disabled_gate_is_respected_and_reported():
    spec = {"configuration": {"developerConfiguration": {"disabledFeatureGates": ["GPUsWithDRA"]}}}
    assert kubevirt_patch(resource(spec), [dra_pool()]) is None
    (warning,) = kubevirt_warnings(resource(spec), dra_pool())
    assert warning.startswith("GateDisabled: KubeVirt kubevirt/kubevirt has GPUsWithDRA in disabledFeatureGates")


def with_gates(*names):
    return resource({"configuration": {"developerConfiguration": {"featureGates": list(names)}}})


def test_graces_gates_are_asked_for_and_never_set():
    gh200 = pool(devices={"ids": ["10de:2342"]})
    live = converged(with_gates("IOMMUFD"), [gh200])
    assert gates(live) == ["IOMMUFD", "HostDevices"]
    (warning,) = kubevirt_warnings(live, gh200)
    assert warning.startswith("GraceGatesMissing: ")
    assert "gates CPUManager, GraceIOVirtualization, PCINUMAAwareTopology, which" in warning
    ready = with_gates("CPUManager", "GraceIOVirtualization", "IOMMUFD", "PCINUMAAwareTopology")
    assert kubevirt_warnings(ready, gh200) == []
    assert kubevirt_warnings(live, pool(workload="kata", devices={"ids": ["10de:2342"]})) == []


def test_the_iommufd_gate_is_reported_to_a_dra_pool_alone():
    (warning,) = kubevirt_warnings(with_gates("IOMMUFD"), dra_pool())
    assert warning.startswith("IommufdWithDra: ")
    assert kubevirt_warnings(with_gates("IOMMUFD"), pool()) == kubevirt_warnings(with_gates(), dra_pool()) == []


def test_kubevirts_own_plugin_for_the_same_gpus_is_reported():
    built_in = {"pciVendorSelector": "10DE:2330", "resourceName": "nvidia.com/H100"}
    live = converged(resource({"configuration": {"permittedHostDevices": {"pciHostDevices": [NIC, built_in]}}}), POOLS)
    (warning,) = kubevirt_warnings(live, POOLS[0])
    assert "10de:2330 as nvidia.com/H100, a second publisher" in warning
    assert kubevirt_warnings(live, pool(devices={"ids": ["10de:26b9"]})) == []


@pytest.mark.parametrize("note", ["", "{", "[1]", "3", '{"featureGates": "HostDevices", "created": 1}'])
def test_a_damaged_note_claims_nothing(note):
    live = merged(resource(STARTS[3]), {"metadata": {"annotations": {ADDED_ANNOTATION: note}}})
    assert converged(live, [])["spec"] == STARTS[3]


def test_a_note_of_format_1_is_undone():
    note = '{"version":1,"featureGates":["HostDevices"],"pciHostDevices":[],"created":[]}'
    live = merged(resource(STARTS[3]), {"metadata": {"annotations": {ADDED_ANNOTATION: note}}})
    assert gates(converged(live, [])) == ["Snapshot"]


def test_a_note_of_a_later_format_is_left_alone():
    live = merged(resource({}), {"metadata": {"annotations": {ADDED_ANNOTATION: '{"version": 2}'}}})
    assert kubevirt_patch(live, [pool()]) is None
    assert "newer gpu-fabric" in kubevirt_warnings(live, pool())[0]
